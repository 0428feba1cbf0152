"""Hands each route the outputs that plain decoding would have streamed, one for each token.

Parsers take at most one step for each output, and so lose tool calls that come in a block. A chat
drops the logprobs of an output that has no text, and Ollama's routes drop the text of the last.
"""

import collections
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from sglang.srt.runtime_context import get_serving

from sglang_spec.srt.http.bodies import route_of
from sglang_spec.srt.releases.current import find_printable_text
from sglang_spec.srt.sampling.streaming import INCOMPLETE, may_begin_stop

Original = Callable[..., Any]
Output = dict[str, Any]

# These only join what they are given, as do callers that come by no route.
_TAKE_BLOCKS = ("/generate", "/v1/completions", None)
_LOGPROBS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")


def token_by_token(
    original: Original, manager: Any, obj: Any, request: Any = None, **kwargs: Any
) -> Any:
    """For each sample of a request."""
    outputs = original(manager, obj, request, **kwargs)
    if not getattr(obj, "stream", False) or _takes_blocks(request):
        return outputs
    params = (manager.preferred_sampling_params or {}) | obj.sampling_params
    return _split(outputs, _Splitter(manager.tokenizer, params))


def spare_plain_chat(
    original: Original, serving: Any, adapted: Any, body: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    _note_parsers(serving, request, serving._tool_call_parsing_active(body) or body.logprobs)
    return original(serving, adapted, body, request, *args, **kw)


def spare_plain_response(original: Original, serving: Any, body: Any, request: Any = None) -> Any:
    _note_parsers(serving, request, serving.tool_call_parser or serving.use_harmony or body.tools)
    return original(serving, body, request)


def _note_parsers(serving: Any, request: Any, has_own: object) -> None:
    if request is not None:
        is_parsed = has_own or serving.reasoning_parser or serving._encoding_output()
        request.state.spectre_takes_blocks = not is_parsed


def _takes_blocks(request: Any) -> bool:
    by_route = route_of(request) in _TAKE_BLOCKS
    return getattr(getattr(request, "state", None), "spectre_takes_blocks", by_route)


class _Splitter:
    """Decodes tokens only to find where to cut. The text itself is always the detokenizer's."""

    def __init__(self, tokenizer: Any, params: dict[str, Any]) -> None:
        self._is_incremental = get_serving().incremental_streaming_output
        self._interval = params.get("stream_interval") or get_serving().stream_interval
        stops = (params.get("stop") or [], params.get("stop_regex") or [])
        self._stops = [s for own in stops for s in ([own] if isinstance(own, str) else own)]
        spelling = ("skip_special_tokens", "spaces_between_special_tokens")
        options = {name: params.get(name) is not False for name in spelling}
        self._spell = functools.partial(tokenizer.decode, **options)
        # What has come and what has gone on: lists with a value for each token, and the text.
        self._came: dict[str, list[Any]] = collections.defaultdict(list)
        self._gone: dict[str, list[Any]] = collections.defaultdict(list)
        self._text, self._text_gone, self._tried = "", 0, 0
        # The tokens and the characters up to the last cut after a whole character.
        self._whole_tokens = self._whole_text = 0
        # A token's spelling can depend on those before it, and any word will do for the prompt's.
        self._context: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def split(self, block: Output) -> Iterator[Output]:
        meta, tokens = block["meta_info"], self._came["output_ids"]
        total, is_last = meta["completion_tokens"], meta["finish_reason"] is not None
        self._take(block, total)
        for count in range(self._tried + 1, total + 1 - is_last):
            unread, gone = tokens[self._whole_tokens : count], len(self._gone["output_ids"])
            new = self._spell(self._context + unread)[len(self._spell(self._context)) :]
            if (not gone or count - gone >= self._interval) and not may_begin_stop(
                new, self._stops
            ):
                is_whole = new and not new.endswith(INCOMPLETE)
                end = self._whole_text + len(new if is_whole else find_printable_text(new))
                if is_whole and count == total:
                    end = len(self._text)  # so that an error in one cut does not shift the rest
                if end > len(self._text) and not is_last:
                    return  # the detokenizer keeps text back until a later character is whole
                if is_whole:
                    self._context, self._whole_tokens, self._whole_text = unread, count, end
                so_far = {"finish_reason": None, "completion_tokens": count}
                so_far["reasoning_tokens"] = min(count, meta.get("reasoning_tokens", 0))
                if "output_token_logprobs_length" in meta:
                    so_far["output_token_logprobs_length"] = count
                yield self._up_to(count, end, block | {"meta_info": meta | so_far})
            self._tried = count
        if is_last:
            yield self._up_to(total, len(self._text), block)

    def _take(self, block: Output, total: int) -> None:
        self._text = self._text + block["text"] if self._is_incremental else block["text"]
        lists = {key: values for key, values in block["meta_info"].items() if key in _LOGPROBS}
        for key, values in (lists | {"output_ids": block["output_ids"]}).items():
            came = self._came[key]
            came += values if self._is_incremental else values[len(came) : total]

    def _up_to(self, count: int, end: int, block: Output) -> Output:
        lists = {}
        for key, came in self._came.items():
            gone = self._gone[key]
            gone += (new := came[len(gone) : count])
            lists[key] = new if self._is_incremental else gone
        start, self._text_gone = self._text_gone, max(self._text_gone, end)
        text = self._text[start if self._is_incremental else 0 : self._text_gone]
        tokens = lists.pop("output_ids")
        return block | {"text": text, "output_ids": tokens, "meta_info": block["meta_info"] | lists}


async def _split(blocks: Any, splitter: _Splitter) -> AsyncIterator[Output]:
    async with contextlib.aclosing(blocks):
        async for block in blocks:
            for output in splitter.split(block):
                yield output

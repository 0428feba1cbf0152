"""Hands a chat stream's parsers one token at a time, as plain decoding does.

They take at most one step for each chunk, and so lose text when a whole block arrives at once.
With no parser, SGLang sends logprobs only for a chunk that has text, so each token needs its own.
"""

import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang.srt.runtime_context import get_serving

from sglang_spec.srt.releases.current import find_printable_text

_CONTEXT = 6  # a token's spelling can depend on the few before it
_INCOMPLETE = "\ufffd"


@dataclasses.dataclass
class _Held:
    """One choice's tokens, of which `done` have been handed on, and what came with the rest."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    done: int = 0
    logprobs: list[Any] = dataclasses.field(default_factory=list)
    text: str = ""


async def token_by_token(
    original: Callable[..., AsyncIterator[str]], serving: Any, **arguments: Any
) -> AsyncIterator[str]:
    request = arguments["request"]
    parsed = serving.reasoning_parser or serving._tool_call_parsing_active(request)
    wanted = (parsed or request.logprobs) and serving._encoding_output() is None
    for step in _steps(serving.tokenizer_manager.tokenizer, arguments) if wanted else [arguments]:
        async for chunk in original(serving, **step):
            yield chunk


def _steps(tokenizer: Any, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The calls that would have been made, had the chunk's tokens come singly."""
    content, index, offsets = (arguments[key] for key in ("content", "index", "stream_offsets"))
    request, finish = arguments["request"], arguments["finish_reason_type"]
    incremental = get_serving().incremental_streaming_output
    # The offsets live exactly as long as the stream, so they hold our note of it too.
    held: _Held = offsets.setdefault(("held", index), _Held())
    ids, total = content.get("output_ids") or [], content["meta_info"].get("completion_tokens")
    held.tokens += ids if incremental else ids[len(held.tokens) : total]
    held.logprobs += (arguments["choice_logprobs"] or {}).get("content", [])
    held.text = held.text + content["text"] if incremental else content["text"]

    def spell(count: int) -> str:
        tokens = held.tokens[max(0, held.done - _CONTEXT) : held.done + count]
        return str(tokenizer.decode(tokens, skip_special_tokens=request.skip_special_tokens))

    size = len(held.tokens) - held.done
    if not finish and spell(size).endswith(_INCOMPLETE):
        return []  # the detokenizer is keeping back text, also of this block's earlier tokens
    start, whole = 0 if incremental else offsets.get(index, 0), len(spell(0))
    shift, first, steps = start - whole, 0, []
    for count in range(1, size + 1) if size else [0]:
        end = len(held.text)
        if count < size:
            if not (text := spell(count)).endswith(_INCOMPLETE):
                whole = len(text)
            elif request.stop:
                continue  # the scheduler holds such a token back: it may be part of a stop
            end = max(start, shift + whole + len(find_printable_text(text[whole:])))
        logprobs = held.logprobs[first : count if count < size else None]
        steps.append(
            arguments
            | {
                "content": {**content, "text": held.text[start if incremental else 0 : end]},
                "choice_logprobs": {"content": logprobs} if logprobs else None,
            }
            | {key: None for key in arguments if key.startswith("finish_reason") and count < size}
        )
        start, first = end, count
    held.done, held.logprobs, held.text = len(held.tokens), [], ""
    return steps

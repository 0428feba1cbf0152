"""In a target's HTTP process: says what each answer got, in `meta_info` and to OpenAI's clients."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.encoders import jsonable_encoder
from fastapi.responses import Response, StreamingResponse
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest

from sglang_spec.config.metrics import ACCOUNT
from sglang_spec.config.parse import FIELD, JUDGED_TOKENS
from sglang_spec.srt.http import prediction
from sglang_spec.srt.http.bodies import route_of
from sglang_spec.srt.options import options_of

Original = Callable[..., Any]
Message = dict[str, Any]

ROUTES = ("/generate", "/v1/completions", "/v1/chat/completions")  # whose answers have an account


def take(
    original: Original, manager: Any, meta: Any, state: Any, info: Any, index: int, *args: Any
) -> None:
    if ACCOUNT in info and (account := info[ACCOUNT][index]):
        meta[ACCOUNT] = account
    if FIELD in info and (report := next(filter(None, info[FIELD][index][::-1]), None)):
        state.spectre_report = report
    others = {name: values for name, values in info.items() if name not in (ACCOUNT, FIELD)}
    original(manager, meta, state, others, index, *args)


def complete(original: Original, manager: Any, meta: Any, *args: Any) -> None:
    original(manager, meta, *args)
    state = manager.rid_to_state[meta["id"]]
    meta.update(prediction.counts_of(state.obj, state.output_ids))
    if options_of(manager.server_args).parse != "off":
        report = dict(getattr(state, "spectre_report", {}))
        meta[JUDGED_TOKENS] = report.pop("judged_tokens", 0)
        if report:
            meta[FIELD] = report


def collect(original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
    outputs = original(manager, obj, request)
    finished = getattr(getattr(request, "state", None), "spectre_finished", None)
    return outputs if finished is None else _collected(outputs, finished)


async def _collected(outputs: Any, finished: dict[int, Any]) -> AsyncIterator[Any]:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            for place, item in enumerate(output if isinstance(output, list) else [output]):
                if item["meta_info"].get("finish_reason"):
                    finished[item.get("index", place)] = item["meta_info"]
            yield output


async def tell_openai_clients(original: Original, serving: Any, body: Any, request: Any) -> Any:
    if request is None or not isinstance(body, ChatCompletionRequest | CompletionRequest):
        return await original(serving, body, request)
    finished: dict[int, Any] = {}  # each choice's `meta_info`, by index
    request.state.spectre_finished = finished

    def sums(*names: str) -> dict[str, int]:
        metas = [meta for meta in finished.values() if names[0] in meta]
        return {name: sum(meta[name] for meta in metas) for name in names if metas}

    def amend(message: Message) -> Message:
        choices = message.get("choices", ())
        # On the chunk that ends a choice: one of its own would have none, which trips many clients.
        if route_of(request) in ROUTES and any(choice.get("finish_reason") for choice in choices):
            accounts = [finished.get(choice["index"], {}).get(ACCOUNT) for choice in choices]
            ours = {ACCOUNT: accounts[0] if len(accounts) == 1 else accounts}
            message["sglext"] = (message.get("sglext") or {}) | ours | sums(JUDGED_TOKENS)
        if (usage := message.get("usage")) and (counts := sums(*prediction.COUNTS)):
            details = usage.get("completion_tokens_details") or {}
            usage["completion_tokens_details"] = details | counts
        return message

    response = await original(serving, body, request)
    if isinstance(response, StreamingResponse):
        response.body_iterator = _amended(response.body_iterator, amend)
    # An error stays as it is.
    return response if isinstance(response, Response) else amend(jsonable_encoder(response))


async def _amended(chunks: Any, amend: Callable[[Message], Message]) -> AsyncIterator[Any]:
    """Only the chunks that end a choice or have the usage are read."""
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            text = chunk.decode() if isinstance(chunk, bytes) else chunk
            if text.startswith("data: {") and ('"finish_reason":"' in text or '"usage":{' in text):
                message = amend(json.loads(text.removeprefix("data: ")))
                chunk = f"data: {json.dumps(message, separators=(',', ':'))}\n\n"
            yield chunk

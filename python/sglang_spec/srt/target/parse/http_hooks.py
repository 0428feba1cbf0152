"""In the HTTP process: says how much of an answer was judged."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.encoders import jsonable_encoder
from fastapi.responses import Response, StreamingResponse

from sglang_spec.config.parse import FIELD, JUDGED_TOKENS

Original = Callable[..., Any]
_OPENAI = ("/v1/completions", "/v1/chat/completions")


async def generate_request(
    original: Original, manager: Any, obj: Any, request: Any = None
) -> AsyncIterator[Any]:
    scope = getattr(request, "scope", {})
    if not scope.get("path", "").endswith(("/generate", *_OPENAI)):
        _keep_exact(obj)  # this route's response has no place to say otherwise
    counts = scope.setdefault(JUDGED_TOKENS, {})
    outputs = original(manager, obj, request)
    try:
        async for output in outputs:
            for item in output if isinstance(output, list) else [output]:
                meta = item.get("meta_info", {})
                counts[meta.get("id")] = meta.get(JUDGED_TOKENS, 0)
            yield output
    finally:
        await outputs.aclose()


def _keep_exact(obj: Any) -> None:
    def exact(params: Any) -> Any:
        if not isinstance(params, dict | None):
            return params
        custom = (params or {}).get("custom_params")
        custom = custom if isinstance(custom, dict) else {}
        return (params or {}) | {"custom_params": {**custom, FIELD: False}}

    if hasattr(obj, "sampling_params"):
        params = obj.sampling_params
        obj.sampling_params = (
            list(map(exact, params)) if isinstance(params, list) else exact(params)
        )


def take_report(
    original: Original, manager: Any, meta: Any, state: Any, info: Any, index: int, *args: Any
) -> None:
    if FIELD in info and (report := next(filter(None, info[FIELD][index]), None)):
        state.spectre_report = report
    others = {name: values for name, values in info.items() if name != FIELD}
    original(manager, meta, state, others, index, *args)


def add_report(original: Original, manager: Any, meta: Any, *args: Any) -> None:
    original(manager, meta, *args)
    report = dict(getattr(manager.rid_to_state.get(meta["id"]), "spectre_report", {}))
    meta[JUDGED_TOKENS] = report.pop("judged_tokens", 0)
    if report:
        meta[FIELD] = report


async def tell_openai_clients(original: Original, serving: Any, body: Any, request: Any) -> Any:
    response = await original(serving, body, request)
    scope = getattr(request, "scope", {})
    if not scope.get("path", "").endswith(_OPENAI):
        return response
    counts = scope.setdefault(JUDGED_TOKENS, {})
    if isinstance(response, StreamingResponse):
        response.body_iterator = _with_counts(response.body_iterator, counts)
    elif not isinstance(response, Response):
        return _with_count(jsonable_encoder(response), counts)
    return response


def _with_count(message: dict[str, Any], counts: dict[str, int]) -> dict[str, Any]:
    return message | {
        "sglext": (message.get("sglext") or {}) | {JUDGED_TOKENS: sum(counts.values())}
    }


async def _with_counts(chunks: Any, counts: dict[str, int]) -> AsyncIterator[Any]:
    """On the chunk that ends a choice: one of its own would have none, which trips many clients."""
    try:
        async for chunk in chunks:
            text = chunk.decode() if isinstance(chunk, bytes) else chunk
            if text.startswith("data: {") and '"finish_reason":"' in text:
                message = _with_count(json.loads(text.removeprefix("data: ")), counts)
                chunk = f"data: {json.dumps(message)}\n\n"
            yield chunk
    finally:
        await chunks.aclose()

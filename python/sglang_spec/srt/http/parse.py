"""In the HTTP process: says how much of an answer was judged."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang_spec.config.parse import FIELD, JUDGED_TOKENS
from sglang_spec.srt.http.responses import amended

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
    if FIELD in info and (report := next(filter(None, info[FIELD][index][::-1]), None)):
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

    def amend(message: dict[str, Any]) -> dict[str, Any]:
        extension = (message.get("sglext") or {}) | {JUDGED_TOKENS: sum(counts.values())}
        return message | {"sglext": extension}

    # On the chunk that ends a choice: one of its own would have none, which trips many clients.
    return amended(response, amend, '"finish_reason":"')

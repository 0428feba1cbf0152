"""In a target's HTTP process: puts what each answer got into `meta_info` and OpenAI's `sglext`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang_spec.config.metrics import ACCOUNT
from sglang_spec.config.parse import JUDGED_TOKENS
from sglang_spec.srt.http.responses import amended

Original = Callable[..., Any]

OPENAI_ROUTES = ("/v1/completions", "/v1/chat/completions")
_FINISHED = "spectre_finished"  # in the HTTP request's scope: each choice's `meta_info`, by index


def take(
    original: Original, manager: Any, meta: Any, state: Any, info: Any, index: int, *args: Any
) -> None:
    if ACCOUNT in info and (account := info[ACCOUNT][index]):
        meta[ACCOUNT] = account
    original(manager, meta, state, {k: v for k, v in info.items() if k != ACCOUNT}, index, *args)


def collect(original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
    outputs, finished = (
        original(manager, obj, request),
        getattr(request, "scope", {}).get(_FINISHED),
    )
    return outputs if finished is None else _collected(outputs, finished)


async def _collected(outputs: Any, finished: dict[int, Any]) -> AsyncIterator[Any]:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            for place, item in enumerate(output if isinstance(output, list) else [output]):
                if item["meta_info"].get("finish_reason"):
                    finished[item.get("index", place)] = item["meta_info"]
            yield output


async def tell_openai_clients(original: Original, serving: Any, body: Any, request: Any) -> Any:
    scope = getattr(request, "scope", {})
    if not scope.get("path", "").endswith(OPENAI_ROUTES):
        return await original(serving, body, request)
    finished = scope[_FINISHED] = {}

    def amend(message: dict[str, Any]) -> dict[str, Any]:
        accounts = [finished.get(choice["index"], {}).get(ACCOUNT) for choice in message["choices"]]
        ours: dict[str, Any] = {ACCOUNT: accounts[0] if len(accounts) == 1 else accounts}
        if judged := [meta[JUDGED_TOKENS] for meta in finished.values() if JUDGED_TOKENS in meta]:
            ours[JUDGED_TOKENS] = sum(judged)
        return message | {"sglext": (message.get("sglext") or {}) | ours}

    # On the chunk that ends a choice: one of its own would have none, which trips many clients.
    return amended(await original(serving, body, request), amend, '"finish_reason":"')

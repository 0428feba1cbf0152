"""In the HTTP process: says how much of an answer was judged."""

from collections.abc import Callable
from typing import Any

from sglang_spec.config.parse import FIELD, JUDGED_TOKENS
from sglang_spec.srt.http.account import OPENAI_ROUTES

Original = Callable[..., Any]


def generate_request(original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
    if not getattr(request, "scope", {}).get("path", "").endswith(("/generate", *OPENAI_ROUTES)):
        _keep_exact(obj)  # this route's response has no place to say otherwise
    return original(manager, obj, request)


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

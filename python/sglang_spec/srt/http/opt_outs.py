"""Finds a request's opt-out, and hands it on wherever the server hands on the request's text."""

from collections.abc import Callable
from typing import Any

from sglang_spec.srt.http import custom_params
from sglang_spec.srt.http.bodies import body_of

Original = Callable[..., Any]

_INHERITED = "spectre_kept_back"
# Like SGLang's store of responses, it belongs to one worker, and forgets nothing.
_kept_back: set[str] = set()


def is_kept_back(request: Any, body: dict[str, Any]) -> bool:
    if not hasattr(request, "scope"):  # it did not come over HTTP
        return custom_params.opts_out(body)
    places = body, dict(request.query_params), dict(request.headers)
    return request.scope.get(_INHERITED) or custom_params.opts_out(*places)


async def follow_responses(original: Original, serving: Any, body: Any, request: Any = None) -> Any:
    """Noted before the work, since a response that fails can be stored too, and be continued."""
    if request is not None and serving.enable_response_store:
        request.scope[_INHERITED] = body.previous_response_id in _kept_back
        defaults = serving.tokenizer_manager.preferred_sampling_params or {}
        if body.store and _says_no(request, defaults):
            _kept_back.add(body.request_id)
    return await original(serving, body, request)


def _says_no(request: Any, defaults: dict[str, Any]) -> bool:
    params: dict[str, Any] = {}
    body = body_of(request)
    try:
        custom_params.normalize(params, body, defaults, is_kept_back(request, body))
    except ValueError:
        return True
    return params.get("custom_params", {}).get("spectre") is False

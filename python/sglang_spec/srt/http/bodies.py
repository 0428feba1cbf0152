"""A request as the client sent it, with the fields that SGLang's request models drop."""

import contextlib
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

_over_grpc: ContextVar[dict[str, Any]] = ContextVar("body")


def body_of(request: Any) -> dict[str, Any]:
    """Empty for a request that came in no JSON."""
    if body := getattr(request, "_json", None):
        return body  # type: ignore[no-any-return]
    if raw := getattr(request, "_body", None):  # a route may have let go of what it parsed
        with contextlib.suppress(ValueError):
            return json.loads(raw)  # type: ignore[no-any-return]
    return _over_grpc.get({})


def route_of(request: Any) -> str | None:
    """The path as its route declares it. None over gRPC and in an `Engine`."""
    return getattr(getattr(request, "scope", {}).get("route"), "path", None)


def headers_of(request: Any, names: Sequence[str]) -> list[str]:
    """Every value of these headers. Over gRPC each has at most one, and in an `Engine` none."""
    headers: Any = getattr(request, "headers", {})
    values_of = getattr(headers, "getlist", lambda name: [headers.get(name)])
    return [value for name in names for value in values_of(name) if value]


async def keep_grpc_body(
    original: Callable[..., Any], handle: Any, key: str, body: bytes, *args: Any, **kwargs: Any
) -> None:
    """Each call has a task, and so a context, of its own."""
    with contextlib.suppress(ValueError, RecursionError):  # SGLang is about to refuse it
        _over_grpc.set(json.loads(body))
    await original(handle, key, body, *args, **kwargs)

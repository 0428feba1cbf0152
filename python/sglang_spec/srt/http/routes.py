"""`/spectre`, on SGLang's own HTTP server: read the status, or change a setting."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from sglang.srt.entrypoints import http_server

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.live import NotPermitted
from sglang_spec.srt.http import settings
from sglang_spec.srt.releases.current import add_admin_route

MAX_BODY_BYTES = 65536
_tasks: set[asyncio.Task[None]] = set()


async def _read_settings(request: Request) -> dict[str, Any]:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ConfigError(f"The body is over {MAX_BODY_BYTES} bytes.")
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ConfigError('Send a JSON object, such as {"state": "paused"}.')
    return given


async def status() -> JSONResponse:
    return JSONResponse(await settings.status(http_server._global_state.tokenizer_manager))


async def change(request: Request) -> JSONResponse:
    manager = http_server._global_state.tokenizer_manager
    try:
        await settings.change(manager, await _read_settings(request))
    except ConfigError as error:
        code = 403 if isinstance(error, NotPermitted) else 400
        return JSONResponse({"error": {"message": str(error)}}, status_code=code)
    return await status()


@functools.cache
def install() -> None:
    app = http_server.app
    app.add_api_route("/spectre", status, methods=["GET"])
    add_admin_route(app, "/spectre", change)


def drain(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    task = asyncio.ensure_future(settings.change(handler.tokenizer_manager, {"state": "paused"}))
    _tasks.add(task)
    original(handler, *args, **kwargs)

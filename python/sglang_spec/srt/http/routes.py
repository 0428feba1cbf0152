"""`/spectre`, on SGLang's own HTTP server: read the status, or change a setting."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import SetInternalStateReq

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.live import changed
from sglang_spec.srt.options import options_of
from sglang_spec.srt.releases.current import add_admin_route
from sglang_spec.srt.role import SETTINGS_PREFIX

MAX_BODY_BYTES = 4096
_tasks: set[asyncio.Task[None]] = set()


async def _apply(manager: Any, settings: dict[str, Any]) -> None:
    request = SetInternalStateReq(server_args={SETTINGS_PREFIX + json.dumps(settings): 1})
    await manager.set_internal_state(request)


async def _read_settings(request: Request) -> dict[str, Any]:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ConfigError(f"The body is over {MAX_BODY_BYTES} bytes.")
    try:
        settings = json.loads(body)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ConfigError('Send a JSON object, such as {"state": "paused"}.')
    return settings


async def status() -> JSONResponse:
    states = await http_server._global_state.tokenizer_manager.get_internal_state()
    first, *others = (state["spectre"] for state in states)
    return JSONResponse({**first, "other_replicas": others} if others else first)


async def change(request: Request) -> JSONResponse:
    manager = http_server._global_state.tokenizer_manager
    try:
        settings = await _read_settings(request)
        changed(options_of(manager.server_args), settings)
    except ConfigError as error:
        return JSONResponse({"error": {"message": str(error)}}, status_code=400)
    await _apply(manager, settings)
    return await status()


@functools.cache
def install() -> None:
    app = http_server.app
    app.add_api_route("/spectre", status, methods=["GET"])
    add_admin_route(app, "/spectre", change)


def drain(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    task = asyncio.ensure_future(_apply(handler.tokenizer_manager, {"state": "paused"}))
    _tasks.add(task)
    original(handler, *args, **kwargs)

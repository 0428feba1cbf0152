"""The HTTP process's word that a user is coming, which stops drafting before the request comes.

It travels as an abort, which SGLang does not answer. No client can set an abort's message.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import AbortReq

MARK = "spectre-user"


async def send(original: Callable[..., Any], request: Any) -> Any:
    from sglang.srt.entrypoints.http_server import _global_state  # which schedulers need not load

    manager = _global_state.tokenizer_manager
    if not manager.rid_to_state and not hasattr(request, "_json"):  # a route may read it twice
        manager._dispatch_to_scheduler(AbortReq(rid=MARK, abort_message=MARK))
    return await original(request)


def take(original: Callable[..., Any], scheduler: Any, request: Any) -> None:
    if request.abort_message == MARK:
        scheduler.spectre.expect_user()
    else:
        original(scheduler, request)

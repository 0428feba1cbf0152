"""What the two roles have in common inside the scheduler, and the hooks that drive them."""

import json
import logging
from collections.abc import Callable
from typing import Any, Protocol

import zmq
from sglang.srt.managers.io_struct import SetInternalStateReqOutput

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.live import changed, settings_of
from sglang_spec.config.options import Options
from sglang_spec.protocol.link import HEARTBEAT_S
from sglang_spec.srt import memory
from sglang_spec.srt.options import options_of

logger = logging.getLogger(__name__)
Original = Callable[..., Any]
NAP_S = 0.01
# SGLang's control message holds only numbers, so our settings travel as JSON in a key.
SETTINGS_PREFIX = "spectre:"


class Role(Protocol):
    options: Options

    def turn(self) -> None:
        """Runs once in each pass of the scheduler's loop, before it picks a batch."""

    def wakers(self) -> list[Any] | None:
        """What to watch while the scheduler sleeps. [] asks for a nap, and None for no sleep."""

    def status(self) -> dict[str, Any]: ...


class Sleeper:
    """Takes the place of SGLang's idle sleeper, which knows only its own sockets."""

    def __init__(self, stock: Any, role: Role) -> None:
        self._role = role
        self._sockets = [socket for socket, _ in stock.poller.sockets]

    def maybe_sleep(self) -> None:
        if (wakers := self._role.wakers()) is not None:
            watched = [(socket, zmq.POLLIN) for socket in (*self._sockets, *wakers)]
            zmq.zmq_poll(watched, int(1000 * (HEARTBEAT_S if wakers else NAP_S)))


def start(original: Original, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    options = options_of(server_args)
    service: Callable[[Any, Options], Role]
    if options.role == "target":  # a role compiles all the loops that it imports
        from sglang_spec.srt.target.service import TargetService as service
    else:
        from sglang_spec.srt.drafter.service import DraftService as service
    with memory.explained():
        original(scheduler, server_args, *args, **kwargs)
        role = service(scheduler, options)
    scheduler.spectre = role
    if hasattr(scheduler.idle_sleeper, "poller"):
        scheduler.idle_sleeper = Sleeper(scheduler.idle_sleeper, role)


def ingest_requests(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    received = original(scheduler, *args, **kwargs)
    scheduler.spectre.turn()
    return received


def get_internal_state(original: Original, scheduler: Any, request: Any) -> Any:
    output = original(scheduler, request)
    output.internal_state["spectre"] = scheduler.spectre.status()
    return output


def set_internal_state(original: Original, scheduler: Any, request: Any) -> Any:
    key = next(iter(request.server_args), "")
    if not key.startswith(SETTINGS_PREFIX):
        return original(scheduler, request)
    role: Role = scheduler.spectre
    before = settings_of(role.options)
    try:  # checked here too, since SGLang's own `/set_internal_state` leads here
        role.options = changed(role.options, dict(json.loads(key.removeprefix(SETTINGS_PREFIX))))
    except (ConfigError, ValueError, TypeError, RecursionError):
        return SetInternalStateReqOutput(updated=False)
    for name, value in settings_of(role.options).items():
        if value != before[name]:  # a warning, so that a quiet server's log has it too
            logger.warning("sglang-spec: %s changed from %a to %a", name, before[name], value)
    return SetInternalStateReqOutput(updated=True)

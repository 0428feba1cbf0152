"""In the tokenizer's process: reads the schedulers' status, and changes their settings."""

import dataclasses
import json
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.live import changed
from sglang_spec.srt.http import adapters
from sglang_spec.srt.options import options_of
from sglang_spec.srt.role import SETTINGS_PREFIX


async def status(manager: Any) -> dict[str, Any]:
    first, *others = (state["spectre"] for state in await manager.get_internal_state())
    return first | {"other_replicas": others} if others else first  # type: ignore[no-any-return]


async def change(manager: Any, settings: dict[str, Any]) -> None:
    """Raises ConfigError with the cause, which a scheduler's answer has no room for."""
    options = options_of(manager.server_args)
    if "remote" in settings and options.role == "target":
        options = dataclasses.replace(options, remote=(await status(manager))["settings"]["remote"])
    new = changed(options, settings)
    if "draft_adapter" in settings:
        adapters.admit(manager, new.draft_adapter)
    request = SetInternalStateReq(server_args={SETTINGS_PREFIX + json.dumps(settings): 1})
    if not all(await manager.set_internal_state(request)):
        raise ConfigError("The scheduler refused the change: its settings differ from these.")

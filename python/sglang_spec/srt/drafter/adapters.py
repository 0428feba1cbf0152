"""Gives each target's session the LoRA adapter that the drafter's owner has named for it."""

from typing import Any

from sglang_spec.config.adapters import ANY_TARGET, by_target, names_in
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.sessions import Adapter, DraftSessions
from sglang_spec.srt.telemetry import Telemetry


class DraftAdapters:
    def __init__(self, manager: Any, sessions: DraftSessions[Any]) -> None:
        """`manager` is SGLang's, or None on a server with no LoRA."""
        self._manager, self._sessions = manager, sessions
        self._ids: set[str | None] = {None}  # the base weights count as one
        self.paths: dict[str, str] = {}  # of those that draft, by name

    def assign(self, setting: str, telemetry: Telemetry) -> None:
        """One that cannot be used gives way to the base weights."""
        refs = self._manager.lora_refs.values() if self._manager else ()
        usable = {ref.lora_name: ref for ref in refs if ref.lora_name in names_in(setting)}
        self._ids = {None, *(ref.lora_id for ref in usable.values())}
        if usable and not self._manager.validate_lora_batch(self._ids):
            usable, self._ids = {}, {None}
        if unusable := names_in(setting) - usable.keys():
            news = f"not drafting with {sorted(unusable)}: unloaded, or pinned ones leave no room"
            telemetry.mention("draft adapters", news)
        self.paths = {name: ref.lora_path for name, ref in usable.items()}
        adapters = {
            target: Adapter(name, usable[name].lora_id) if name in usable else None
            for target, name in by_target(setting).items()
        }
        self._sessions.use_adapters(lambda target: adapters.get(target, adapters.get(ANY_TARGET)))

    def have_room_beside(self, reqs: list[Any]) -> bool:
        if self._manager is None:
            return True
        return bool(self._manager.validate_lora_batch(self._ids | {req.lora_id for req in reqs}))

    def ids_of(self, entries: Array) -> list[str | None]:
        """Empty if no target has one."""
        if not self.paths:
            return []
        adapters = (self._sessions.session_of[entry].adapter for entry in entries.tolist())
        return [adapter.id if adapter else None for adapter in adapters]

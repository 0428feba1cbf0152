"""Running servers: what they serve, and a drafter's switch from one adapter to the next."""

import json
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import say
from sglang_spec.config.adapters import ANY_TARGET, NEEDS_ADMIN, PREFIX, by_target
from sglang_spec.config.parse import is_same_model
from sglang_spec.training.adapter import fused_names


def require_model(server: Client, model: str, flag: str) -> None:
    served = str(server.model_info().get("model_path"))
    if not is_same_model(served, model):
        raise CommandError(f"{server.url} serves {served}, but {flag} is {model}.")


class RunningDrafter(Client):
    def __init__(self, url: str, identity: str) -> None:
        super().__init__(url)
        self._identity = identity
        self.require("draft")
        self.configure({})  # so that a missing admin key shows now, and not after the training
        if not self._call("GET", "/server_info").get("admin_api_key"):
            raise CommandError(f"{self.url} cannot use an adapter, which {NEEDS_ADMIN}")

    def present(self) -> Path | None:
        """The folder of the adapter that drafts for our target now."""
        entries, loaded = self._adapters()
        name = entries.get(self._identity, entries.get(ANY_TARGET))
        return Path(loaded[name]) if name in loaded else None

    def require_room(self, rank: int, modules: Collection[str]) -> None:
        """SGLang sizes its buffers for adapters at launch."""
        flags, needed = self._call("GET", "/server_info"), fused_names(modules)
        most_rank = flags.get("max_lora_rank") or rank
        allowed = fused_names(flags.get("lora_target_modules") or needed)
        has_layers = "all" in allowed or needed <= allowed
        if not (flags.get("enable_lora") and rank <= most_rank and has_layers):
            raise CommandError(
                f"{self.url} cannot load this adapter: launch it with --enable-lora "
                f"--max-lora-rank {rank} --lora-target-modules {' '.join(sorted(needed))}."
            )

    def switch_to(self, folder: Path) -> None:
        """The name's prefix hides the adapter from the drafter's own users."""
        if self.present() == folder.absolute():  # the command was stopped just after the switch
            return
        name = PREFIX + secrets.token_hex(4)
        self._call(
            "POST", "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.absolute())}
        )
        entries, in_use = self._adapters()
        replaced, entries[self._identity] = entries.get(self._identity), name
        try:
            self.configure({"draft_adapter": ",".join(map("=".join, entries.items()))})
        except CommandError:
            self._unload(name)
            raise
        say(f"{self.url} now drafts with {name}.")
        if replaced in in_use and replaced not in entries.values():
            self._unload(replaced)

    def _unload(self, name: str) -> None:
        self._call("POST", "/unload_lora_adapter", {"lora_name": name})

    def _adapters(self) -> tuple[dict[str, str], dict[str, str]]:
        """Which adapter each target's identity has, and the folder of each that drafts."""
        status = self._call("GET", "/spectre")
        if "draft_adapters" not in status:
            raise CommandError(f"{self.url} runs a release of sglang-spec with no draft adapters.")
        return by_target(status["settings"]["draft_adapter"]), status["draft_adapters"]

    def _call(self, method: str, path: str, payload: object = None) -> Any:
        code, body = self._send(method, path, payload, admin=method == "POST")
        self.check(path, code, body)
        return json.loads(body)

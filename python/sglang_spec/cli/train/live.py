"""Running servers: what they serve, and a drafter's switch from one adapter to the next."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import say
from sglang_spec.cli.train import run
from sglang_spec.training.adapter import WEIGHTS_FILE, fused_names

_FOR_ALL = ""  # the identity of the entry that names no target


def require_model(server: Client, model: str, flag: str) -> None:
    """Machines keep a model in different places, so only the last part of its name must agree."""
    served = str(server.model_info().get("model_path"))
    if Path(served).name.lower() != Path(model).name.lower():
        raise CommandError(f"{server.url} serves {served}, but {flag} is {model}.")


class RunningDrafter(Client):
    def __init__(self, url: str, identity: str) -> None:
        super().__init__(url)
        self._identity = identity
        self.require("draft")

    def present(self) -> Path | None:
        """The folder of the adapter that drafts for our target now."""
        entries, loaded = self._adapters()
        name = entries.get(self._identity) or entries.get(_FOR_ALL)
        return Path(loaded[name]) if name in loaded else None

    def require_room(self, rank: int, modules: Collection[str]) -> None:
        """SGLang sizes its buffers for adapters at launch."""
        flags, needed = self._call("GET", "/server_info"), fused_names(modules)
        most_rank = flags.get("max_lora_rank") or rank
        allowed = fused_names(flags.get("lora_target_modules") or needed)
        if (
            not flags.get("enable_lora")
            or rank > most_rank
            or not ("all" in allowed or needed <= allowed)
        ):
            raise CommandError(
                f"{self.url} cannot load this adapter: launch it with --enable-lora "
                f"--max-lora-rank {rank} --lora-target-modules {' '.join(sorted(needed))}."
            )

    def switch_to(self, folder: Path) -> None:
        """Safe to repeat. The name's prefix hides the adapter from the drafter's own users."""
        name = f"draft-{run.digest([(folder / WEIGHTS_FILE).read_bytes()])}"
        if name not in self._adapters()[1]:
            loading = {"lora_name": name, "lora_path": str(folder.absolute())}
            self._call("POST", "/load_lora_adapter", loading)
        entries = self._adapters()[0]
        replaced, entries[self._identity] = entries.get(self._identity), name
        pairs = (f"{target}={used}" if target else used for target, used in entries.items())
        self.configure({"draft_adapter": ",".join(pairs)})
        say(f"{self.url} now drafts with {name}.")
        if replaced and replaced not in entries.values() and replaced in self._adapters()[1]:
            self._call("POST", "/unload_lora_adapter", {"lora_name": replaced})

    def _adapters(self) -> tuple[dict[str, str], dict[str, str]]:
        """Which adapter each target's identity has, and where each loaded one came from."""
        status = self._call("GET", "/spectre")
        if "draft_adapters" not in status:
            raise CommandError(f"{self.url}/spectre {self._key_advice()}")
        entries = (item.rpartition("=") for item in status["settings"]["draft_adapter"].split(","))
        return {target: name for target, _, name in entries if name}, status["draft_adapters"]

    def _call(self, method: str, path: str, payload: object = None) -> Any:
        code, body = self._send(method, path, payload, admin=True)
        self.check(path, code, body)
        return json.loads(body)

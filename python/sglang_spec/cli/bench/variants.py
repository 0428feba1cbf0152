"""Named settings that a running target and its drafters are switched to."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from sglang_spec.config.declare import number
from sglang_spec.config.live import LIVE
from sglang_spec.config.options import FLAGS, MAX_NUM_STEPS

_PARSE: dict[str, Callable[[str], Any]] = {flag.name: flag.parse for flag in FLAGS if flag.parse}
_PARSE["num_steps"] = number(int, 1, MAX_NUM_STEPS)
_KEYS = (*LIVE["target"], *(f"drafter.{name}" for name in LIVE["draft"]))


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    target: Mapping[str, object] = dataclasses.field(default_factory=dict)
    drafter: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """Reads `NAME[:key=value,drafter.key=value]`."""
        name, _, items = text.partition(":")
        if not re.fullmatch(r"[^=,]+", name := name.strip()):
            raise ValueError(f"expected NAME:key=value,key=value, got {text!r}")
        settings: dict[str, dict[str, object]] = {"": {}, "drafter": {}}
        for item in filter(str.strip, items.split(",")):
            key, _, value = item.partition("=")
            key = key.strip().replace("-", "_")
            if key not in _KEYS:
                raise ValueError(f"{key!r} is none of {', '.join(_KEYS)}")
            role, _, setting = key.rpartition(".")
            try:
                settings[role][setting] = _PARSE[setting](value.strip())
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        return cls(name, settings[""], settings["drafter"])


DEFAULT_VARIANTS = (Variant("spectre"), Variant("no-lookup", {"lookup": "off"}))

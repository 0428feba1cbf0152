"""What is measured beside plain decoding: our target under other settings, and rivals."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sglang_spec.config.declare import number
from sglang_spec.config.live import LIVE
from sglang_spec.config.options import ALGORITHM, FLAGS, MAX_NUM_STEPS

_PARSE: dict[str, Callable[[str], Any]] = {flag.name: flag.parse for flag in FLAGS if flag.parse}
_PARSE["num_steps"] = number(int, 1, MAX_NUM_STEPS)
_KEYS = (
    *(name for name in LIVE["target"] if name != "drafters"),
    *(f"drafter.{name}" for name in LIVE["draft"]),
)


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


@dataclasses.dataclass(frozen=True)
class Rival:
    name: str
    flags: Sequence[str]

    @classmethod
    def parse(cls, text: str) -> "Rival":
        """Reads `[NAME:]FLAGS`. Without a name, it takes that of its algorithm."""
        if not (match := re.fullmatch(r"\s*(?:(\w[\w.+-]*):)?\s*(--.+)", text, re.DOTALL)):
            raise ValueError("expected SGLang's flags, such as '--speculative-algorithm NGRAM'")
        flags = shlex.split(match[2])
        found = re.search(r"--speculative-algo\w*[ =](\w+)", " ".join(flags))
        if found and found[1].upper() == ALGORITHM:
            raise ValueError("a rival is a stock server: give our own settings as a --variant")
        return cls(match[1] or (found[1].lower() if found else "rival"), flags)


DEFAULT_VARIANTS = (Variant("spectre"), Variant("no-lookup", {"lookup": "off"}))

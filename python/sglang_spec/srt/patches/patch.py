"""One change to SGLang."""

import dataclasses
from typing import Literal

Scope = Literal[
    "always", "cpu", "requests", "sampling", "roles", "target", "features", "parse", "draft",
    "outlines",
]  # fmt: skip
Process = Literal["every", "scheduler", "tokenizer", "detokenizer"]


@dataclasses.dataclass(frozen=True)
class Patch:
    scope: Scope
    process: Process
    target: str
    hook: str
    reason: str


def group(scope: Scope, process: Process, module: str, *rows: tuple[str, str, str]) -> list[Patch]:
    return [
        Patch(scope, process, f"sglang.srt.{target}", f"sglang_spec.srt.{module}:{hook}", reason)
        for target, hook, reason in rows
    ]

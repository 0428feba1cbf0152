"""What each request has got from speculation, which its answer reports."""

from typing import Any

import numpy as np

from sglang_spec.config.metrics import FALLBACKS, SOURCES
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import record

_ACCOUNT = record(
    drafter="O",  # the address of the last that held it
    rounds="i8",
    accepted=("i8", (len(SOURCES),)),
    plain=("i8", (len(FALLBACKS),)),  # rounds with no draft, by reason
    waited_s="f8",
)


class Accounts:
    """By entry."""

    def __init__(self, capacity: int) -> None:
        self.rows = np.zeros(capacity, _ACCOUNT)

    def clear(self, entry: int) -> None:
        self.rows[entry] = 0

    def note_round(self, entries: Array, waited_s: float) -> None:
        self.rows["rounds"][entries] += 1
        self.rows["waited_s"][entries] += waited_s

    def note_accepted(self, entries: Array, sources: Array) -> None:
        """An entry stands here once for each of its tokens."""
        np.add.at(self.rows["accepted"], (entries, sources), 1)

    def note_plain(self, entries: Array, reasons: Array) -> None:
        self.rows["plain"][entries, reasons] += 1

    def report(self, entry: int) -> dict[str, Any]:
        own = self.rows[entry]
        return {
            "drafter": own["drafter"] or None,
            "rounds": int(own["rounds"]),
            "accepted_tokens": _named(SOURCES, own["accepted"]),
            "rounds_without_draft": _named(FALLBACKS, own["plain"]),
            "wait_seconds": round(float(own["waited_s"]), 6),
        }


def _named(names: tuple[str, ...], counts: Array) -> dict[str, int]:
    return {name: count for name, count in zip(names, counts.tolist(), strict=True) if count}

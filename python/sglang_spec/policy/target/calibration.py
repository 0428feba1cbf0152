"""Turns a source's confidences into the chance that the target accepts, by counting."""

from typing import Annotated

import numpy as np

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Record, array_of, inner, record
from sglang_spec.protocol.remote_reqs import REMOTE, SOURCES

KINDS = 4  # of request
# How a token stands with the other sources.
ALONE, SECONDED, OPPOSED = range(STANDINGS := 3)
_BINS = 8  # of confidence
_FIRST_CHOICES = KINDS * STANDINGS * (_BINS + 1)  # the cell after those
_PRIOR = 4.0  # promised acceptances for which a source is taken at its word
_MEMORY, _HIT_MEMORY = 80.0, 40.0  # and after which old counts fade
MAX_CHANCE = 0.99

_TALLY = record(promised="f8", ratio="f8")  # accepted over promised
Tallies = Annotated[Array, array_of(_TALLY, 2)]


class Calibrator:
    """Each source has its own tallies, and each drafter too. See `source_of`."""

    def __init__(self) -> None:
        self.tallies = np.zeros((0, _FIRST_CHOICES + 1), _TALLY)
        self.reset(0)

    def reset(self, link: int) -> None:
        """Call for each drafter that is new, or may be another server now."""
        more = max(0, SOURCES + link + 1 - len(self.tallies))
        fresh = np.full((more + 1, _FIRST_CHOICES + 1), np.array((_PRIOR, 1.0), _TALLY))
        self.tallies = np.concatenate((self.tallies, fresh[1:]))
        self.tallies[SOURCES + link] = fresh[0]

    def hit_rate(self, link: int) -> float:
        """How often that drafter's first choice has been right of late. It starts at 1."""
        return float(self.tallies[SOURCES + link, _FIRST_CHOICES]["ratio"])

    def is_tried(self, link: int) -> bool:
        return bool(self.tallies[SOURCES + link, _FIRST_CHOICES]["promised"] > _PRIOR)


@inner
def source_of(req: Record, source: int) -> int:
    """Whose tallies apply."""
    number: int = SOURCES + req.link if source == REMOTE else source
    return number


@inner
def cell_of(req: Record, standing: int, confidence: float) -> int:
    cell: int = (req.kind * STANDINGS + standing) * (_BINS + 1) + int(confidence * _BINS)
    return cell


@inner
def chance(tally: Record, confidence: float) -> float:
    return min(MAX_CHANCE, confidence * float(tally.ratio))


@inner
def observe(tally: Record, promised: float, is_right: bool, memory: float = _MEMORY) -> None:
    total = tally.promised + promised
    tally.ratio, tally.promised = (
        (tally.promised * tally.ratio + is_right) / total,
        min(total, memory),
    )


@inner
def observe_first_choice(tallies: Array, is_right: bool) -> None:
    observe(tallies[_FIRST_CHOICES], 1.0, is_right, _HIT_MEMORY)

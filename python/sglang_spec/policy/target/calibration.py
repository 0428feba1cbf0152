"""Turns a source's confidences into the chance that the target accepts, by counting."""

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.protocol.arrays import Array

# Whose counts apply. Each drafter has its own, from `DRAFTERS` on by the number of its link.
LOOKUP, MEMORY, PREDICTION, GRAMMAR, HEAD, DRAFTERS = range(6)
KINDS = 32 * len(SOURCES)  # of draft token, which the caller tells apart
_BINS = 8
_DEEP = 2  # positions beyond the second behave alike
_CELLS = KINDS * (_DEEP + 1) * (_BINS + 1)
_PRIOR = 5.0  # expected acceptances for which a source is taken at its word
_MEMORY = 150.0  # and after which old counts fade
_RECENT_PRIOR, _RECENT_MEMORY = 2.0, 25.0
MAX_CHANCE = 0.99
# Tokens that are not verified are scored all the same, so a newcomer earns its trust for free.
_FIRST_TRUST, _TRIAL = 0.5, 20


class _Counts:
    """Accepted over promised, for each of many cells."""

    def __init__(self, prior: float, memory: float) -> None:
        self._prior, self._memory = prior, memory
        self._promised, self.ratio = np.zeros(0), np.zeros(0)

    def reset(self, start: int, end: int) -> None:
        if (more := end - len(self.ratio)) > 0:
            self._promised = np.pad(self._promised, (0, more), constant_values=self._prior)
            self.ratio = np.pad(self.ratio, (0, more), constant_values=1.0)
        self._promised[start:end], self.ratio[start:end] = self._prior, 1.0

    def observe(self, cells: Array, promised: Array, accepted: Array) -> None:
        cells, places = np.unique(cells, return_inverse=True)
        before = self._promised[cells]
        total = before + np.bincount(places, promised, len(cells))
        hits = before * self.ratio[cells] + np.bincount(places, accepted, len(cells))
        self.ratio[cells], self._promised[cells] = hits / total, np.minimum(total, self._memory)


class Calibrator:
    """Cells are slow and exact; a source's trust notices a collapse in a few rounds."""

    def __init__(self) -> None:
        self._cells = _Counts(_PRIOR, _MEMORY)
        self._recent = _Counts(_RECENT_PRIOR, _RECENT_MEMORY)
        self._first_choices = _Counts(_RECENT_PRIOR, _RECENT_MEMORY)
        self.seen = self._trust = np.zeros(0)
        self.reset(HEAD)
        self.seen[MEMORY:HEAD] = _TRIAL  # our own sources, whose drafts may be long from the first
        self._update_trust()

    def reset(self, source: int) -> None:
        """Call for each drafter that is new, or may be another server now."""
        self._cells.reset(source * _CELLS, (source + 1) * _CELLS)
        self._recent.reset(source, source + 1)
        self._first_choices.reset(source, source + 1)
        self.seen = np.pad(self.seen, (0, len(self.hit_rates) - len(self.seen)))
        self.seen[source] = 0
        self._update_trust()

    @property
    def hit_rates(self) -> Array:
        """How often each source's first choice has been right of late."""
        return self._first_choices.ratio

    @staticmethod
    def cells(sources: Array, kinds: Array, depths: Array, confidences: Array) -> Array:
        groups = (sources * KINDS + kinds) * (_DEEP + 1) + np.minimum(depths, _DEEP)
        cells: Array = groups * (_BINS + 1) + (confidences * _BINS).astype(np.int64)
        return cells

    def chances(self, confidences: Array, cells: Array) -> Array:
        chances = confidences * self._cells.ratio[cells] * self._trust[cells // _CELLS]
        capped: Array = np.minimum(chances, MAX_CHANCE)
        return capped

    def observe(self, confidences: Array, cells: Array, first: Array, accepted: Array) -> None:
        sources = cells // _CELLS
        promised = np.minimum(MAX_CHANCE, confidences * self._cells.ratio[cells])
        self._recent.observe(sources, promised, accepted)
        self._cells.observe(cells, confidences, accepted)
        self._first_choices.observe(sources, first, first & accepted)
        self.seen += np.bincount(sources, minlength=len(self.seen))
        self._update_trust()

    def _update_trust(self) -> None:
        earned = np.minimum(1.0, _FIRST_TRUST + (1 - _FIRST_TRUST) * self.seen / _TRIAL)
        # The margin keeps an ordinary run of bad luck from counting.
        self._trust = np.minimum(earned, 1.25 * self._recent.ratio)

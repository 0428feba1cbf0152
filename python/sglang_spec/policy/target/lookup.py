"""Drafts from the request's own text: what followed the last time that it ended like this."""

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target.chains import NO_TOKEN, Chains, Depths
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol.arrays import Array, ragged

# A guess at how often a match of each length goes on; calibration corrects it.
_CONFIDENCE = np.array([0, 0, 0.25, 0.4, 0.5, 0.5, 0.65, 0.65, 0.65, 0.65, 0.8])
_LONGEST = len(_CONFIDENCE) - 1
_BACK = np.arange(1, _LONGEST + 1)
_ENDINGS = np.array([2, 3, 5, _LONGEST])  # the lengths that are indexed
_RANDOM = np.random.default_rng(0).integers(0, 2**62, (_LONGEST + 1, len(_ENDINGS))) * 2 + 1
_WEIGHTS = _RANDOM[1:] * (_BACK[:, None] <= _ENDINGS)
_INDEX_BITS = 22
_SOURCE = SOURCES.index("lookup")


class Lookup:
    """One hash table for all requests, from an ending to the last position that followed it.

    What it names is checked against the request's own text, so a collision only loses a match.
    """

    def __init__(self, requests: RequestTable) -> None:
        self._requests = requests
        self._positions = np.zeros(2**_INDEX_BITS, np.int32)

    def index(self, rows: Array) -> None:
        """Takes in the tokens that are new. A round does so while the device works."""
        requests, lengths = self._requests, self._requests.length[rows]
        starts = np.maximum(requests.indexed[rows], lengths - requests.window)
        owners, places = ragged(lengths - starts)
        positions = starts[owners] + places
        keys = self._keys(rows[owners], self._ending(rows[owners], positions))
        self._positions[keys] = positions[:, None]
        requests.indexed[rows] = lengths

    def _ending(self, rows: Array, positions: Array) -> Array:
        """The tokens before each position, the nearest first."""
        return self._requests.at(rows[..., None], positions[..., None] - _BACK)

    def _keys(self, rows: Array, endings: Array) -> Array:
        keys: Array = ((endings + 1) @ _WEIGHTS + rows[:, None] * _RANDOM[0]) >> (64 - _INDEX_BITS)
        return keys

    def propose(self, rows: Array, depths: Depths) -> Chains | None:
        requests, lengths = self._requests, self._requests.length[rows]
        ending = self._ending(rows, lengths)
        found = self._positions[self._keys(rows, ending)]
        same = self._ending(rows[:, None], found) == ending[:, None]
        # A row may still hold an earlier request's tokens outside the text.
        oldest = np.maximum(0, lengths - requests.window)[:, None]
        matched = np.minimum(same.cumprod(2).sum(2), found - oldest) * (found < lengths[:, None])
        longest = matched.max(1)
        if not (counts := depths.after(longest, _ENDINGS[0])).any():
            return None
        start = found[np.arange(len(rows)), matched.argmax(1)][:, None]
        ahead = np.arange(counts.max())
        period = np.maximum(1, lengths[:, None] - start)  # near the end, the text is a loop
        tokens = requests.at(rows[:, None], start + ahead % period)
        confidences = _CONFIDENCE[(longest[:, None] + ahead).clip(0, _LONGEST)]
        return Chains(np.where(ahead < counts[:, None], tokens, NO_TOKEN), confidences, _SOURCE)

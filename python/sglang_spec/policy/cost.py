"""How long a step takes on this server."""

import json
import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from sglang_spec.protocol.arrays import Array

FORMAT_VERSION = 1
MAX_ROWS = 2**24
# Each row has a vocabulary of logits, and long before so many a GPU is bound by compute.
VERIFY_ROWS = 512
# FlashAttention takes a tree in two passes, which only a step this wide repays.
CASCADE_WIDTH = 16
_NEARLY_FREE = 1.2  # of a plain step: the most that a step may take for the sake of its trees
_MOST_INVERSION = 1.25


class Profile(msgspec.Struct, frozen=True):
    """Step time = curve(rows) + per_request x requests + per_key x keys + per_pair x pairs.

    Keys are the batch's cached tokens, and pairs each row times its own request's cached tokens.
    The curve is measured at many sizes, so it follows kernel tiles, graph sizes and MoE experts.
    """

    version: int
    key: dict[str, str]  # model, hardware and settings that it was measured with
    rows: list[int]
    seconds: list[float]
    per_request_s: float
    per_key_s: float
    per_pair_s: float
    per_verified_key_s: float = 0.0  # more, in a step with any draft: a GPU's kernel is another

    def __post_init__(self) -> None:
        if self.version != FORMAT_VERSION:
            raise ValueError(f"it has format {self.version}; this release reads {FORMAT_VERSION}")
        if len(self.rows) < 2 or len(self.rows) != len(self.seconds) or self.rows[0] != 1:
            raise ValueError("it needs a time for each of two or more row counts, starting at 1")
        if self.rows != sorted(set(self.rows)) or self.rows[-1] > MAX_ROWS:
            raise ValueError("its row counts must rise, to 2**24 at most")
        slopes = (self.per_request_s, self.per_key_s, self.per_pair_s, self.per_verified_key_s)
        if min(self.seconds) <= 0 or not all(0 <= x < 3600 for x in (*self.seconds, *slopes)):
            raise ValueError("its times must be positive, and under an hour")

    @property
    def is_disturbed(self) -> bool:
        """Something else ran meanwhile, for a step took far longer than a larger one."""
        later = np.minimum.accumulate(self.seconds[::-1])[::-1]
        return bool((self.seconds > _MOST_INVERSION * later).any())


def read_profile(data: bytes) -> Profile:
    """Raises ValueError. The file may have passed through an editor, in any Unicode encoding."""
    try:
        return msgspec.convert(json.loads(data), Profile)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def padded_widths(most: int) -> tuple[int, ...]:
    """That a GPU has graphs for. The narrow ones lie close, for a large batch pays for each row."""
    return (*(width for width in (1, 2, 3, 4, 6, 8, 16, 32) if width < most), most)


def reach_of(width: int, most: int, *, trees: bool) -> int:
    """The most rows of one request in a *packed* step, where `width` is only their mean."""
    return min(most, max(8, width * (1 + trees))) if width > 1 else 1


class CostModel:
    """A profile, corrected from live steps."""

    # The whole machine's speed drifts within seconds. The curve's shape hardly does.
    _SCALE_RATE, _SHAPE_RATE = 0.15, 0.02
    _MAX_ERROR = 0.25  # so that one stall does not count for much

    def __init__(
        self,
        profile: Profile,
        widths: Sequence[int] = (),
        most_rows: int = MAX_ROWS,
        reaches: Sequence[int] = (),
        tree_width: int = 1,
    ) -> None:
        """With `widths`, a step has one of those numbers of rows for each request.

        With `reaches`, the requests share those rows out. See `reach_of`. A step that is narrower
        than `tree_width` takes only chains.
        """
        self.profile, self.widths, self._most_rows = profile, tuple(widths), most_rows
        self.reaches, self.tree_width = tuple(reaches or widths), tree_width
        self._rows = np.array(profile.rows, np.float64)
        self._seconds = np.array(profile.seconds)
        self._scale = 1.0
        self._tabulate()

    def _tabulate(self) -> None:
        # More rows are never cheaper; where they seem so, the smaller step was disturbed.
        self._curve = np.minimum.accumulate(self._seconds[::-1])[::-1]
        # Two close points would magnify their noise, and no row costs more than the mean one.
        rows, seconds = self._rows[-1], self._curve[-1]
        later_half = seconds - np.interp(rows // 2, self._rows, self._curve)
        self._slope = min(later_half / (rows - rows // 2), seconds / rows)

    @property
    def pair_s(self) -> float:
        """What a row costs for each cached token of its request."""
        return self._scale * self.profile.per_pair_s

    @property
    def key_s(self) -> float:
        """What each cached token costs a request that has one row."""
        return self._scale * self.profile.per_key_s + self.pair_s

    def times(self, contexts: ArrayLike, most: int) -> Array:
        """Step time with 0 to `most` more rows than requests, not counting their `pair_s`."""
        contexts = np.asarray(contexts)
        return self._times(contexts, np.arange(len(contexts), len(contexts) + most + 1))

    def _times(self, contexts: Array, rows: Array | int) -> Array:
        curve = np.interp(rows, self._rows, self._curve)
        curve += np.maximum(0, rows - self._rows[-1]) * self._slope
        p = self.profile
        fixed = p.per_request_s * len(contexts) + (p.per_key_s + p.per_pair_s) * contexts.sum()
        leap = p.per_verified_key_s * contexts.sum() * (rows > len(contexts))
        return np.asarray(self._scale * (curve + fixed + leap))

    def most_drafts(self, requests: int) -> int:
        """That the mean one of so many requests has room for in one step."""
        rows = max(1, self._most_rows // requests)
        return max((width for width in self.widths if width <= rows), default=rows) - 1

    def affords_trees(self, contexts: Array) -> bool:
        if (rows := self.tree_width * len(contexts)) == len(contexts):
            return True
        plain_s, wide_s = self._times(contexts, np.array([len(contexts), rows])).tolist()
        return bool(rows <= self._most_rows and wide_s < _NEARLY_FREE * plain_s)

    def _padded(self, drafts: ArrayLike) -> Array:
        drafts = np.asarray(drafts)
        width = next((width for width in self.widths if width > drafts.max()), None)
        return drafts if width is None else np.full(len(drafts), width - 1)

    def time(self, contexts: ArrayLike, drafts: ArrayLike) -> float:
        """Of a step in which each request has one row, and one for each of its `drafts`."""
        contexts, drafts = np.asarray(contexts), self._padded(drafts)
        rows = len(contexts) + int(drafts.sum())
        return float(self._times(contexts, rows) + self.pair_s * (contexts @ drafts))

    def observe(self, rows: int, predicted_s: float, seconds: float) -> None:
        """A step of so many rows, for which `time` gave `predicted_s`, took `seconds`."""
        error = math.log(max(seconds, 1e-9) / predicted_s)
        error = max(-self._MAX_ERROR, min(self._MAX_ERROR, error))
        self._scale *= math.exp(self._SCALE_RATE * error)
        place = np.interp(rows, self._rows, np.arange(len(self._rows)))
        nearness = np.maximum(0, 1 - np.abs(np.arange(len(self._rows)) - place))
        self._seconds *= np.exp(self._SHAPE_RATE * error * nearness)
        self._tabulate()

    def rows(self, drafts: ArrayLike) -> int:
        """That such a step computes."""
        return int((self._padded(drafts) + 1).sum())

"""For which requests a round runs the DSpark head: those whose other drafts it would outdo."""

import collections
import itertools
import math
from collections.abc import Callable

import numpy as np

from sglang_spec.policy import budget
from sglang_spec.policy.calibration import Calibration
from sglang_spec.policy.cost import CostModel, Floats
from sglang_spec.policy.request import Request
from sglang_spec.policy.round import Round
from sglang_spec.policy.stats import blend
from sglang_spec.policy.tree import Tree, profit
from sglang_spec.protocol.guesses import Node

# From requests by their place in the batch, a depth and a floor, to guesses and the seconds taken.
RunHead = Callable[[dict[int, Request], int, float], tuple[list[Node], float]]
FIRST_TRIALS = 16  # rounds in which it runs for a few requests while it earns its trust
# Runs that only keep the estimates fresh: their share of the time, and the fewest rounds between.
PROBE_SHARE, PROBE_GAP = 0.01, 16
REMEMBERED_TREES = 32
_PARTS = (1, 2, 4, 8)  # it runs for all the requests that it might help, or for such a part


class Timing:
    """How long a run takes. Much of it may be fixed, as on a GPU, or hardly any, as on a CPU."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}  # by the number of requests

    def at_most(self, count: int) -> float:
        """Fewer requests take no longer, and twice as many no more than twice as long."""
        return min((s * max(1, count / known) for known, s in self._seconds.items()), default=0.0)

    def note(self, count: int, seconds: float) -> None:
        # A first run is slow, and so is one that a stall has hit.
        seconds = min(seconds, 2 * self.at_most(count) or seconds)
        usual = self._seconds.get(count, 0.0)
        usual = self._seconds[count] = blend(usual, seconds, 0.5 if seconds < usual else 0.1)
        # What was measured in quicker times must not keep promising more than this run gave.
        for known, then in self._seconds.items():
            self._seconds[known] = max(then, blend(then, usual * min(1, known / count), 0.5))


class HeadPolicy:
    def __init__(self, cost: CostModel) -> None:
        self.calibration = Calibration()
        self._cost, self._timing = cost, Timing()
        self._recent: collections.deque[list[float]] = collections.deque(maxlen=REMEMBERED_TREES)
        self._pooled: Floats = np.zeros(0)  # their survivals, falling
        self._rounds = self._probes = self._idle_rounds = 0

    def net_gain(self, round_: Round) -> float:
        """The most tokens that it could bring one request, beyond what they and it cost."""
        count = len(round_.requests)
        usual = np.maximum(0, self._pooled - round_.price).sum() / max(1, len(self._recent))
        return float(usual) - round_.rate * self._timing.at_most(count) / count

    def wanted(self, round_: Round) -> dict[int, Request]:
        self._rounds += 1
        able = [i for i, r in enumerate(round_.requests) if r.room and r.spare_slots > 0]
        worth = {i: profit(round_.trees[i].survivals, round_.asking_price) for i in able}
        able.sort(key=worth.__getitem__)
        if round_.share is None:
            places = self._best_part(round_, [i for i in able if worth[i] < round_.head_gain])
        else:
            total = self._pooled.sum()
            places = [i for i in able if worth[i] * len(self._recent) <= total]
        places = places or self._probe(round_, able)
        self._idle_rounds = 0 if places else self._idle_rounds + 1
        return {i: round_.requests[i] for i in places}

    def note(self, trees: list[Tree], seconds: float) -> None:
        self._recent.extend(tree.survivals for tree in trees)
        self._pooled = -np.sort(-np.fromiter(itertools.chain(*self._recent), np.float64))
        self._timing.note(len(trees), seconds)

    def _best_part(self, round_: Round, places: list[int]) -> list[int]:
        """The price is that of the cheapest rows. Only the budget knows how few of those remain."""
        gains = {0: round_.choice.profit}
        for count in {math.ceil(len(places) / part) for part in _PARTS} - {0}:
            survivals, hoped = [tree.survivals for tree in round_.trees], self._expected(count)
            for turn, place in enumerate(places[:count]):
                survivals[place] = hoped[turn::count]
            choice = budget.choose(survivals, round_.contexts, self._cost, round_.rate)
            gains[count] = choice.profit - round_.rate * self._timing.at_most(count)
        return places[: max(gains, key=gains.__getitem__)]

    def _expected(self, count: int) -> list[float]:
        """The falling survivals of so many usual trees together."""
        totals = np.concatenate(([0], self._pooled.cumsum()))
        stride = len(self._recent) / count
        marks = np.arange(0, len(self._pooled) + stride, stride)
        survivals: list[float] = (
            np.diff(np.interp(marks, np.arange(len(totals)), totals)) / stride
        ).tolist()
        return survivals

    def _probe(self, round_: Round, able: list[int]) -> list[int]:
        if self._rounds <= FIRST_TRIALS:
            return able[:2]
        # Every other one is for all requests, since the head may pay only for many at once.
        places = able if self._probes % 2 else able[:2]
        allowed_s = PROBE_SHARE * self._idle_rounds * round_.plain_s
        if self._idle_rounds < PROBE_GAP or allowed_s < self._timing.at_most(len(places)):
            return []
        self._probes += 1
        return places

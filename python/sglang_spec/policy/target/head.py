"""For which requests the DSpark head runs behind a step: those whose drafts it would outdo."""

import collections
import math

import numpy as np

from sglang_spec.policy.stats import blend
from sglang_spec.policy.target.round import Plan, Round
from sglang_spec.protocol.arrays import Array

FIRST_TRIALS = 16  # rounds in which it runs for a few requests while it earns its trust
# Runs that only keep the estimates fresh: their share of the time, and the fewest rounds between.
PROBE_SHARE, PROBE_GAP = 0.01, 16
REMEMBERED_TREES = 32
_PARTS = (1, 2, 4, 8)  # it runs for all the requests that it might help, or for such a part


class HeadTiming:
    """How long a run takes. Much of it may be fixed, as on a GPU, or hardly any, as on a CPU."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}  # by the number of requests

    def at_most(self, count: int) -> float:
        """Fewer requests take no longer, and twice as many no more than twice as long."""
        bounds = (s * max(1, count / known) for known, s in self._seconds.items())
        return min(bounds, default=0.0) if count else 0.0

    def note(self, count: int, seconds: float) -> None:
        # A first run is slow, and so is one that a stall has hit.
        seconds = min(seconds, 2 * self.at_most(count) or seconds)
        usual = self._seconds.get(count, 0.0)
        usual = self._seconds[count] = blend(usual, seconds, 0.5 if seconds < usual else 0.1)
        # What was measured in quicker times must not keep promising more than this run gave.
        for known, then in self._seconds.items():
            self._seconds[known] = max(then, blend(then, usual * min(1, known / count), 0.5))


class HeadPolicy:
    def __init__(self) -> None:
        self.timing = HeadTiming()
        self._recent: collections.deque[Array] = collections.deque(maxlen=REMEMBERED_TREES)
        self._pooled: Array = np.zeros(0)  # their survivals, falling
        self._rounds = self._probes = self._idle_rounds = 0

    def wanted(self, plan: Plan, able: Array, to_beat: float) -> Array:
        """Places in the batch. The drafts of the next round are taken to be like the plan's.

        `able` marks the requests that have room for a draft. Without the head, the round's profit
        is `to_beat`.
        """
        round_, worth = plan.round, plan.trees.profits(plan.round.asking_price)
        neediest: Array = worth.argsort(kind="stable")
        neediest = neediest[able[neediest]]
        if round_.share is None:
            helped = neediest[worth[neediest] < self._net_gain(round_)]
            places = helped[: self._best_count(plan, helped, to_beat)]
        else:
            places = neediest[worth[neediest] * len(self._recent) <= self._pooled.sum()]
        if not len(places) and self._is_probe_due(round_):
            places = neediest[: self._probe_size(round_)]
            self._probes += self._rounds >= FIRST_TRIALS
        self._rounds += 1
        self._idle_rounds = 0 if len(places) else self._idle_rounds + 1
        return places

    def note(self, survivals: Array) -> None:
        """survivals: [requests that it ran for, size]"""
        self._recent.extend(survivals[-REMEMBERED_TREES:])
        pooled = np.concatenate((np.zeros(0), *self._recent))
        self._pooled = -np.sort(-pooled[pooled > 0])

    def _net_gain(self, round_: Round) -> float:
        """The most tokens that it could bring one request, beyond what they and it cost."""
        count = len(round_.rows)
        usual = np.maximum(0, self._pooled - round_.price).sum() / max(1, len(self._recent))
        return float(usual) - round_.rate * self.timing.at_most(count) / count

    def _is_probe_due(self, round_: Round) -> bool:
        probe_s = self.timing.at_most(self._probe_size(round_))
        is_paid = PROBE_SHARE * self._idle_rounds * round_.plain_s >= probe_s
        return self._rounds < FIRST_TRIALS or (self._idle_rounds >= PROBE_GAP and is_paid)

    def _best_count(self, plan: Plan, places: Array, to_beat: float) -> int:
        """The price is that of the cheapest rows. Only the budget knows how few of those remain."""
        round_, known = plan.round, plan.trees.survivals
        size, gains = round_.options.num_draft_tokens - 1, {0: to_beat}
        for count in {math.ceil(len(places) / part) for part in _PARTS} - {0}:
            survivals = np.zeros((len(known), size))
            survivals[:, : known.shape[1]] = known
            survivals[places[:count]] = self._expected(count, size)
            profit = round_.budget.choose(survivals).profit
            gains[count] = profit - round_.rate * self.timing.at_most(count)
        return max(gains, key=gains.__getitem__)

    def _expected(self, count: int, size: int) -> Array:
        """The survivals [count, size] of so many usual trees."""
        totals = np.concatenate(([0], self._pooled.cumsum()))
        stride = len(self._recent) / count
        marks = np.arange(count * size + 1) * stride
        survivals = np.diff(np.interp(marks, np.arange(len(totals)), totals)) / stride
        return survivals.reshape(size, count).T

    def _probe_size(self, round_: Round) -> int:
        """Every other one is for all requests, since the head may pay only for many at once."""
        return len(round_.rows) if self._probes % 2 else min(2, len(round_.rows))

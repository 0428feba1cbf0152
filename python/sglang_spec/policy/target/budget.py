"""Which draft tokens to verify: D-Cut's pruning and DSpark's confidence scheduling as one rule.

Time is worth `rate` tokens a second, the rate that the server keeps up on average. Take tokens
by falling survival across the whole batch, up to the count at which expected tokens exceed the
worth of their time by most. Doing so every round maximises tokens per second in the long run.
"""

from typing import NamedTuple

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target.trees import Drafts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Floats, FloatTable, Ints, compiled


class Choice(NamedTuple):
    counts: Array  # for each request, how many of its drafts to verify
    profit: float  # expected accepted tokens, less the worth of the time that they add


class Budget:
    """For one batch. It is made while the device works, so that choosing is quick."""

    def __init__(self, cost: CostModel, contexts: Array, rate: float, size: int) -> None:
        """`size` is the most draft tokens of a request, where the batch leaves room for them."""
        self.size = size = min(size, cost.most_drafts(len(contexts)))
        times = cost.times(contexts, size * len(contexts))
        self._costs = rate * (times - times[0])  # by the number of draft tokens
        self._pair_costs = rate * cost.pair_s * contexts  # for each token of each request
        self._sizes = np.array([w - 1 for w in cost.widths if w <= size + 1], np.int64)  # padded
        drafts = self._sizes * len(contexts) if cost.widths else np.arange(len(times))
        if cost.widths:  # the narrowest step is paid for in any case, and it may have drafts
            self._costs -= self._costs[drafts[0]] + self._sizes[0] * self._pair_costs.sum()
        drafts = drafts[drafts > 0]
        pair_cost = self._pair_costs.mean() if cost.widths else self._pair_costs.min()
        # The survival below which no draft token could pay, however many were verified together.
        each = (self._costs[drafts] / drafts).min() + pair_cost if size else 1.0
        self.price = float(each)
        self._terms = self._sizes, self._costs, self._pair_costs

    def choose(self, survivals: Array, share: float | None = None) -> Choice:
        """survivals: [requests, up to `size`], falling, and 0 where there is no token.

        A `share` takes that part of all tokens, at any cost.
        """
        return Choice(*_cut(np.ascontiguousarray(survivals), *self._terms, share or 0.0))

    def choose_at(self, survivals: Array, size: int) -> Choice:
        """For a step that pads each request to that many drafts."""
        terms = np.array([size]), self._costs, self._pair_costs
        return Choice(*_cut(np.ascontiguousarray(survivals), *terms, 0.0))

    def padded(self, counts: Array) -> int:
        """The drafts that a step with those pads each request to."""
        return int(self._sizes[self._sizes.searchsorted(counts.max())])

    def forecast(self, drafts: Array, awaited: Array, hit_rate: float, steps: int) -> Array:
        """The profits after 0 to `steps` more steps of the drafters of the `awaited` places."""
        return _forecast(drafts, awaited, hit_rate, steps, *self._terms)


@compiled
def _cut(
    survivals: FloatTable, sizes: Ints, costs: Floats, pair_costs: Floats, share: float
) -> tuple[Array, float]:
    """With `sizes`, the step pads every request to one of those numbers of drafts."""
    requests, most = survivals.shape
    counts, worths = np.zeros(requests, np.int64), np.empty(survivals.size)
    owners, gains, total = np.empty(survivals.size, np.int64), np.zeros(most + 1), 0
    for place in range(requests):
        while counts[place] < most and survivals[place, counts[place]] > 0:
            survival, counts[place] = survivals[place, counts[place]], counts[place] + 1
            gains[counts[place]] += survival
            worths[total], owners[total] = survival - (0 if share else pair_costs[place]), place
            total += 1
    best, profit, gain = 0, 0.0, 0.0
    if len(sizes) and not share:
        for size in sizes:
            gain = gains[: size + 1].sum() - costs[size * requests] - size * pair_costs.sum()
            best, profit = (size, gain) if gain > profit else (best, profit)
        return np.minimum(counts, best), profit
    order, counts[:] = np.argsort(-worths[:total], kind="mergesort"), 0
    for count in range(1, total + 1):
        gain += worths[order[count - 1]]
        if count == round(share * total) if share else gain - costs[count] > profit:
            best, profit = count, gain - costs[count]
    for token in order[:best]:
        counts[owners[token]] += 1
    return counts, profit


@compiled
def _forecast(
    drafts: Drafts,
    awaited: Ints,
    hit_rate: float,
    steps: int,
    sizes: Ints,
    costs: Floats,
    pair_costs: Floats,
) -> Array:
    """Each step is hoped to add one token below each tip, right at that rate."""
    requests, width = drafts.shape
    survivals, profits = np.empty((requests, width - 1)), np.empty(steps + 1)
    for place in range(requests):
        for row in range(1, width):
            survivals[place, row - 1] = drafts[place, row].survival
    profits[0] = _cut(survivals, sizes, costs, pair_costs, 0.0)[1]
    for step in range(1, steps + 1):
        for place in awaited:
            for tip in drafts[place]:
                hoped, rank = (
                    tip.unguessed * hit_rate**step * (tip.depth + step <= steps),
                    width - 1,
                )
                while rank > 0 and survivals[place, rank - 1] < hoped:
                    if rank < width - 1:
                        survivals[place, rank] = survivals[place, rank - 1]
                    rank -= 1
                    survivals[place, rank] = hoped
        profits[step] = _cut(survivals, sizes, costs, pair_costs, 0.0)[1]
    return profits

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
from sglang_spec.protocol.compiled import Floats, FloatTable, Ints, IntTable, compiled, inner


class Choice(NamedTuple):
    counts: Array  # for each request, how many of its drafts to verify
    profit: float  # expected accepted tokens, less the worth of the time that they add
    size: int = 0  # of a step of one of the cost model's widths: its drafts for the mean request

    @property
    def rows(self) -> Array:
        """For drafts, that the step costs as if each request had."""
        return np.full_like(self.counts, self.size) if self.size else self.counts


class Budget:
    """For one batch. It is made while the device works, so that choosing is quick."""

    def __init__(
        self, cost: CostModel, contexts: Array, rate: float, size: int, *, branches: bool = True
    ) -> None:
        """`size` is the most draft tokens of a request, where the batch leaves room for them."""
        mean = min(size, cost.most_drafts(len(contexts)))
        self.branches = branches and cost.affords_trees(contexts)
        widths = {1, *range(cost.tree_width if self.branches else 1, mean + 2)}
        pairs = zip(cost.widths, cost.reaches, strict=True)
        shapes = [(w - 1, min(size, reach - 1)) for w, reach in pairs if w in widths]
        # For each width: the drafts of the mean request, and the most of any.
        self._shapes = np.array(shapes, np.int64).reshape(-1, 2)
        self.sizes, self.size = self._shapes[:, 0], shapes[-1][1] if shapes else mean
        times = cost.times(contexts, mean * len(contexts))
        self._costs = rate * (times - times[0])  # by the number of draft tokens
        self._pair_costs = rate * cost.pair_s * contexts  # for each token of each request
        drafts = self.sizes * len(contexts) if cost.widths else np.arange(len(times))
        if cost.widths:  # the narrowest step is paid for in any case, and it may have drafts
            self._costs -= self._costs[drafts[0]] + self.sizes[0] * self._pair_costs.sum()
        drafts = drafts[drafts > 0]
        pair_cost = self._pair_costs.mean() if cost.widths else self._pair_costs.min()
        # The survival below which no draft token could pay, however many were verified together.
        each = (self._costs[drafts] / drafts).min() + pair_cost if mean else 1.0
        self.price = float(each)
        self._terms = self._shapes, self._costs, self._pair_costs

    def choose(self, survivals: Array, share: float | None = None) -> Choice:
        """survivals: [requests, up to `size`], falling, and 0 where there is no token.

        A `share` takes that part of all tokens, at any cost.
        """
        return Choice(*_cut(np.ascontiguousarray(survivals), *self._terms, share or 0.0))

    def choose_at(self, survivals: Array, size: int) -> Choice:
        """For a step with that many drafts for the mean request."""
        terms = self._shapes[self.sizes == size], self._costs, self._pair_costs
        return Choice(*_cut(np.ascontiguousarray(survivals), *terms, 0.0))

    def forecast(self, drafts: Array, awaited: Array, hit_rate: float, steps: int) -> Array:
        """The profits after 0 to `steps` more steps of the drafters of the `awaited` places."""
        return _forecast(drafts, awaited, hit_rate, steps, *self._terms)


@compiled
def _cut(
    survivals: FloatTable, shapes: IntTable, costs: Floats, pair_costs: Floats, share: float
) -> tuple[Array, float, int]:
    """With `shapes`, the step must take one of those."""
    requests, most = survivals.shape
    worths, owners, total = np.empty(survivals.size), np.empty(survivals.size, np.int64), 0
    for place in range(requests):
        for rank in range(most):
            if survivals[place, rank] > 0:
                own_cost = 0.0 if share or len(shapes) else pair_costs[place]
                worths[total], owners[total] = survivals[place, rank] - own_cost, place
                total += 1
    order = np.argsort(-worths[:total], kind="mergesort")  # stable, so parents come first
    worths, owners = worths[order], owners[order]
    best, profit, size = np.zeros(requests, np.int64), 0.0, 0
    if share:
        count = min(round(share * total), len(costs) - 1)
        best, gain = _take(worths, owners, requests, count, most)
        for mean, reach in shapes[::-1]:
            size = mean if best.max() <= reach and count <= mean * requests else size
        return best, gain - costs[count], size
    for mean, reach in shapes:
        counts, gain = _take(worths, owners, requests, mean * requests, reach)
        gain -= costs[mean * requests] + mean * pair_costs.sum()
        if gain > profit:
            best, profit, size = counts, gain, mean
    if total and not len(shapes):
        gains = worths.cumsum() - costs[1 : total + 1]
        if gains.max() > 0:
            best, profit = _take(worths, owners, requests, gains.argmax() + 1, most)[0], gains.max()
    return best, profit, size


@inner
def _take(
    worths: Array, owners: Array, requests: int, count: int, reach: int
) -> tuple[Array, float]:
    """The first `count` tokens, but at most `reach` of one request: each one's, and their worth."""
    counts, gain = np.zeros(requests, np.int64), 0.0
    for token, owner in enumerate(owners):
        if count and counts[owner] < reach:
            counts[owner], count, gain = counts[owner] + 1, count - 1, gain + worths[token]
    return counts, gain


@compiled
def _forecast(
    drafts: Drafts,
    awaited: Ints,
    hit_rate: float,
    steps: int,
    shapes: IntTable,
    costs: Floats,
    pair_costs: Floats,
) -> Array:
    """Each step is hoped to add one token below each tip, right at that rate."""
    requests, width = drafts.shape
    survivals, profits = np.empty((requests, width - 1)), np.empty(steps + 1)
    for place in range(requests):
        for row in range(1, width):
            survivals[place, row - 1] = drafts[place, row].survival
    profits[0] = _cut(survivals, shapes, costs, pair_costs, 0.0)[1]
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
        profits[step] = _cut(survivals, shapes, costs, pair_costs, 0.0)[1]
    return profits

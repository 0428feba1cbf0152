"""Which draft tokens to verify: D-Cut's pruning and DSpark's confidence scheduling as one rule.

Time is worth `rate` tokens a second, the rate that the server keeps up on average. Take tokens
by falling survival across the whole batch, up to the count at which expected tokens exceed the
worth of their time by most. Doing so every round maximises tokens per second in the long run.
"""

from typing import NamedTuple

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.protocol.arrays import Array


class Choice(NamedTuple):
    counts: Array  # for each request, how many of its nodes to verify
    profit: float  # expected accepted tokens, less the worth of the time that they add


class Budget:
    """For one batch. It is made while the device works, so that choosing is quick."""

    def __init__(self, cost: CostModel, contexts: Array, rate: float, size: int) -> None:
        """`size` is the most draft tokens of a request, where the batch leaves room for them."""
        self.size = size = min(size, cost.most_drafts(len(contexts)))
        times = cost.times(contexts, size * len(contexts))
        self._row_costs = rate * (times - times[0])  # by the number of draft tokens
        self._pair_costs = rate * cost.pair_s * contexts[:, None]
        self._sizes = np.array([w - 1 for w in cost.widths if w <= size + 1], np.int64)  # padded
        if cost.widths:
            costs = self._row_costs[self._sizes * len(contexts)]
            costs = costs + self._sizes * self._pair_costs.sum()
            self._size_costs = costs - costs[0]
            drafts, costs = self._sizes * len(contexts), self._size_costs
        else:
            drafts = np.arange(len(times))
            costs = self._row_costs + drafts * self._pair_costs.min()
        # The survival below which no draft token could pay, however many were verified together.
        self.price = float((costs[drafts > 0] / drafts[drafts > 0]).min()) if size else 1.0
        # The same, if every request is to have a draft.
        self.price_for_all = float(self._row_costs[len(contexts)]) / len(contexts) if size else 1.0

    def choose(self, survivals: Array, share: float | None = None) -> Choice:
        """survivals: [requests, any], falling, and 0 where there is no token.

        A `share` takes that part of all tokens, at any cost.
        """
        survivals = survivals[:, : self.size]  # a large batch leaves no room for the rest
        exists = survivals > 0
        if share is None and len(self._sizes):
            gains = np.concatenate(((0,), survivals.sum(0).cumsum()))
            profits = gains[np.minimum(self._sizes, survivals.shape[1])] - self._size_costs
            best = profits.argmax()
            return Choice(np.minimum(exists.sum(1), self._sizes[best]), float(profits[best]))
        worth = (survivals - self._pair_costs if share is None else survivals)[exists]
        order = (-worth).argsort(kind="stable")
        profits = np.concatenate(((0,), worth[order].cumsum())) - self._row_costs[: len(order) + 1]
        count = profits.argmax() if share is None else round(share * len(order))
        counts = np.bincount(exists.nonzero()[0][order[:count]], minlength=len(survivals))
        return Choice(counts, float(profits[count]))

"""The best that the cost curve and the acceptance allow."""

import heapq

import numpy as np
from policy.simulation.language import Script
from policy.simulation.plain import PlainTarget

from sglang_spec.policy.target.budget import Budget
from sglang_spec.protocol.arrays import Array


class Ideal(PlainTarget):
    """Drafts are free and always there, and their true chances are known.

    It has none of the planner's thresholds, so that the planner can be judged against it.
    """

    def decode(self) -> None:
        cost, contexts, totals = self.scenario.verify_cost(), self.contexts, self.totals
        survivals = np.zeros((len(contexts), self.scenario.options.num_draft_tokens - 1))
        trees = list(map(self._likeliest, self.running, survivals))
        # Time is worth the rate that is kept up, and choosing by that rate converges on the best.
        plain = len(contexts) / cost.time(contexts, 0 * contexts)
        rate = totals.tokens_per_s if totals.tokens else plain
        budget = Budget(cost, contexts, rate, survivals.shape[1])
        choice = budget.choose(survivals[:, : budget.size])
        self.ends_at += cost.time(contexts, choice.rows)
        for script, tree, count in zip(self.running, trees, choice.counts, strict=True):
            self.verify(script, tree[:count])

    def _likeliest(self, script: Script, survivals: Array) -> list[tuple[int, int]]:
        """Each node's parent and token, by falling survival. Fills in their `survivals`."""
        end = min(script.length + self.scenario.options.num_steps, len(script.text) - 1)
        choices = None if self.scenario.takes_trees else 1
        tree: list[tuple[int, int]] = []
        heap: list[tuple[float, int, int, int]] = []
        negative, position, token = -1.0, script.length - 1, script.text[script.length - 1]
        while len(tree) < len(survivals):
            if position + 1 < end:
                for child, chance in script.candidates(position, token)[:choices]:
                    heapq.heappush(heap, (negative * chance, len(tree), position + 1, child))
            if not heap:
                break
            negative, parent, position, token = heapq.heappop(heap)
            survivals[len(tree)] = -negative
            tree.append((parent, token))
        return tree

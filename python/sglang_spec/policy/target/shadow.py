"""What speculation would have brought, found by following plain decoding through its drafts.

A request's *shadow round* begins with the drafts that a real round would have verified. It lasts
for as long as the plain steps' tokens stay in that tree, and ends with the first that leaves it,
which would have been the bonus token.
"""

from typing import Annotated

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.config.options import MAX_DRAFT_TOKENS
from sglang_spec.policy.target.round import Block, Plan
from sglang_spec.policy.target.trees import DRAFT, Drafts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, IntTable, array_of, compiled, record

# It holds only for the text of `length` tokens, which has followed the tree to `row`.
_WALK = record(length="i8", row="i8", size="i8")
_Walks = Annotated[Array, array_of(_WALK)]
_SOURCES = len(SOURCES)


class Shadow:
    def __init__(self, capacity: int) -> None:
        self._walks = np.zeros(capacity, _WALK)
        self._trees = np.zeros((capacity, MAX_DRAFT_TOKENS), DRAFT)

    def follow(self, plan: Plan, block: Block) -> tuple[Array, int]:
        """The step's tokens that drafts foresaw, by source, and the shadow rounds that began."""
        terms = plan.round.entries, plan.lengths, plan.drafts, plan.choice.counts
        return _follow(self._walks, self._trees, *terms, *block)


@compiled
def _follow(
    walks: _Walks,
    trees: Drafts,
    entries: Ints,
    lengths: Ints,
    drafts: Drafts,
    sizes: Ints,
    tokens: IntTable,
    counts: Ints,
) -> tuple[Array, int]:
    accepted, begun = np.zeros(_SOURCES, np.int64), 0
    for place, entry in enumerate(entries):
        walk, tree = walks[entry], trees[entry]
        if counts[place] == 0:
            continue
        if walk.length != lengths[place]:
            walk.row, walk.size, begun = 0, sizes[place], begun + 1
            for row in range(1, 1 + walk.size):
                tree[row] = drafts[place, row]
        walk.length = 0
        for row in range(1, 1 + walk.size):
            if tree[row].parent == walk.row and tree[row].token == tokens[place, 0]:
                walk.row, walk.length = row, lengths[place] + 1
                accepted[tree[row].label] += 1
                break
    return accepted, begun

"""What it is worth to the target that the drafter goes on from each node.

While the target verifies, each way of leaving its tree (an accepted path and a bonus token) is an
outcome, and the next draft starts below one of them. So a node is worth the chance that the text
reaches it, if the draft that it belongs to could still pay there.
"""

from typing import NamedTuple

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, best_of_each
from sglang_spec.protocol.draft_reqs import NO_SLOT, DraftReqs

MAX_STEPS = 8  # of one pass
MAX_COMPUTED = 192  # nodes of a request that hold KV
MIN_WORTH = 0.005
MIN_REACH = 0.001  # of a node that is sent


class Assessment(NamedTuple):
    """For each node."""

    worth: Array  # 0 for one that is not to be computed
    offered: Array  # worth sending


def assess(reqs: DraftReqs) -> Assessment:
    forest, owner = reqs.forest, reqs.forest.owner
    computed, floor, depth = reqs.node_slots != NO_SLOT, reqs.floor[owner], reqs.depth[owner]
    pending, first = reqs.is_pending(), forest.is_first()
    # The text is the root of the tree under verification, and so counts as pending.
    in_draft = ~np.concatenate((pending, (True,)))[forest.parent] | (reqs.outcomes[owner] == 0)
    confidence = np.where(in_draft & first & (floor == 0), 0.99, forest.confidence)
    confidence = confidence * (first | reqs.branch[owner] | ~in_draft)
    reach = forest.along_paths(np.multiply, confidence)
    survival = forest.along_paths(np.multiply, np.where(in_draft, confidence, 1.0))
    level = forest.along_paths(np.add, in_draft.astype(np.int64))

    wanted = ~computed & (level < depth) & (survival >= floor) & (reach >= MIN_WORTH)
    wanted &= forest.position - reqs.length[owner] < m.MAX_PATH - MAX_STEPS
    wanted &= np.bincount(owner[computed], minlength=reqs.capacity)[owner] < MAX_COMPUTED
    if len(outcomes := (~in_draft & ~pending).nonzero()[0]):
        order, rank = best_of_each(owner[outcomes], reach[outcomes])
        wanted[outcomes[order[rank >= reqs.outcomes[owner[outcomes[order]]]]]] = False

    # Both reach and survival fall along a path, so the parent of what is offered is offered too.
    offered = (reach >= MIN_REACH) & (survival >= floor / 4) & (level <= depth)
    if len(forest) > m.MAX_NODES:
        nodes = offered.nonzero()[0]
        order, rank = best_of_each(owner[nodes], reach[nodes])
        offered[nodes[order[rank >= m.MAX_NODES]]] = False
    return Assessment(reach * wanted, offered | (first & (forest.parent < 0)))

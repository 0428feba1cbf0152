"""A draft pass: a few steps of a beam, from one upload to one read.

A request's row of the KV table lists its text, and then a *window* of its tree's nodes: those that
were computed earlier, the first step's, and `width` for each later step. A mask over the window
lets each node see only its ancestors, so all of a request's rows share one read of its text.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sglang_spec.protocol.arrays import Array, ancestry, best_of_each, ragged, ranks
from sglang_spec.protocol.draft_reqs import NO_SLOT, DraftReqs
from sglang_spec.protocol.forest import Forest

MIN_CONFIDENCE = 0.008
TakeSlots = Callable[[int], Array]


class BeamShape(NamedTuple):
    steps: int
    width: int  # rows of each request in a step
    catch_up: int  # the most unread tokens of a request that the first step takes
    rows: int  # the most in the first step; all of a request's unread tokens count as one
    trees: bool  # otherwise there is no mask, and a node must follow all that have KV


@dataclasses.dataclass(frozen=True)
class DraftPass:
    """What the host prepares. Each array's first index is the request."""

    rows: Array
    steps: int
    width: int
    contexts: Array  # tokens of text before the window
    earlier: int  # places in the window before the first step's
    slots: Array  # [n, window]: KV slots, with `NO_SLOT` where there is no node
    seen: Array  # [n, earlier + first, earlier + first]: each node's ancestors, and itself
    # The first step, [n, first]. `counts` of them are nodes.
    counts: Array
    tokens: Array
    worth: Array
    # The nodes that later steps may choose besides the new ones, [n, any].
    spare_tokens: Array
    spare_worth: Array
    spare_parents: Array  # places in the window, or -1 for the text
    nodes: Array  # [n, first + any]: in the forest, or -1
    branch: Array
    offsets: Array  # from a position here to the same one in the target's text
    seeds: Array
    sampling: Array  # as in `DraftReqs`


class PassResult(NamedTuple):
    """For each row that was computed: [n, first + (steps - 1) x width]."""

    choices: Array  # for the later steps' rows: a place among the spare nodes and the candidates
    worth: Array
    positions: Array
    tokens: Array  # [n, rows, candidates], the likeliest first
    confidences: Array


def continues_chain(reqs: DraftReqs) -> Array:
    """The nodes that follow all of their request's that have KV. Only they need no mask."""
    forest = reqs.forest
    chains = np.bincount(forest.owner[reqs.node_slots != NO_SLOT], minlength=reqs.capacity)
    continues: Array = forest.position == (reqs.length + chains)[forest.owner]
    return continues


def prepare(
    reqs: DraftReqs, rows: Array, worth: Array, shape: BeamShape, take: TakeSlots
) -> DraftPass:
    """`worth` has a value for each node. Unread tokens become nodes, in a chain."""
    count, places = len(rows), np.full(reqs.capacity, -1)
    places[rows] = np.arange(count)
    owners = places[reqs.forest.owner]
    wanted = (worth > 0) & (owners >= 0)
    nodes = wanted.nonzero()[0]
    order, rank = best_of_each(owners[nodes], worth[nodes])
    nodes = nodes[order]
    in_first = rank < shape.width
    most = shape.rows - np.count_nonzero(reqs.length[rows] > reqs.cached[rows])
    if in_first.sum() > most:  # each request's best, and then the best of all
        in_first[(-(worth[nodes] * in_first + (rank == 0))).argsort()[most:]] = False
    spare = ~in_first & (rank < shape.width * shape.steps) & (shape.steps > 1 and shape.trees)

    chains, chain_worth = _add_unread(reqs, rows, shape.catch_up)
    forest, worth = reqs.forest, np.concatenate((worth, chain_worth))
    owners = places[forest.owner]
    firsts = _by_owner(np.concatenate((nodes[in_first], chains)), owners, count)
    computed = _by_owner(((reqs.node_slots != NO_SLOT) & (owners >= 0)).nonzero()[0], owners, count)
    spares, window = _by_owner(nodes[spare], owners, count), np.concatenate((computed, firsts), 1)
    # Node -1 is a spare one, for the places that hold none and for the text as a parent.
    own = np.arange(window.shape[1])
    columns = np.full(len(forest) + 1, -1)
    columns[window] = own
    columns[-1] = -1
    parents = columns[forest.parent[window]]

    real, later = firsts >= 0, (shape.steps - 1) * shape.width
    taken = take(int(real.sum()) + count * later)
    reqs.node_slots[firsts[real]] = taken[count * later :]
    slots = np.concatenate(
        (reqs.node_slots[window] * (window >= 0), taken[: count * later].reshape(count, later)), 1
    )
    return DraftPass(
        *(rows, shape.steps, shape.width, reqs.cached[rows], computed.shape[1], slots),
        seen=ancestry(np.where((parents >= 0) & (window >= 0), parents, own)),
        counts=real.sum(1),
        tokens=forest.token[firsts] * real,
        worth=worth[firsts] * real,
        spare_tokens=forest.token[spares],
        spare_worth=worth[spares] * (spares >= 0),
        spare_parents=np.where(spares >= 0, columns[forest.parent[spares]], -1),
        nodes=np.concatenate((firsts, spares), 1),
        branch=reqs.branch[rows] & shape.trees,
        offsets=reqs.skipped[rows],
        seeds=reqs.seed[rows],
        sampling=reqs.sampling[rows],
    )


def _add_unread(reqs: DraftReqs, rows: Array, most: int) -> tuple[Array, Array]:
    """The new nodes, and their worth: only the text's last token has children that matter."""
    owners, steps = ragged(np.minimum(reqs.length[rows] - reqs.cached[rows], most))
    rows, nodes = rows[owners], np.arange(len(owners)) + len(reqs.forest)
    positions = reqs.cached[rows] + steps
    if len(nodes):
        parents = np.where(steps > 0, nodes - 1, -1)
        reqs.add_nodes(
            Forest(rows, parents, reqs.at(rows, positions), np.ones(len(rows)), positions)
        )
    return nodes, positions == reqs.length[rows] - 1


def _by_owner(nodes: Array, owners: Array, count: int) -> Array:
    """[count, most]: each owner's nodes in their order, and then -1."""
    nodes = nodes[owners[nodes].argsort(kind="stable")]
    rank = ranks(owners[nodes])
    table = np.full((count, rank.max(initial=-1) + 1), -1)
    table[owners[nodes], rank] = nodes
    return table


def merge(reqs: DraftReqs, plan: DraftPass, result: PassResult) -> None:
    """Adds what the pass has found to the trees."""
    count, computed, each = result.tokens.shape
    first, useful = plan.tokens.shape[1], result.worth > 0
    kept = (result.confidences >= MIN_CONFIDENCE) | (np.arange(each) == 0)
    kept = (kept & useful[:, :, None]).reshape(count, -1)
    # A later step's row is a node that was spare, or a candidate from an earlier step.
    spares, requests = plan.nodes[:, first:], np.arange(count)[:, None]
    who, row = (useful[:, first:] & (result.choices >= spares.shape[1])).nonzero()
    kept[who, result.choices[who, row] - spares.shape[1]] = True
    numbers = len(reqs.forest) + kept.cumsum().reshape(count, -1) - 1
    later = np.concatenate((spares, numbers), 1)[requests, result.choices]
    nodes = np.concatenate((plan.nodes[:, :first], later), 1)

    who, row, rank = kept.reshape(count, computed, each).nonzero()
    reqs.add_nodes(
        Forest(
            plan.rows[who],
            nodes[who, row],
            result.tokens[who, row, rank],
            result.confidences[who, row, rank],
            result.positions[who, row] + 1,
        )
    )
    slots, used = plan.slots[:, plan.earlier + first :], useful[:, first:]
    reqs.node_slots[later[used]] = slots[used]
    reqs.released.append(slots[~used])
    reqs.commit()


def abandon(reqs: DraftReqs, plan: DraftPass) -> None:
    """Undoes `prepare`, for a pass that will not be finished."""
    first = plan.tokens.shape[1]
    nodes, slots = plan.nodes[:, :first], plan.slots[:, plan.earlier :]
    reqs.node_slots[nodes[nodes >= 0]] = NO_SLOT
    reqs.released.append(slots[slots != NO_SLOT])
    reqs.commit()

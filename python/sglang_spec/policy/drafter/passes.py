"""A draft pass: a few steps of a beam, from one upload to one read.

The beam's shape is fixed beforehand. Each row of a later step takes the likeliest candidate of a
row of the step before, or its second, and so on. The device then has only to fill in the tokens.

A request's row of the KV table lists its text, and then a *window* of its tree's nodes: those that
were computed earlier, and the rows of each step. A mask over the window lets each node see only
its ancestors, so all of a request's rows share one read of its text.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sglang_spec.protocol.arrays import Array, ancestry, best_of_each, ragged, ranks
from sglang_spec.protocol.draft_reqs import NO_SLOT, DraftReqs
from sglang_spec.protocol.forest import Forest

# That a target picks a drafter's first candidate, its second, and so on. Only their order and
# rough size matter, since the next pass goes by the confidences that this one finds.
USUAL_CHANCES = np.array((0.72, 0.12, 0.045, 0.02))
CANDIDATES = len(USUAL_CHANCES)
MIN_CONFIDENCE = 0.008
_IS_FIRST = np.arange(CANDIDATES) == 0
TakeSlots = Callable[[int], Array]


class BeamShape(NamedTuple):
    steps: int
    width: int  # the most rows of a request in a step
    catch_up: int  # the most unread tokens of a request that the first step takes
    rows: int  # the most in the first step; all of a request's unread tokens count as one
    trees: bool  # otherwise there is no mask, and a node must follow all that have KV
    padded_to: tuple[int, ...] = ()  # the widths that a step may have, if not any

    def padded(self, width: int) -> int:
        return next((size for size in self.padded_to if size >= width), width)


@dataclasses.dataclass(frozen=True)
class DraftPass:
    """What the host prepares. An array's first index is the request, and its second the row."""

    rows: Array  # in the table of requests
    contexts: Array  # tokens of text before the window
    earlier: int  # places in the window before the first step's
    widths: list[int]  # rows of each step
    slots: Array  # [n, window]: KV slots, with `NO_SLOT` where there is no node
    seen: Array  # [n, rows, window]: each row's ancestors, and itself
    positions: Array
    worth: Array  # 0 for a row whose candidates are of no use
    computed: Array  # the rows that the model runs. In each step they come first.
    nodes: Array  # of the first step, in the forest, or -1
    tokens: Array  # likewise
    sources: Array  # of the later steps: the parent's row x `CANDIDATES`, plus the candidate's rank
    offsets: Array  # from a position here to the same one in the target's text
    seeds: Array
    sampling: Array  # as in `DraftReqs`

    @property
    def steps(self) -> int:
        return len(self.widths)

    @property
    def counts(self) -> Array:
        """[steps, n]: the rows that are computed."""
        starts = np.cumsum([0, *self.widths[:-1]])
        return np.add.reduceat(self.computed.T, starts, dtype=np.int64)


class PassResult(NamedTuple):
    """[n, rows, CANDIDATES], the likeliest first."""

    tokens: Array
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
    most = shape.rows - int((reqs.length[rows] > reqs.cached[rows]).sum())
    nodes = _best_nodes(places[reqs.forest.owner], worth, shape.width, most)
    chains, chain_worth = _add_unread(reqs, rows, shape.catch_up)
    forest, owners = reqs.forest, places[reqs.forest.owner]
    known = _by_owner(((reqs.node_slots != NO_SLOT) & (owners >= 0)).nonzero()[0], owners, count)
    firsts = _by_owner(np.concatenate((nodes, chains)), owners, count, shape.padded)
    earlier, first, real = known.shape[1], firsts.shape[1], firsts >= 0
    worth = np.concatenate((worth, chain_worth))[firsts] * real
    widths, worth, sources = _later_steps(worth, reqs.branch[rows] & shape.trees, shape)
    live = np.concatenate((real, worth[:, first:] > 0), 1)

    slots = np.zeros((count, earlier + live.shape[1]), np.int64)
    slots[:, :earlier] = reqs.node_slots[known] * (known >= 0)
    slots[:, earlier:][live] = take(int(np.count_nonzero(live)))
    reqs.node_slots[firsts[real]] = slots[:, earlier : earlier + first][real]
    # Node -1 is a spare one, for the places that hold none and for the text as a parent.
    window, columns = np.concatenate((known, firsts), 1), np.full(len(forest) + 1, -1)
    columns[window] = np.arange(earlier + first)
    columns[-1] = -1
    parents = np.concatenate((columns[forest.parent[window]], earlier + sources // CANDIDATES), 1)
    has_parent = (parents >= 0) & (slots != NO_SLOT)
    seen = ancestry(np.where(has_parent, parents, np.arange(slots.shape[1])))[:, earlier:]
    # Each request has a row in every step, and a captured graph computes all rows.
    live[:, slice(None) if shape.padded_to else np.cumsum([0, *widths[:-1]])] = True
    return DraftPass(
        *(rows, reqs.cached[rows], earlier, widths, slots, seen),
        positions=reqs.cached[rows, None] + seen.sum(2) - 1,
        worth=worth,
        computed=live,
        nodes=firsts,
        tokens=forest.token[firsts] * real,
        sources=sources,
        offsets=reqs.skipped[rows],
        seeds=reqs.seed[rows],
        sampling=reqs.sampling[rows],
    )


def _best_nodes(owners: Array, worth: Array, width: int, most: int) -> Array:
    """Up to `width` of each owner, and `most` in all. An owner of -1 gets none."""
    nodes: Array = ((worth > 0) & (owners >= 0)).nonzero()[0]
    if not len(nodes):
        return nodes
    order, rank = best_of_each(owners[nodes], worth[nodes])
    nodes, rank = nodes[order[rank < width]], rank[rank < width]
    if len(nodes) > most:  # each request's best, and then the best of all
        nodes = nodes[(-worth[nodes] - (rank == 0)).argsort()[:most]]
    return nodes


def _later_steps(worth: Array, branch: Array, shape: BeamShape) -> tuple[list[int], Array, Array]:
    """From the first step's `worth` [n, rows] to the pass's widths, worth and sources."""
    count, widths, requests = len(worth), [worth.shape[1]], np.arange(len(worth))[:, None]
    chances = USUAL_CHANCES * (branch[:, None, None] | _IS_FIRST)
    worths, sources, start = [worth], [np.zeros((count, 0), np.int64)], 0
    for _ in range(shape.steps - 1):
        children = (worths[-1][:, :, None] * chances).reshape(count, -1)
        if not (most := int((children > 0).sum(1).max())):
            break
        width = shape.padded(min(shape.width, most))
        chosen = (-children).argsort(1)[:, :width]
        worths.append(children[requests, chosen])
        sources.append(chosen + CANDIDATES * start)
        start += widths[-1]
        widths.append(width)
    return widths, np.concatenate(worths, 1), np.concatenate(sources, 1)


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


def _by_owner(nodes: Array, owners: Array, count: int, padded: Callable[[int], int] = int) -> Array:
    """[count, most]: each owner's nodes in their order, and then -1."""
    if not len(nodes):
        return np.zeros((count, 0), np.int64)
    nodes = nodes[owners[nodes].argsort(kind="stable")]
    rank = ranks(owners[nodes])
    table = np.full((count, padded(int(rank.max()) + 1)), -1)
    table[owners[nodes], rank] = nodes
    return table


def merge(reqs: DraftReqs, plan: DraftPass, result: PassResult) -> None:
    """Adds what the pass has found to the trees."""
    first, useful = plan.widths[0], plan.worth > 0
    kept = ((result.confidences >= MIN_CONFIDENCE) | _IS_FIRST) & useful[:, :, None]
    flat, (whose, later) = kept.reshape(len(kept), -1), useful[:, first:].nonzero()
    sources = plan.sources[whose, later]
    flat[whose, sources] = True  # however unlikely it has turned out, it has KV and children
    nodes = np.zeros(useful.shape, np.int64)
    nodes[:, :first] = plan.nodes
    new = len(reqs.forest) + flat.cumsum().reshape(flat.shape)[whose, sources] - 1
    nodes[whose, first + later] = new

    who, row, _ = kept.nonzero()
    found = result.tokens[kept], result.confidences[kept]
    reqs.add_nodes(Forest(plan.rows[who], nodes[who, row], *found, plan.positions[who, row] + 1))
    reqs.node_slots[new] = plan.slots[whose, plan.earlier + first + later]
    reqs.commit()


def abandon(reqs: DraftReqs, plan: DraftPass) -> None:
    """Undoes `prepare`, for a pass that will not be finished."""
    slots = plan.slots[:, plan.earlier :]
    reqs.node_slots[plan.nodes[plan.nodes >= 0]] = NO_SLOT
    reqs.released.append(slots[slots != NO_SLOT])
    reqs.commit()

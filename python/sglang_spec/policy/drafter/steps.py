"""A draft step: plain decode rows, which can stand alone or beside the server's own users'.

A decode row reads the KV slots that one row of SGLang's request table lists. We have some of those,
the *lanes*. A draft row's lane lists the text, and then its node's path. A request
keeps its lanes from step to step, so that only a few cells have to be written.

Each such row reads the whole text. In a *masked* step, which is for a drafter with no users, a
request's rows share one lane and one reading. It lists all their paths, which a mask tells apart.

A step is laid out before the last one's results are read. So a node's children are there from the
start, with the usual confidences, and the device itself passes their tokens on.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from sglang_spec.policy.drafter.choice import USUAL_CHANCES, Picks
from sglang_spec.protocol.arena import Texts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, IntTable, Record, array_of, compiled, inner, record
from sglang_spec.protocol.draft_reqs import UNKNOWN, DraftReqs, Facts, Nodes
from sglang_spec.protocol.messages import CANDIDATES, POOL, SHARPNESS
from sglang_spec.protocol.slots import SlotTable, take

MOST_ROWS = 256  # of a step. Each has a vocabulary of logits.
LANES = 2 * MOST_ROWS
MASKED_WIDTHS = 4, 8

# `written` positions of one `version` of a text stand in it.
_LANE = record(version="i8", written="i8", used_in="i8")
_Lanes = Annotated[Array, array_of(_LANE)]
_Scores = Annotated[Array, array_of(np.float32, 2)]


class Step(NamedTuple):
    """One value for each row, up to `lengths`. A masked step's spare rows have slot 0."""

    entries: Array
    tokens: Array
    sources: Array  # of a token that is unknown: its place among the last step's candidates, or -1
    their_positions: Array  # in the target's text
    slots: Array
    lanes: Array
    lengths: Array  # of the text and the path that it reads, with itself
    cells: Array  # [3, to be written]: lane, column and slot
    # Of a masked step's requests: the slots that each one's lane lists before its rows' own, and
    # which of the last ones each row reads, as [requests, width, window]. Otherwise empty.
    contexts: Array
    seen: Array
    number: int

    @property
    def width(self) -> int:
        """The rows of each request in a masked step, and otherwise 0."""
        return int(self.seen.shape[1])


class Prefill(NamedTuple):
    entries: Array  # one value for each request, like the next three
    lanes: Array
    contexts: Array
    counts: Array
    tokens: Array  # one request after the other, like `slots`
    slots: Array
    cells: Array


class Steps:
    """Gives work its KV slots and its lanes. There must be enough spare slots."""

    def __init__(self, reqs: DraftReqs) -> None:
        self._reqs, self._lanes = reqs, np.zeros(LANES, _LANE)
        self.count = 0
        self._arrays = reqs.facts, reqs.texts, reqs.nodes, reqs.slots, reqs.kv.table, self._lanes

    def lay_out(self, picks: Array, token_counts: Array, vocab_size: int, width: int = 0) -> Step:
        """token_counts: [vocabularies, our tokens]: how many of a target's tokens spell each.

        With a `width` it is a masked step, in which each request has so many rows.
        """
        self.count += 1
        picks = picks[picks["entry"].argsort(kind="stable")] if width else picks
        rows, *rest = _lay_out(*self._arrays, picks, token_counts, vocab_size, self.count, width)
        return Step(*rows, *rest, self.count)  # type: ignore[call-arg]

    def lay_out_prefill(self, entries: Array, counts: Array, vocab_size: int) -> Prefill:
        self.count += 1
        contexts = self._reqs["cached"][entries]
        lanes, tokens, slots, cells = _lay_out_prefill(*self._arrays, entries, counts, self.count)
        return Prefill(
            entries, lanes, contexts, counts, tokens * (tokens < vocab_size), slots, cells
        )

    def finish(self, steps: list[Step], scores: Array, tokens: Array) -> None:
        """scores, tokens: [rows of all these steps, POOL], the likeliest first."""
        reqs, end = self._reqs, 0
        for step in steps:
            rows = slice(end, end := end + len(step.entries))
            _finish(reqs.facts, reqs.nodes, step.entries, scores[rows], tokens[rows], step.number)

    def forget_lanes(self) -> None:
        """The device's table may no longer hold what was written."""
        self._lanes[:] = 0


@inner
def _lane_for(req: Record, lanes: Array, step: int, oldest: Array) -> Any:
    """One that lists this text already, or else the one that has been unused for longest."""
    place = 0
    for own, number in enumerate(req.lanes):
        lane = lanes[number]
        is_ours = lane.version == req.version
        if is_ours and lane.used_in < step:
            lane.used_in = step
            return np.int64(number)
        chosen = lanes[req.lanes[place]]
        if not is_ours or (chosen.version == req.version and lane.used_in < chosen.used_in):
            place = own
    for unused in oldest:
        lane = lanes[unused]
        if unused and lane.used_in < step:  # a request lists lane 0 where it has none
            break
    lane.version, lane.written, lane.used_in = req.version, 0, step
    req.lanes[place] = unused
    return unused


@inner
def _write_text(lanes: Array, number: int, slots: Array, end: int, cells: list[Any]) -> None:
    """Has the lane list the text up to that position."""
    for position in range(lanes[number].written, end):
        cells.extend((number, position, np.int64(slots[position])))
    lanes[number].written = end


@inner
def _groups(picks: Array, is_masked: bool) -> list[Array]:
    """The picks that share a lane."""
    groups, start = [], 0
    for end in range(1, len(picks) + 1):
        if not is_masked or end == len(picks) or picks[end].entry != picks[start].entry:
            groups.append(picks[start:end])
            start = end
    return groups


@inner
def _above(nodes: Array, picks: Array) -> Array:
    """The nodes on the way to these, parents first."""
    is_above = np.zeros(picks["node"].max() + 1, np.bool_)
    for pick in picks:
        node = pick.node
        while node and nodes[node].parent:
            node = nodes[node].parent
            is_above[node] = True
    return np.flatnonzero(is_above)


@compiled
def _lay_out(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    slots: Texts,
    kv: SlotTable,
    lanes: _Lanes,
    picks: Picks,
    token_counts: IntTable,
    vocab_size: int,
    step: int,
    width: int,
) -> tuple[Array, Array, Array, Array]:
    groups, cells, end = _groups(picks, width > 0), [0][:0], 0  # so Numba knows the cells' type
    paths = [_above(arena[group[0].entry], group) for group in groups]
    window = max([len(path) for path in paths])
    rows = np.zeros((7, len(groups) * width or picks["rows"].sum()), np.int64)
    contexts = np.empty(len(groups) * (width > 0), np.int64)
    seen = np.zeros((len(contexts), width, window + width), np.bool_)
    oldest = np.argsort(lanes["used_in"], kind="mergesort")
    for place, (group, above) in enumerate(zip(groups, paths)):  # noqa: B905
        entry = group[0].entry
        req, nodes, lane = facts[entry], arena[entry], _lane_for(facts[entry], lanes, step, oldest)
        cached, start, end = req.cached, end, end + (width or group[0].rows)
        _write_text(lanes, lane, slots[entry], cached, cells)
        rows[0, start:end], rows[2, start:end], rows[5, start:end] = entry, -1, lane
        rows[6, start:end], row = 1, start
        for pick in group:
            shift = _shift(req, nodes, pick.node, token_counts)
            for _ in range(pick.rows):
                slot = rows[4, row] = take(kv)
                if pick.node:
                    node = nodes[pick.node]
                    token, position, node.slot = node.token, cached + node.depth - 1, slot
                    rows[2, row] = node.candidate if token == UNKNOWN else -1
                    req.outcomes_begun += node.level == 0 and not node.is_pending
                else:
                    token, position = texts[entry, req.cached], req.cached
                    slots[entry, position], req.cached = slot, position + 1
                # A target may have added tokens that this model lacks.
                rows[1, row], rows[3, row] = token * (0 <= token < vocab_size), position + shift
                rows[6, row], row = position + 1, row + 1
            if req.cached == req.length:
                _add_children(req, nodes, pick.node, step, (row - 1) * POOL)
        # A masked key must be a number too, so the window is filled up with the first row's.
        listed = np.full((window if width else len(above)) + end - start, rows[4, start])
        listed[: len(above)], listed[start - end :] = nodes["slot"][above], rows[4, start:end]
        for column, slot in enumerate(listed):
            cells.extend((lane, cached + column, slot))
        if width:
            contexts[place] = cached + window
            _mask(seen[place], nodes, group, above)
    return rows, np.array(cells).reshape(-1, 3).T, contexts, seen


@inner
def _shift(req: Record, nodes: Array, node: int, token_counts: Array) -> int:
    """From that node's position in our text to the one in its target's."""
    shift: int = req.skipped - req.tail
    while node and req.vocabulary:
        if 0 <= nodes[node].token < token_counts.shape[1]:
            shift += token_counts[req.vocabulary, nodes[node].token] - 1
        node = nodes[node].parent
    return shift


@inner
def _mask(seen: Array, nodes: Array, picks: Array, above: Array) -> None:
    """A node sees its path, and the text's unread tokens see those before them."""
    width, window = len(seen), seen.shape[1] - len(seen)
    for row in range(width):
        seen[row, window + row * (picks[0].node > 0) : window + row + 1] = True
    for row, node in enumerate(picks["node"]):
        while node and nodes[node].parent:
            node = nodes[node].parent
            seen[row, np.searchsorted(above, node)] = True


@inner
def _add_children(req: Record, nodes: Array, parent: int, step: int, first_candidate: int) -> None:
    nodes[parent].child, req.has_stepped = req.size, True
    for rank in range(CANDIDATES):
        child = nodes[req.size + rank]
        child.token, child.confidence, child.parent = UNKNOWN, USUAL_CHANCES[rank], parent
        child.child, child.slot, child.is_pending = 0, 0, False
        child.step, child.candidate = step, first_candidate + rank
    req.size += CANDIDATES


@compiled
def _lay_out_prefill(
    facts: Facts,
    texts: Texts,
    _arena: Nodes,
    slots: Texts,
    kv: SlotTable,
    lanes: _Lanes,
    entries: Ints,
    counts: Ints,
    step: int,
) -> tuple[Array, Array, Array, Array]:
    numbers, cells, row = np.empty(len(entries), np.int64), [0][:0], 0
    tokens, new = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64)
    oldest = np.argsort(lanes["used_in"], kind="mergesort")
    for place, entry in enumerate(entries):
        req = facts[entry]
        for position in range(req.cached, req.cached + counts[place]):
            slots[entry, position] = take(kv)
            tokens[row], new[row] = texts[entry, position], slots[entry, position]
            row += 1
        req.cached += counts[place]
        numbers[place] = _lane_for(req, lanes, step, oldest)
        _write_text(lanes, numbers[place], slots[entry], req.cached, cells)
    return numbers, tokens, new, np.array(cells).reshape(-1, 3).T


@compiled
def _finish(
    facts: Facts, arena: Nodes, entries: Ints, scores: _Scores, tokens: IntTable, step: int
) -> None:
    totals, is_seen = np.zeros(len(scores)), np.zeros(len(facts), np.bool_)
    for row in range(len(scores)):
        for score in scores[row]:
            totals[row] += np.exp(SHARPNESS * (score - scores[row, 0]))
    for entry in entries:
        for node in arena[entry, 1 : facts[entry].size * (not is_seen[entry])]:
            if node.token == UNKNOWN and node.step == step:
                row, rank = divmod(node.candidate, POOL)
                confidence = np.exp(SHARPNESS * (scores[row, rank] - scores[row, 0])) / totals[row]
                # A model that yields NaN must cost no more than its drafts.
                node.token, node.confidence = tokens[row, rank], confidence if confidence > 0 else 0
                facts[entry].has_grown = True
        is_seen[entry] = True

"""Each request's draft: the likeliest continuations from all its sources, as one tree."""

from typing import Annotated

import numpy as np

from sglang_spec.config import metrics
from sglang_spec.policy.target import calibration
from sglang_spec.policy.target.calibration import ALONE, OPPOSED, SECONDED, Tallies
from sglang_spec.protocol.arena import Texts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, IntTable, Record, array_of, compiled, inner, record
from sglang_spec.protocol.remote_reqs import (
    GRAMMAR,
    HEAD,
    LOOKUP,
    MOST_CHILDREN,
    NO_NODE,
    REMOTE,
    SOURCES,
    Facts,
    Nodes,
    push,
)

# A request's rows of a verify. Row 0 is the end of its text. The others stand by falling survival,
# so every start of the list is a tree.
DRAFT = record(
    token="i8",
    parent="i8",
    depth="i8",
    label="i8",  # a place in `metrics.SOURCES`
    survival="f8",  # the chance that it and all before it are accepted; 0 where there is no row
    unguessed="f8",  # the part of that chance for which the drafter has yet to say what follows
)
Drafts = Annotated[Array, array_of(DRAFT, 2)]
_LABELS = tuple(
    map(metrics.SOURCES.index, ("remote", "head", "lookup", "memory", "prediction", "grammar"))
)
_BOTH = metrics.SOURCES.index("both")
_MOST_OFFERS = SOURCES * MOST_CHILDREN
_LEAST_SURVIVAL = 1e-9


@inner
def _offers(nodes: Array, cursors: Array, tokens: Array, children: Array) -> int:
    """Lists the `tokens` that may follow the `cursors`, each with its node in every source."""
    count = 0
    for source in range(SOURCES):
        node = nodes[cursors[source]].child
        while node != NO_NODE:
            offer = 0
            while offer < count and tokens[offer] != nodes[node].token:
                offer += 1
            if offer == count:
                tokens[offer], count = nodes[node].token, count + 1
                for other in range(SOURCES):
                    children[offer, other] = NO_NODE
            children[offer, source], node = node, nodes[node].sibling
    return count


@inner
def _tally(req: Record, nodes: Array, tallies: Array, at: Array, own: Array, source: int) -> Record:
    """Where one source's offer of a token is counted. `own` has the token's node in each."""
    standing = ALONE
    for other in range(GRAMMAR):
        if other != source and own[other] != NO_NODE:
            standing = SECONDED
        elif other != source and standing == ALONE and nodes[at[other]].child != NO_NODE:
            standing = OPPOSED
    cell = calibration.cell_of(req, standing, nodes[own[source]].confidence)
    return tallies[calibration.source_of(req, source), cell]


@inner
def _label(nodes: Array, own: Array) -> int:
    """A token counts for the last known text that names it, or else for the surer model."""
    has_model = own[REMOTE] != NO_NODE or own[HEAD] != NO_NODE
    for source in range(GRAMMAR - 1, HEAD, -1):
        if own[source] != NO_NODE:
            return _BOTH if source == LOOKUP and has_model else _LABELS[source]
    is_heads = own[REMOTE] == NO_NODE or nodes[own[HEAD]].confidence > nodes[own[REMOTE]].confidence
    return _LABELS[(HEAD if is_heads else REMOTE) if has_model else GRAMMAR]


@compiled
def commit(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    tallies: Tallies,
    entries: Ints,
    tokens: IntTable,
    counts: Ints,
) -> None:
    """Adds the first `counts` of `tokens` to each text. Every offer is scored, verified or not."""
    offered, children = (
        np.empty(_MOST_OFFERS, np.int64),
        np.empty((_MOST_OFFERS, SOURCES), np.int64),
    )
    for place, entry in enumerate(entries):
        req, nodes = facts[entry], arena[entry]
        for token in tokens[place, : counts[place]]:
            for offer in range(_offers(nodes, req.cursors, offered, children)):
                for source in range(SOURCES):
                    node = children[offer, source]
                    if node != NO_NODE:
                        tally = _tally(req, nodes, tallies, req.cursors, children[offer], source)
                        calibration.observe(tally, nodes[node].confidence, offered[offer] == token)
            first = nodes[req.cursors[REMOTE]].child
            if first != NO_NODE:
                own = tallies[calibration.source_of(req, REMOTE)]
                calibration.observe_first_choice(own, nodes[first].token == token)
            push(req, texts[entry], nodes, token)


@compiled
def grow(
    facts: Facts,
    arena: Nodes,
    tallies: Tallies,
    entries: Ints,
    sizes: Ints,
    model_depth: int,
    floor: float,
    branch: bool,
    with_head: bool,
) -> Array:
    """Takes each request's likeliest tokens, up to its size, as `DRAFT`s [requests, 1 + most].

    A request that has a tree from its grammar takes only tokens of that.
    """
    width = 1 + max(0, sizes.max())
    drafts, waiting = np.zeros((len(entries), width), DRAFT), np.zeros(width * _MOST_OFFERS, DRAFT)
    cursors, at = np.empty((len(waiting), SOURCES), np.int64), np.empty(SOURCES, np.int64)
    offered, children = (
        np.empty(_MOST_OFFERS, np.int64),
        np.empty((_MOST_OFFERS, SOURCES), np.int64),
    )
    for place, entry in enumerate(entries):
        req, nodes, count = facts[entry], arena[entry], 0
        room = req.max_length - req.length - 1  # the bonus token takes one place
        for source in range(SOURCES):
            at[source] = req.cursors[source] * (with_head or source != HEAD)
        drafts[place, 0].survival, first_source = 1.0, GRAMMAR * (at[GRAMMAR] != NO_NODE)
        for row in range(sizes[place] + 1 if sizes[place] > 0 else 0):
            draft, total, start = drafts[place, row], 0.0, count
            if draft.depth >= model_depth:
                at[REMOTE] = at[HEAD] = NO_NODE
            for offer in range(_offers(nodes, at, offered, children) if draft.depth < room else 0):
                chance = 0.0
                for source in range(first_source, SOURCES):
                    node = children[offer, source]
                    if node != NO_NODE:
                        tally = _tally(req, nodes, tallies, at, children[offer], source)
                        chance = max(chance, calibration.chance(tally, nodes[node].confidence))
                total, survival = total + chance, draft.survival * chance
                if survival < max(floor, _LEAST_SURVIVAL):
                    continue
                if not branch and count > start:
                    if survival <= waiting[start].survival:
                        continue
                    count = start
                child = waiting[count]
                child.token, child.parent, child.depth = offered[offer], row, draft.depth + 1
                child.survival, child.label = survival, _label(nodes, children[offer])
                for source in range(SOURCES):
                    cursors[count, source] = children[offer, source]
                count += 1
            is_tip = (row == 0 or at[REMOTE] != NO_NODE) and nodes[at[REMOTE]].child == NO_NODE
            if is_tip and draft.depth < room:
                draft.unguessed = draft.survival * max(0.0, 1 - total)
            if count == 0 or row == sizes[place]:
                break
            best, count = 0, count - 1
            for other in range(1, count + 1):
                best = other if waiting[other].survival > waiting[best].survival else best
            drafts[place, row + 1] = waiting[best]
            waiting[best] = waiting[count]
            for source in range(SOURCES):
                at[source], cursors[best, source] = cursors[best, source], cursors[count, source]
    return drafts


@compiled
def accepted_rows(drafts: Drafts, sizes: Ints, tokens: IntTable, counts: Ints) -> Array:
    """Which of each request's first `sizes` drafts its first `counts` of `tokens` have passed."""
    passed = np.zeros(drafts.shape, np.bool_)
    for place in range(len(drafts)):
        last = 0
        for row in range(1, sizes[place] + 1):
            draft = drafts[place, row]
            if draft.parent == last and draft.depth < counts[place]:
                passed[place, row] = draft.token == tokens[place, draft.depth - 1]
                last = row if passed[place, row] else last
    return passed

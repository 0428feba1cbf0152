"""On a target: its requests as their drafters know them, and the trees that are on offer for them.

Every source of drafts plants its trees in its own part of a request's nodes. A cursor for each
source marks the node at which the text now ends, and moves on as the text grows.
"""

import itertools
from typing import Annotated

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import (
    ASK_FACTS,
    Arena,
    Confidences,
    Forest,
    Parents,
    Texts,
    Tokens,
    Trees,
)
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, Record, array_of, compiled, inner, record

REMOTE, HEAD, LOOKUP, MEMORY, PREDICTION, GRAMMAR = range(SOURCES := 6)
NO_LINK = NO_NODE = 0
MOST_CHILDREN = 8  # of a node. Later ones are dropped.
_MOST_NODES = (m.MAX_NODES, 256, m.MAX_PENDING, m.MAX_PENDING, m.MAX_PENDING, 256)
ROOTS = tuple(itertools.accumulate((most + 1 for most in _MOST_NODES), initial=1))
_MOST_UNREAD = 96  # tokens. A drafter that has rested for longer needs a prefill.

NODE = record(token="i4", confidence="f4", child="i2", sibling="i2")
FACTS = record(
    length="i8",
    max_length="i8",  # 0 for a request that is to get no drafts
    cursors=("i8", (SOURCES,)),
    link="i8",  # its number
    id="i8",  # on that link
    skipped="i8",  # tokens that the drafter's excerpt leaves out
    acknowledged="i8",
    tree_length="i8",  # of the text that the drafter's latest tree followed; 0 if there is none
    is_lost="?",  # by the drafter, or with it
    **ASK_FACTS,
    asked_length="i8",
    is_unsent="?",
    is_done="?",  # nothing more is coming for it
    # The policy's own.
    is_local="?",  # no drafter may have it
    kind="i8",  # for the calibration: 1 if it is sampled, and 2 with an adapter
    losses="i8",  # of a drafter
    retry_at="f8",
    prefix="i8",  # a checksum of the prompt's start; 0 if that is short
    indexed="i8",  # tokens that the lookup has seen
    scope="i8",  # in the memory
    is_salted="?",
    prediction="i8",  # its scope among the predictions
    # Where the answer last stood in its prediction, and how long its text was then.
    predicted_position="i8",
    predicted_length="i8",
)
Facts = Annotated[Array, array_of(FACTS)]
Nodes = Annotated[Array, array_of(NODE, 2)]


class RemoteReqs(Arena):
    """All of a target's links write to the one arena."""

    def __init__(self, capacity: int, window: int, vocab_size: int) -> None:
        super().__init__(capacity, FACTS, window, NODE, ROOTS[-1])
        self._vocab_size = vocab_size
        self.arrivals = 0  # of messages that had news of a request

    def is_ready(self, entries: Array) -> Array:
        return _are_ready(self.facts, entries)

    def count_trees(self, entries: Array) -> int:
        """The requests whose remote trees go beyond their texts."""
        return _count_trees(self.facts, self.nodes, entries)

    def detach(self, entries: Array | int, *, lost: bool) -> None:
        for fact in ("link", "depth", "tree_length", "skipped", "is_unsent"):
            self[fact][entries] = 0
        self["is_lost"][entries], self["cursors"][entries, REMOTE] = lost, NO_NODE

    def append(self, entry: int, tokens: list[int]) -> None:
        _append(self.facts, self.texts, self.nodes, entry, np.array(tokens, np.int64))

    def plant(self, source: int, entries: Array, lengths: Array, forest: Forest) -> None:
        """Each tree follows so many tokens of its request's text. An entry of -1 is skipped."""
        arena = self.facts, self.texts, self.nodes
        _plant(*arena, source, entries, lengths, *forest, self._vocab_size)

    def likeliest_chain(self, entry: int, source: int) -> list[tuple[int, float]]:
        """Tokens and confidences, from the end of the text."""
        nodes, chain = self.nodes[entry], []
        node = nodes[nodes[self["cursors"][entry, source]]["child"]]
        while node["confidence"] > 0:
            chain.append((int(node["token"]), float(node["confidence"])))
            node = nodes[node["child"]]
        return chain

    def take_trees(self, entries: Array, trees: Array, message: m.Trees) -> None:
        """`entries` has the request of each of the message's `trees`, or -1 for one to ignore."""
        forest = Forest.read(trees["nodes"], message.parents, message.tokens, message.confidences)
        lengths = _acknowledge(self.facts, entries, trees, message.echo, message.rest_s > 0)
        self.plant(REMOTE, entries, lengths, forest)
        self.arrivals += 1

    def write_asks(self, entries: Array, update: m.TreeUpdate) -> None:
        buffers = _write_asks(self.facts, self.texts, entries, update.sent_at)
        update.asks, update.tokens, update.pending, update.pending_parents = map(bytes, buffers)


@inner
def is_ready(req: Record) -> bool:
    """Whether the drafter has read the prompt and most of the text since, by its tree."""
    ready: bool = req.tree_length > 0 and req.length - req.tree_length <= _MOST_UNREAD
    return ready


@compiled
def _are_ready(facts: Facts, entries: Ints) -> Array:
    return np.array([is_ready(facts[entry]) for entry in entries], np.bool_)


@compiled
def _count_trees(facts: Facts, arena: Nodes, entries: Ints) -> int:
    return sum([arena[entry, facts[entry].cursors[REMOTE]].child != NO_NODE for entry in entries])


@inner
def child_with(nodes: Array, parent: int, token: int) -> int:
    child: int = nodes[parent].child
    while child != NO_NODE and nodes[child].token != token:
        child = nodes[child].sibling
    return child


@inner
def add_child(nodes: Array, parent: int, child: int, token: int, confidence: float) -> bool:
    """After its siblings, unless they have that token already or are too many."""
    last, node, count = NO_NODE, nodes[parent].child, 0
    while node != NO_NODE:
        if nodes[node].token == token:
            return False
        last, node, count = node, nodes[node].sibling, count + 1
    if count == MOST_CHILDREN:
        return False
    nodes[child].token, nodes[child].confidence = token, confidence
    nodes[child].child = nodes[child].sibling = NO_NODE
    if last == NO_NODE:
        nodes[parent].child = child
    else:
        nodes[last].sibling = child
    return True


@inner
def push(req: Record, text: Array, nodes: Array, token: int) -> None:
    """Adds a token to the text."""
    text[req.length % len(text)] = token
    req.length += 1
    for source in range(SOURCES):
        req.cursors[source] = child_with(nodes, req.cursors[source], token)


@compiled
def _append(facts: Facts, texts: Texts, nodes: Nodes, entry: int, tokens: Ints) -> None:
    for token in tokens:
        push(facts[entry], texts[entry], nodes[entry], token)


@compiled
def _plant(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    source: int,
    entries: Ints,
    lengths: Ints,
    counts: Ints,
    parents: Parents,
    tokens: Tokens,
    confidences: Confidences,
    vocab_size: int,
) -> None:
    """Leaves siblings real and distinct, with confidences that add up to 1 at most."""
    root, end = ROOTS[source], 0
    totals = np.empty(m.MAX_NODES + 1)  # of each node's children; below 0 for one that is dropped
    for tree in range(len(entries)):
        start, end = end, end + counts[tree]
        if entries[tree] < 0 or start == end:
            continue
        req, text, nodes = facts[entries[tree]], texts[entries[tree]], arena[entries[tree]]
        nodes[root].child, totals[0] = NO_NODE, 0.0
        count = min(end - start, ROOTS[source + 1] - root - 1)
        for node in range(1, count + 1):
            parent, token = parents[start + node - 1], tokens[start + node - 1]
            confidence, totals[node] = confidences[start + node - 1], -1.0
            is_real = totals[parent] >= 0 and token < vocab_size
            if is_real and add_child(nodes, root + parent, root + node, token, confidence):
                totals[parent], totals[node] = totals[parent] + confidence, 0.0
        for node in range(1, count + 1):
            nodes[root + node].confidence /= max(1.0, totals[parents[start + node - 1]])
        cursor, position = root, lengths[tree]
        while cursor != NO_NODE and position < req.length:
            cursor, position = child_with(nodes, cursor, text[position % len(text)]), position + 1
        req.cursors[source] = cursor if position == req.length else NO_NODE


@compiled
def _acknowledge(facts: Facts, entries: Ints, trees: Trees, echo: float, rests: bool) -> Array:
    """Returns the trees' lengths, and takes those that are stale or premature out of `entries`."""
    lengths = np.empty(len(trees), np.int64)
    for place, tree in enumerate(trees):
        req, lengths[place] = facts[entries[place]], tree.length
        if entries[place] < 0 or not req.acknowledged <= lengths[place] <= req.length:
            entries[place] = -1
            continue
        req.acknowledged = lengths[place]
        if tree.nodes:
            req.tree_length = lengths[place]
        if lengths[place] >= req.asked_length and not req.is_unsent and req.asked_at <= echo:
            req.is_done = tree.done > 0
            if req.is_done and req.depth and req.tree_length < req.asked_length and not rests:
                req.tree_length = 0  # the drafter has passed it over, so it is not to be waited for
    return lengths


@compiled
def _write_asks(
    facts: Facts, texts: Texts, entries: Ints, now: float
) -> tuple[Array, Array, Array, Array]:
    """Everything since the last acknowledgement goes again, so a lost ask mends itself."""
    asks, token_count, pending_count = np.empty(len(entries), m.ASK), 0, 0
    for place, entry in enumerate(entries):
        req, ask = facts[entry], asks[place]
        ask.req, ask.start, ask.tokens = req.id, req.acknowledged, req.length - req.acknowledged
        ask.floor, ask.depth, ask.branch = req.floor, req.depth, req.branch
        # What was pending for a shorter text is no longer.
        ask.outcomes, ask.pending = (
            req.outcomes,
            req.pending_count * (req.asked_length == req.length),
        )
        req.is_unsent, req.asked_at = False, now
        token_count, pending_count = token_count + ask.tokens, pending_count + ask.pending
    tokens, pending = np.empty(token_count, np.uint32), np.empty(pending_count, np.uint32)
    parents, token_count, pending_count = np.empty(pending_count, np.uint16), 0, 0
    for place, entry in enumerate(entries):
        req = facts[entry]
        for position in range(req.acknowledged, req.length):
            tokens[token_count] = texts[entry, position % texts.shape[1]]
            token_count += 1
        for node in range(asks[place].pending):
            pending[pending_count], parents[pending_count] = (
                req.pending[node],
                req.pending_parents[node],
            )
            pending_count += 1
    return asks, tokens, pending, parents

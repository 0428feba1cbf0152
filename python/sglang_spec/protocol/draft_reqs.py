"""On a drafter: its copies of the targets' requests, with their trees and their KV slots.

Lengths and positions count in the drafter's own text, which may be an excerpt. Node 0 of a tree is
the last token that has KV. Parents precede their children, and siblings stand together, the
likeliest first. A node that has a KV slot has been through the model, which gave it its children.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import ASK_FACTS, Arena, Asks, Forest, Parents, Texts, Tokens
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, Record, array_of, compiled, inner, record
from sglang_spec.protocol.slots import NO_SLOT, Slots, SlotTable, release

MOST_LANES = 16  # of one request. See `policy/drafter/steps.py`.
MOST_UNREAD = 32  # tokens that draft steps catch up with. More need a prefill.
UNKNOWN = -1  # the token of a node whose parent is still on the device
MIN_REACH = 0.001  # of a node that is sent
_SURE = 0.99  # the confidence of a first choice, for a target that takes drafts at any price

NODE = record(
    token="i4",
    confidence="f4",  # that it comes, if its parent does
    parent="i2",
    child="i2",  # the first; 0 if there is none
    slot="i4",
    # While its token is unknown: the step that finds it, and its place among that one's candidates.
    step="i8",
    candidate="i4",
    # What `weigh` finds.
    is_pending="?",  # its target is verifying it
    depth="i2",  # in the tree
    level="i2",  # in the draft that it belongs to; 0 for a pending node or an outcome
    reach="f4",  # the chance that the text comes here
    survival="f4",  # the same, once the text has come to that draft
)
FACTS = record(
    length="i8",
    cached="i8",  # tokens of the text that have KV
    size="i8",  # nodes; 0 in a free entry
    id="i8",  # in its session
    account="i8",
    skipped="i8",  # the length of the target's text, less that of ours
    salt="i8",
    seed="i8",
    sampling=("f4", (4,)),  # temperature, which is 0 if greedy; top-k, top-p and min-p
    expires_at="f8",
    **ASK_FACTS,
    due_at="f8",
    outcomes_begun="i8",
    has_stepped="?",
    is_asked="?",  # the ask is not met yet
    # What its target has yet to be told.
    is_unacknowledged="?",
    has_grown="?",
    version="i8",  # changes whenever a position of the text gets another KV slot
    lanes=("i2", (MOST_LANES,)),
    vocabulary="i8",  # its target's, if that must be translated
    tail="i8",  # of the target's tokens, those that our text lacks. See `translation/texts.py`.
)
Facts = Annotated[Array, array_of(FACTS)]
Nodes = Annotated[Array, array_of(NODE, 2)]


class DraftReqs(Arena):
    def __init__(self, capacity: int, max_context: int, slots: int) -> None:
        super().__init__(capacity, FACTS, max_context, NODE, m.MAX_NODES + 1)
        self.kv = Slots(slots)
        self.slots = np.zeros_like(self.texts)  # by position
        self._arrays = self.facts, self.texts, self.nodes, self.slots, self.kv.table
        self._versions = 0

    def open(self, opened: m.Open, account: int, expires_at: float) -> int:
        req = self.facts[entry := self.add(np.array(opened.tokens, np.int32))]
        req["id"], req["account"], req["expires_at"] = opened.req, account, expires_at
        req["skipped"], req["salt"] = opened.length - len(opened.tokens), opened.salt
        if s := opened.sampling:
            req["seed"], req["sampling"] = s.seed, (s.temperature, s.top_k, s.top_p, s.min_p)
        req["size"], req["is_unacknowledged"], self.nodes[entry, 0] = 1, True, 0
        req["version"] = self._versions = self._versions + 2**32
        return entry

    def release(self, entry: int) -> None:
        self.rewrite(entry, 0, [])
        self.remove(entry)

    def rewrite(self, entry: int, kept: int, tokens: Sequence[int]) -> None:
        """Cuts the text to `kept` tokens, and adds these. The tree follows at the next ask."""
        _rewrite(*self._arrays, entry, kept, np.array(tokens, np.int64))

    def follow(self, entries: Array, update: m.TreeUpdate, now: float) -> None:
        """`entries` has the request of each of the update's asks, or -1 for one to ignore."""
        asks, tokens = np.frombuffer(update.asks, m.ASK), np.frombuffer(update.tokens, m.TOKEN)
        pending = np.frombuffer(update.pending, m.TOKEN)
        parents, due_at = np.frombuffer(update.pending_parents, m.PARENT), update.due_s or np.inf
        _follow(
            *self._arrays, entries, asks, tokens, pending, parents, update.sent_at, now + due_at
        )

    def has_news(self, entries: Array, *, is_late: bool) -> bool:
        """Whether all their asks are now met, or else one that `is_late` has a deeper tree."""
        return _has_news(self.facts, entries, is_late)

    def report(self, entries: Array) -> tuple[Array, Forest]:
        """The news about these requests, which are by rising id."""
        records, *trees = _report(self.facts, self.nodes, entries)
        return records, Forest(*trees)


@inner
def child_with(nodes: Array, size: int, parent: int, token: int) -> int:
    child: int = nodes[parent].child
    while 0 < child < size and nodes[child].parent == parent:
        if nodes[child].token == token:
            return child
        child += 1
    return 0


@inner
def keep_below(req: Record, nodes: Array, kv: Array, root: int) -> None:
    """Makes that node the root, or with -1 drops all. A confidence below 0 drops a node too."""
    places, size = np.full(req.size, -1), 1
    places[max(root, 0)], nodes[0].child = min(root, 0), 0
    for old in range(1, req.size):
        parent = places[nodes[old].parent]
        if old <= root or parent < 0 or nodes[old].confidence < 0:
            release(kv, nodes[old].slot)
            continue
        nodes[size] = nodes[old]
        nodes[size].parent, nodes[size].child = parent, 0
        nodes[parent].child = nodes[parent].child or size
        places[old], size = size, size + 1
    req.size = size


@compiled
def _rewrite(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    slots: Texts,
    kv: SlotTable,
    entry: int,
    kept: int,
    tokens: Ints,
) -> None:
    req = facts[entry]
    if kept < req.cached or kept == 0:
        keep_below(req, arena[entry], kv, -1)
        _uncache(req, slots[entry], kv, kept)
    for place, token in enumerate(tokens):
        texts[entry, kept + place] = token
    req.length = kept + len(tokens)


@inner
def _uncache(req: Record, slots: Array, kv: Array, kept: int) -> None:
    for position in range(kept, req.cached):
        release(kv, slots[position])
    req.cached, req.version = kept, req.version + 1


@inner
def _commit(req: Record, text: Array, nodes: Array, slots: Array, kv: Array) -> None:
    """Keeps the branch that has turned out right, with its KV, and rolls the others back."""
    root = 0
    while root >= 0 and req.cached < req.length:
        root = child_with(nodes, req.size, root, text[req.cached])
        if root and nodes[root].slot != NO_SLOT:
            slots[req.cached], nodes[root].slot = nodes[root].slot, NO_SLOT
            req.cached += 1
        else:
            root = -1
    if root:
        keep_below(req, nodes, kv, root)
    if req.size == 1 and req.cached == req.length:  # a rewrite has left nothing to go on from
        _uncache(req, slots, kv, req.length - 1)


@compiled
def _follow(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    slots: Texts,
    kv: SlotTable,
    entries: Ints,
    asks: Asks,
    tokens: Tokens,
    pending: Tokens,
    parents: Parents,
    sent_at: float,
    due_at: float,
) -> None:
    tokens_end = pending_end = 0
    for ask, entry in zip(asks, entries):  # noqa: B905
        tokens_end, pending_end = tokens_end + ask.tokens, pending_end + ask.pending
        if entry < 0:
            continue
        req, nodes = facts[entry], arena[entry]
        req.is_unacknowledged = True
        new = np.int64(ask.start) + ask.tokens - req.skipped - req.length
        if new < 0 or sent_at < req.asked_at:
            continue
        for token in tokens[tokens_end - new : tokens_end]:
            texts[entry, req.length] = token
            req.length += 1
        _commit(req, texts[entry], nodes, slots[entry], kv)
        req.depth, req.outcomes, req.floor = ask.depth, ask.outcomes, ask.floor
        req.branch, req.asked_at, req.due_at = ask.branch > 0, sent_at, due_at
        req.is_asked, req.has_stepped, req.outcomes_begun = ask.depth > 0, False, 0
        req.pending_count = ask.pending
        for place in range(ask.pending):
            index = pending_end - ask.pending + place
            req.pending[place], req.pending_parents[place] = pending[index], parents[index]


@inner
def _mark_pending(req: Record, nodes: Array) -> None:
    """The tree may gain these nodes only after the ask."""
    for node in range(req.size):
        nodes[node].is_pending = node == 0
    places = np.zeros(req.pending_count + 1, np.int64)
    for place in range(req.pending_count):
        above = req.pending_parents[place]
        if above == 0 or places[above]:
            places[place + 1] = child_with(nodes, req.size, places[above], req.pending[place])
            nodes[places[place + 1]].is_pending = True


@inner
def weigh(req: Record, nodes: Array) -> None:
    """Finds what each node means for the latest ask.

    While the target verifies, each way of leaving its tree (an accepted path and a bonus token) is
    an outcome, and the next draft starts below one of them.
    """
    _mark_pending(req, nodes)
    nodes[0].depth, nodes[0].level, nodes[0].reach, nodes[0].survival = 0, 0, 1.0, 1.0
    for index in range(1, req.size):
        node = nodes[index]
        parent, confidence = nodes[node.parent], node.confidence
        in_draft = req.outcomes == 0 or not (parent.is_pending or node.parent == 0)
        if in_draft and index == parent.child and req.floor == 0:
            confidence = _SURE
        elif in_draft and index != parent.child and not req.branch:
            confidence = 0.0
        node.depth, node.level = parent.depth + 1, parent.level + in_draft
        node.reach = parent.reach * confidence
        node.survival = parent.survival * confidence if in_draft else 1.0


@compiled
def _has_news(facts: Facts, entries: Ints, is_late: bool) -> bool:
    has_grown = is_unacknowledged = is_drafting = False
    for entry in entries:
        req = facts[entry]
        has_grown, is_unacknowledged = (
            has_grown or req.has_grown,
            is_unacknowledged or req.is_unacknowledged,
        )
        is_drafting = is_drafting or (req.is_asked and req.length - req.cached <= MOST_UNREAD)
    return (has_grown and is_late) or ((has_grown or is_unacknowledged) and not is_drafting)


@compiled
def _report(facts: Facts, arena: Nodes, entries: Ints) -> tuple[Array, Array, Array, Array, Array]:
    most = min(m.MAX_MESSAGE_NODES, m.MAX_NODES * len(entries))
    records, counts = np.zeros(len(entries), m.TREE), np.zeros(len(entries), np.int64)
    parents, tokens = np.empty(most, np.uint16), np.empty(most, np.uint32)
    confidences, places = np.empty(most, np.float32), np.zeros(m.MAX_NODES + 1, np.int64)
    trees = end = 0
    for entry in entries:
        req, nodes, start = facts[entry], arena[entry], end
        if not (req.is_unacknowledged or req.has_grown):
            continue
        # An ask that needed no step is met by nodes that an earlier one may have had no use for.
        is_met = req.depth > 0 and not (req.is_asked or req.has_stepped)
        if (req.has_grown or is_met) and req.cached == req.length:
            weigh(req, nodes)
            for index in range(1, req.size):
                node, places[index] = nodes[index], -1
                pays = node.reach >= MIN_REACH and node.survival >= req.floor / 4
                is_wanted = index == 1 or (pays and node.level <= req.depth)
                if is_wanted and node.token != UNKNOWN and places[node.parent] >= 0 and end < most:
                    parents[end], tokens[end] = places[node.parent], node.token
                    confidences[end], places[index] = node.confidence, end - start + 1
                    end += 1
        tree, counts[trees] = records[trees], end - start
        tree.req, tree.length, tree.done = req.id, req.length + req.skipped, not req.is_asked
        req.is_unacknowledged = req.has_grown = False
        trees += 1
    return records[:trees], counts[:trees], parents[:end], tokens[:end], confidences[:end]

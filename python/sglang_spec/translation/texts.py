"""Keeps the drafter's copy of each text in the drafter's own tokens, as the target's arrive.

The target's text may end inside one of the drafter's tokens: it has "." where the drafter would
write ".\\n\\n". If the drafter's tree has such a token, its text stops before that, and the bytes
that are left over, the *tail*, decide which children stay. Otherwise it takes the text as it is,
and goes back over its last word when the rest of that comes.
"""

import itertools

import numpy as np

from sglang_spec.protocol.arena import Texts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, compiled
from sglang_spec.protocol.draft_reqs import DraftReqs, Facts, Nodes, child_with, keep_below
from sglang_spec.protocol.slots import SlotTable
from sglang_spec.translation.vocabulary import Vocabulary, starts_word

WINDOW = 8  # of a text's last tokens, the most that new bytes can change
_LONGEST_TAIL = 3  # tokens
_UNLISTED = 0.002  # the chance of the tokens that would fit a tail and are not in the tree


class TranslatedTexts:
    def __init__(self, reqs: DraftReqs, own: Vocabulary) -> None:
        self._reqs, self._own = reqs, own
        self.tails: dict[int, bytes] = {}  # by entry

    def extend(self, entry: int, added: bytes, max_context: int) -> bool:
        """False, and nothing is added, if the text would grow too long."""
        reqs, own, length = self._reqs, self._own, int(self._reqs["length"][entry])
        added, old = self.tails.pop(entry, b"") + added, []
        if not (added[:1] == b" " and added[1:2].isalpha()):  # a new word leaves the last as it is
            old = self._last_word(reqs.texts[entry, max(0, length - WINDOW) : length].tolist())
            added = own.spell(old) + added
        tokens = own.encode(added)
        same = sum(itertools.takewhile(bool, map(int.__eq__, old, tokens))) if old else 0
        if fits := 0 < length - len(old) + len(tokens) <= max_context:
            reqs.rewrite(entry, length - len(old) + same, tokens[same:])
        return fits

    def _last_word(self, window: list[int]) -> list[int]:
        """In a text with no spaces, as much of the window as starts with a whole character."""
        start = 0
        for place in reversed(range(len(window))):
            spelling = self._own.spellings[window[place]]
            if starts_word(spelling):
                return window[place:]
            if not b"\x80" <= spelling < b"\xc0":
                start = place
        return window[start:]

    def hold_tails(self, entries: Array, theirs: Vocabulary, counts: Array) -> None:
        """Call after `extend`. `counts` has the number of the target's tokens for each of ours."""
        reqs = self._reqs
        near = _near_misses(reqs.facts, reqs.texts, reqs.nodes, entries, counts)
        fitting: dict[int, tuple[int, list[int]]] = {}  # by entry: the position, and its nodes
        for entry, position, node, token in reversed(near):  # the shortest tail is taken
            tail = self._own.spell(reqs.texts[entry, position : reqs["length"][entry]].tolist())
            is_next = entry not in fitting or fitting[entry][0] == position
            if is_next and self._goes_beyond(token, tail, theirs):
                fitting.setdefault(entry, (position, []))[1].append(node)
                self.tails[entry] = tail
        reqs["tail"][entries] = 0
        for entry, (position, nodes) in fitting.items():
            arrays = reqs.facts, reqs.texts, reqs.nodes, reqs.kv.table
            _stop_before(*arrays, entry, position, np.array(nodes))
            reqs["tail"][entry] = len(theirs.encode_word(self.tails[entry]))

    def _goes_beyond(self, token: int, tail: bytes, theirs: Vocabulary) -> bool:
        """A target that has written " the" is not on its way to " them", if that is one token."""
        spelling = self._own.spellings[token]
        return spelling.startswith(tail) and len(tail) in theirs.ends(theirs.encode_word(spelling))


@compiled
def _near_misses(
    facts: Facts, texts: Texts, arena: Nodes, entries: Ints, counts: Ints
) -> list[tuple[int, int, int, int]]:
    """Nodes beside the way of a text's last tokens, that are several tokens to the target."""
    found = []
    for entry in entries:
        req, nodes, parent = facts[entry], arena[entry], 0
        for position in range(req.cached, req.length):
            first, back = nodes[parent].child, req.length - position
            for node in range(first, req.size if first and back <= _LONGEST_TAIL else 0):
                token = np.int64(nodes[node].token)
                if nodes[node].parent != parent or (back > 1 and node > first):
                    break
                if (
                    0 <= token < len(counts)
                    and counts[token] > 1
                    and token != texts[entry, position]
                ):
                    found.append((entry, position, node, token))
            parent = child_with(nodes, req.size, parent, texts[entry, position])
            if not parent:
                break
    return found  # type: ignore[return-value]


@compiled
def _stop_before(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    kv: SlotTable,
    entry: int,
    position: int,
    fitting: Ints,
) -> None:
    """Ends the text there. Of the nodes at that position, only those stay that fit the tail."""
    req, nodes = facts[entry], arena[entry]
    parent, is_kept = nodes[fitting[0]].parent, np.zeros(req.size, np.bool_)
    if position == req.length - 1:
        is_kept[child_with(nodes, req.size, parent, texts[entry, position])] = True
    total = _UNLISTED
    for node in range(1, req.size):
        is_kept[node] = is_kept[node] or (fitting == node).any()
        total += nodes[node].confidence * is_kept[node]
    for node in range(1, req.size):
        if nodes[node].parent == parent:
            nodes[node].confidence = nodes[node].confidence / total if is_kept[node] else -1.0
    req.length = position
    keep_below(req, nodes, kv, 0)

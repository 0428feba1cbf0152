"""Keeps the drafter's copy of each text in the drafter's own tokens, as the target's arrive.

The target's text may end inside one of the drafter's tokens: it has "." where the drafter would
write ".\\n\\n". If the drafter's tree has such a token, its text stops before that, and the bytes
that are left over, the *tail*, decide which children stay. Otherwise it takes the text as it is,
and goes back over its last word when the rest of that comes.
"""

import itertools

import numpy as np

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.draft_reqs import DraftReqs
from sglang_spec.translation.vocabulary import Vocabulary, starts_word

WINDOW = 8  # of a text's last tokens, the most that new bytes can change
_LONGEST_TAIL = 3  # tokens
_UNLISTED = 0.002  # the chance of the tokens that would fit a tail and are not in the tree


class TranslatedTexts:
    def __init__(self, reqs: DraftReqs, own: Vocabulary) -> None:
        self._reqs, self._own = reqs, own
        self.tails: dict[int, bytes] = {}  # by row

    def extend(self, rows: Array, additions: list[bytes], max_context: int) -> Array:
        """Returns which of the texts would grow too long. Those get nothing."""
        reqs, own, lengths = self._reqs, self._own, self._reqs.length[rows]
        windows = reqs.at(rows[:, None], lengths[:, None] + np.arange(-WINDOW, 0)).tolist()
        undone, new = [], []
        for row, length, window, added in zip(
            rows.tolist(), lengths.tolist(), windows, additions, strict=True
        ):
            old = self._last_word(window[-length:])
            tokens = own.encode(own.spell(old) + self.tails.pop(row, b"") + added)
            same = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, old, tokens)))
            undone.append(len(old) - same)
            new.append(tokens[same:])
        kept, counts = lengths - undone, np.fromiter(map(len, new), np.int64, len(new))
        fits = (kept + counts <= max_context) & (kept + counts > 0)
        added_tokens = itertools.chain.from_iterable(itertools.compress(new, fits))
        reqs.rewind(rows[fits], kept[fits])
        reqs.append(rows[fits], counts[fits], np.fromiter(added_tokens, np.int64))
        overlong: Array = ~fits
        return overlong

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

    def hold_tails(self, rows: Array, theirs: Vocabulary, counts: Array) -> None:
        """Call after `extend`. `counts` has the number of the target's tokens for each of ours."""
        reqs, forest = self._reqs, self._reqs.forest
        extended = np.zeros(reqs.capacity, bool)
        extended[rows] = True
        right, back = forest.agrees_with(reqs), reqs.length[forest.owner] - forest.position
        near = (back == 1) | (forest.is_first() & (back > 1) & (back <= _LONGEST_TAIL))
        near &= extended[forest.owner] & np.append(right, True)[forest.parent] & ~right
        nodes = (near & (counts[forest.token] > 1)).nonzero()[0]
        cuts, fitting = np.full(reqs.capacity, -1), right & (back == 1)
        for node in nodes[back[nodes].argsort(kind="stable")].tolist():
            row, position = int(forest.owner[node]), forest.position[node]
            tail = self._own.spell(reqs.at(row, np.arange(position, reqs.length[row])).tolist())
            if cuts[row] in (-1, position) and self._goes_beyond(forest.token[node], tail, theirs):
                cuts[row], self.tails[row], fitting[node] = position, tail, True
        if len(held := (cuts >= 0).nonzero()[0]):
            at_cut = forest.position == cuts[forest.owner]
            totals = np.bincount(forest.owner, forest.confidence * (at_cut & fitting))
            forest.confidence[at_cut] /= totals[forest.owner[at_cut]] + _UNLISTED
            reqs.rewind(held, cuts[held])
            reqs.prune(forest.along_paths(np.logical_and, fitting | ~at_cut))
        reqs.commit()

    def _goes_beyond(self, token: int, tail: bytes, theirs: Vocabulary) -> bool:
        """A target that has written " the" is not on its way to " them", if that is one token."""
        spelling = self._own.spellings[token]
        return spelling.startswith(tail) and len(tail) in theirs.ends(theirs.encode_word(spelling))

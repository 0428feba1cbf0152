"""Spells trees of one vocabulary's tokens in another's.

Two nodes may become one token and one node several, and paths that then begin alike are joined. So
each node stands for its *word* so far. A word is encoded once, in Python, and then has a number.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Confidences, Forest, Parents, Tokens
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.compiled import Ints, array_of, compiled, inner, record
from sglang_spec.translation.vocabulary import Vocabulary, starts_word

_LONGEST_WORD = 64  # bytes. A text with no spaces is cut here, which bounds the work for a node.
_FEW_TREES = 16
_WORDS = 2**16  # that are kept
_TEXT = -1  # what a tree's first word follows
# It is the word `prefix` and then `token`. Its encoding stands from `start` to `end` in one list.
_WORD = record(prefix="i8", token="i8", size="i8", start="i8", end="i8")
_Words = Annotated[Array, array_of(_WORD)]
_NODE = record(token="i8", parent="i8", child="i8", sibling="i8", ended="f8", unknown="f8")


class Retokenizer:
    def __init__(
        self, source: Vocabulary, into: Vocabulary, *, covers_tails: bool, least: float = 0.0
    ) -> None:
        """The source's text may have a *tail* that its tree has no node for. A tree that
        `covers_tails` spells that again in its first tokens, and any other follows it.

        A node is left out if its word is new, and the chance of reaching it is below `least`.
        That bound rises with the number of trees, among which a verify has few rows for each.
        """
        self._source, self._into, self._covers_tails = source, into, covers_tails
        self._least = least
        # By token: its length, which is negative if it starts a word.
        self._sizes = np.array([len(s) * (-1 if starts_word(s) else 1) for s in source.spellings])
        self._forget(_WORDS)

    def _forget(self, room: int) -> None:
        self._words, self._index = np.zeros(room, _WORD), np.zeros(2 * room, np.int64)
        self._encodings, self._texts, self._tails = np.zeros(room, np.int64), [b""], {b"": 0}

    def __call__(self, forest: Forest, tails: Sequence[bytes], most: int) -> Forest:
        """The trees that spell the same texts, with up to `most` nodes each.

        A token's confidence comes from the chances of all the paths that lead through it.
        """
        if len(self._texts) + (needed := len(forest.tokens) + len(tails)) > len(self._words):
            self._forget(max(_WORDS, 2 * needed))
        new_tails = [tail for tail in dict.fromkeys(tails) if tail not in self._tails]
        for tail in new_tails:
            self._tails[tail], self._words["size"][len(self._texts)] = len(self._texts), len(tail)
            self._texts.append(tail)
        self._learn([b""] * len(new_tails) if self._covers_tails else new_tails)
        roots, texts = look_up(self._tails, list(tails)), self._texts
        known, tables = len(texts), (self._words, self._index, self._sizes)
        terms = (
            roots,
            self._covers_tails,
            self._least * float(np.clip(len(tails) / _FEW_TREES, 1, 4)),
        )
        words, anchors, confidences, count = _name_words(*tables, known, *forest, *terms)
        new = self._words[known:count]
        spellings = self._source.spell_each(new["token"].tolist())
        for prefix, spelling in zip(new["prefix"].tolist(), spellings, strict=True):
            before = texts[prefix]
            covers = self._covers_tails and self._tails.get(before) == prefix
            texts.append(spelling.removeprefix(before) if covers else before + spelling)
        self._learn(texts[known:])
        forest = forest._replace(confidences=confidences)
        return Forest(*_spell(self._words, self._encodings, *forest, words, anchors, most))

    def _learn(self, texts: list[bytes]) -> None:
        """Encodes the latest words, which spell these."""
        if not texts:
            return
        encodings, first = list(map(self._into.encode, texts)), len(self._texts) - len(texts)
        start = int(self._words["end"][first - 1])
        ends = list(itertools.accumulate(map(len, encodings), initial=start))
        if ends[-1] > len(self._encodings):
            self._encodings = np.resize(self._encodings, 2 * ends[-1])
        self._encodings[start : ends[-1]] = list(itertools.chain.from_iterable(encodings))
        new = self._words[first : len(self._texts)]
        new["start"], new["end"] = ends[:-1], ends[1:]


@compiled
def _name_words(
    known: _Words,
    index: Ints,
    sizes: Ints,
    count: int,
    counts: Ints,
    parents: Parents,
    tokens: Tokens,
    confidences: Confidences,
    roots: Ints,
    covers_tails: bool,
    least: float,
) -> tuple[Array, Array, Array, int]:
    """For each tree's root and then its nodes: the word, and the node that this follows.

    Also returns the confidences, with 0 for a node that is left out, and the number of words.
    """
    words, anchors = np.empty((2, len(counts) + len(tokens)), np.int64)
    reach, kept, root = np.ones(len(words)), confidences.copy(), 0
    for tree in range(len(counts)):
        words[root], anchors[root] = roots[tree], _TEXT
        for node in range(root + 1, root + 1 + counts[tree]):
            parent, token = np.int64(parents[node - tree - 1]), np.int64(tokens[node - tree - 1])
            size, prefix = sizes[token] if token < len(sizes) else 0, words[root + parent]
            anchors[node] = anchors[root + parent]
            if (size < 0 or known[prefix].size > _LONGEST_WORD) and (parent or not covers_tails):
                prefix, anchors[node] = 0, parent
            place = (prefix * 1000003 + token) * 2654435761 % len(index)
            while index[place] and (known[index[place]].prefix, known[index[place]].token) != (
                prefix,
                token,
            ):
                place = (place + 1) % len(index)
            reach[node] = reach[root + parent] * kept[node - tree - 1]
            if not index[place] and reach[node] < least:
                reach[node] = kept[node - tree - 1] = 0.0
            elif not index[place]:
                word, index[place], count = known[count], count, count + 1
                word.prefix, word.token, word.size = prefix, token, known[prefix].size + abs(size)
            words[node] = index[place]
        root += 1 + counts[tree]
    return words, anchors, kept, count


@compiled
def _spell(
    known: _Words,
    encodings: Ints,
    counts: Ints,
    parents: Parents,
    tokens: Tokens,
    confidences: Confidences,
    words: Ints,
    anchors: Ints,
    most: int,
) -> tuple[Array, Array, Array, Array]:
    new_counts, room = np.zeros(len(counts), np.int64), most * len(counts)
    new = np.empty(room, np.uint16), np.empty(room, np.uint32), np.empty(room, np.float32)
    joined, lasts = np.empty(4 * m.MAX_NODES, _NODE), np.empty(m.MAX_NODES + 2, np.int64)
    root = end = 0
    for tree, count in enumerate(counts):
        own = slice(root - tree, root - tree + count)
        ended, unknown = _endings(parents[own], confidences[own], anchors[root : root + 1 + count])
        joined[0].child, joined[0].ended, joined[0].unknown, size, lasts[_TEXT] = 0, 1.0, 0.0, 1, 0
        for node in range(count + 1):
            word, at = known[words[root + node]], lasts[anchors[root + node]]
            for token in encodings[word.start : word.end]:
                if at >= 0:
                    at, size = _child_for(joined, size, at, token)
                if at >= 0:
                    joined[at].ended += ended[node]
                    joined[at].unknown += unknown[node]
            lasts[node] = at
        new_counts[tree] = _write(joined, new[0][end:], new[1][end:], new[2][end:], most)
        root, end = root + 1 + count, end + new_counts[tree]
    return new_counts, new[0][:end], new[1][:end], new[2][:end]


@inner
def _endings(parents: Array, confidences: Array, anchors: Array) -> tuple[Array, Array]:
    """The chance that the text reaches each node and its word ends there, as far as the tree
    shows, and the chance that it reaches the node and goes on with none of its children."""
    reach, onward, ended, unknown = np.zeros((4, len(anchors)))
    reach[0] = 1.0
    for node in range(1, len(anchors)):
        parent = parents[node - 1]
        reach[node] = reach[parent] * confidences[node - 1]
        onward[parent] += reach[node]
        ended[parent] += reach[node] * (anchors[node] == parent)
    for node in range(len(anchors)):
        ended[node] = ended[node] if onward[node] else reach[node]
        unknown[node] = max(0.0, reach[node] - onward[node]) * (onward[node] > 0)
    return ended, unknown


@inner
def _child_for(nodes: Array, size: int, parent: int, token: int) -> tuple[int, int]:
    """It is made if it is new, and is -1 if there is no room. Also returns the tree's size."""
    child = nodes[parent].child
    while child and nodes[child].token != token:
        child = nodes[child].sibling
    if child or size == len(nodes):
        return child if child else -1, size
    node = nodes[size]
    node.token, node.parent, node.child, node.ended, node.unknown = token, parent, 0, 0.0, 0.0
    node.sibling, nodes[parent].child = nodes[parent].child, size
    return size, size + 1


@inner
def _write(nodes: Array, parents: Array, tokens: Array, confidences: Array, most: int) -> int:
    """Level by level, and siblings by falling confidence. Returns the number of nodes."""
    order, count, done = np.zeros(most + 1, np.int64), 0, 0
    while done <= count:
        parent, first = nodes[order[done]], count
        child = parent.child
        while child:
            # Where all known children go on with a word, the unknown ones are not taken to end it.
            node, place = nodes[child], count
            if node.ended > 0:
                share = min(1.0, (node.ended + node.unknown) / (parent.ended + parent.unknown))
                while place > first and confidences[place - 1] <= share:
                    place -= 1
                count = min(count + 1, most)  # in a full tree, the least likely sibling gives way
                for later in range(count - 1, place, -1):
                    tokens[later], confidences[later] = tokens[later - 1], confidences[later - 1]
                    order[later + 1] = order[later]
                if place < count:
                    parents[count - 1], tokens[place], confidences[place] = done, node.token, share
                    order[place + 1] = child
            child = node.sibling
        done += 1
    return count

"""Spells trees of one vocabulary's tokens in another's."""

import itertools

import numpy as np

from sglang_spec.protocol.arrays import Array, ragged, ranks
from sglang_spec.protocol.forest import Forest
from sglang_spec.translation.vocabulary import Vocabulary, starts_word

_LONGEST_WORD = 64  # bytes. A text with no spaces is cut here, which bounds the work for a node.


def retokenize(forest: Forest, spellings: list[bytes], into: Vocabulary, most: int) -> Forest:
    """The trees that spell the same texts, by owner, with up to `most` nodes each.

    `spellings` has the bytes of each node. Two nodes may become one token and one node several,
    and paths that then begin alike are joined. A token's confidence comes from the chances of all
    the paths that lead through it.
    """
    anchors, texts = _words(forest, spellings)
    words = list(map(into.encode_word, texts))
    counts = np.fromiter(map(len, words), np.int64, len(words))
    if not counts.any():
        return Forest.empty()
    # Each node gives a chain: its word so far, below the last token of the word before.
    nodes, places = ragged(counts)
    lasts = np.append(counts.cumsum() * (counts > 0) - 1, -1)
    parents = np.where(places > 0, np.arange(len(nodes)) - 1, lasts[anchors[nodes]])
    tokens = np.fromiter(itertools.chain.from_iterable(words), np.int64, len(nodes))
    zeros = np.zeros(forest.owner.max() + 1, np.int64)
    chains = Forest.at(zeros, forest.owner[nodes], parents, tokens, np.zeros(len(nodes)))

    keys = chains.path_keys(chains.position) + chains.owner
    _, firsts, joined = np.unique(keys, return_index=True, return_inverse=True)
    ended, unknown = (np.bincount(joined, part[nodes]) for part in _endings(forest, anchors))
    # Where all known children go on with a word, the unknown ones are not taken to end it.
    reach = np.append((ended + unknown) * (ended > 0), 1.0)
    parents = np.append(joined, -1)[chains.parent[firsts]]
    confidences = np.minimum(1.0, reach[:-1] / np.maximum(reach[parents], 1e-30))
    owners, depths = chains.owner[firsts], chains.position[firsts]
    order = np.lexsort((-confidences, parents, depths, owners))
    order = order[reach[order] > 0]
    trees = Forest(owners, parents, tokens[firsts], confidences, depths)
    return trees.select(order[ranks(owners[order]) < most])


def _words(forest: Forest, spellings: list[bytes]) -> tuple[Array, list[bytes]]:
    """For each node: the node that its word follows, or -1, and that word up to its own end."""
    anchors, words = forest.parent.tolist(), list(spellings)
    starts = np.fromiter(map(starts_word, spellings), bool, len(spellings))
    for node in ((forest.parent >= 0) & ~starts).nonzero()[0].tolist():
        parent = anchors[node]
        if len(words[parent]) <= _LONGEST_WORD:
            anchors[node], words[node] = anchors[parent], words[parent] + words[node]
    return np.array(anchors, np.int64), words


def _endings(forest: Forest, anchors: Array) -> tuple[Array, Array]:
    """The chance that the text reaches each node and its word ends there, as far as the tree
    shows, and the chance that it reaches the node and goes on with none of its children."""
    reach, size = forest.along_paths(np.multiply, forest.confidence.astype(float)), len(forest) + 1
    onward = np.bincount(forest.parent + 1, reach, size)[1:]
    ended = np.bincount(forest.parent + 1, reach * (anchors == forest.parent), size)[1:]
    return np.where(onward > 0, ended, reach), np.maximum(0, reach - onward) * (onward > 0)

"""Small operations on columns, which both roles use."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def ragged(counts: Array) -> tuple[Array, Array]:
    """For lists of these lengths laid end to end: each item's list, and its place in it."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def ranks(groups: Array) -> Array:
    """Each item's place within its group. `groups` must be sorted."""
    return np.arange(len(groups)) - groups.searchsorted(groups)


def best_of_each(groups: Array, shares: Array) -> tuple[Array, Array]:
    """The items by group and then by falling share (from 0 to 1), and their ranks in the group."""
    order = (groups - 0.5 * shares).argsort(kind="stable")
    return order, ranks(groups[order])


def look_up(table: Mapping[Any, int], keys: list[Any]) -> Array:
    """-1 for a key that is missing."""
    return np.fromiter(map(table.get, keys, itertools.repeat(-1)), np.int64, len(keys))


def ancestry(parents: Array) -> Array:
    """From parents [trees, nodes], in which a top node names itself, to [trees, nodes, nodes].

    That is true where the last index is the node itself or one of its ancestors.
    """
    trees, width = parents.shape
    seen: Array = np.tile(np.eye(width, dtype=bool), (trees, 1))
    above = (parents + width * np.arange(trees)[:, None]).ravel()
    while True:
        seen |= seen[above]
        higher = above[above]
        if (higher == above).all():
            seen |= seen[above]
            return seen.reshape(trees, width, width)
        above = higher

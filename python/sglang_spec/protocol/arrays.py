"""Small operations on arrays, which both roles use."""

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


def look_up(table: Mapping[Any, int], keys: list[Any]) -> Array:
    """-1 for a key that is missing."""
    return np.fromiter(map(table.get, keys, itertools.repeat(-1)), np.int64, len(keys))

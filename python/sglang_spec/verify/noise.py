"""The noise that a seed gives each token at each position. It is part of the wire protocol."""

import numpy as np

from sglang_spec.protocol.arrays import Array

# The constants of SplitMix64.
GAMMA, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
ID_BITS = 32  # of a candidate, that name it to the noise. A drafter may keep more above them.


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 30)) * FIRST
    x = (x ^ (x >> 27)) * SECOND
    mixed: Array = x ^ (x >> 31)
    return mixed


def streams(seeds: Array, positions: Array) -> Array:
    """What each row's noise starts from. A position is the index of the token in the whole text."""
    starts: Array = _mix(_mix(seeds.astype(np.uint64)) + positions.astype(np.uint64) * GAMMA)
    return starts + GAMMA


def exponential(stream: Array, tokens: Array) -> Array:
    """In fp64, and in the shape that the two broadcast to."""
    bits = _mix(stream + tokens.astype(np.uint64) * GAMMA) >> 12
    noise: Array = -np.log((bits.view(np.int64) + 0.5) * 2.0**-52)
    return noise

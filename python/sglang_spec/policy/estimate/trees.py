"""What a draft brings on average, if the drafter is right at one rate everywhere."""

import functools
import math
from typing import NamedTuple

# Of the tokens that the drafter's first choice misses, the shares that its next two choices get.
LATER_CHOICES = (0.42, 0.16)


class MeanTree(NamedTuple):
    size: float  # its draft tokens
    depth: int
    accepted: float  # the sum of their survivals
    outcomes: list[float]  # the chances of the ways in which its verify can end, falling


class _Child(NamedTuple):
    survival: float
    level: int
    may_join: bool  # the tree, which has a depth and may have to be a chain


def choices(hit_rate: float) -> list[float]:
    """How often each of the drafter's best guesses at one token is right."""
    return [hit_rate, *(min(hit_rate, share * (1 - hit_rate)) for share in LATER_CHOICES)]


@functools.lru_cache(maxsize=4096)
def likeliest(hit_rate: float, size: float, depth: int, *, branches: bool) -> MeanTree:
    """A verify ends on a token that is not in the tree, so the children left out are outcomes."""

    def children(survival: float, level: int) -> list[_Child]:
        return [
            _Child(survival * chance, level + 1, level < depth and (branches or rank == 0))
            for rank, chance in enumerate(choices(hit_rate))
        ]

    accepted, left_out = 0.0, children(1.0, 0)
    for taken in range(math.ceil(size)):
        if best := max((child for child in left_out if child.may_join), default=None):
            left_out.remove(best)
            left_out += children(best.survival, best.level)
            accepted += best.survival * min(1, size - taken)
    outcomes = sorted((child.survival for child in left_out), reverse=True)
    return MeanTree(size, depth, accepted, outcomes)

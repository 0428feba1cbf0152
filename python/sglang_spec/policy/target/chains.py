"""Drafts that need no model: what followed where a known text ended like the request's."""

from typing import NamedTuple

import numpy as np

from sglang_spec.protocol.arrays import Array

NO_TOKEN = -1
SURE_MATCH = 8  # tokens. A shorter match is followed no further than a drafter's draft goes.


class Chains(NamedTuple):
    """[requests, depth], from one source. A chain ends at its first `NO_TOKEN`."""

    tokens: Array
    confidences: Array
    source: int


class Depths(NamedTuple):
    """How far each request's drafts may go."""

    usual: Array
    sure: Array

    def after(self, matched: Array, least: int) -> Array:
        """For matches of these lengths, of which those below `least` are not followed."""
        depths = np.where(matched >= SURE_MATCH, self.sure, self.usual)
        return np.where(matched >= least, depths, 0)

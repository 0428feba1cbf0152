"""A head's drafts on their way from the device to the columns that all sources share."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sglang_spec.policy.drafter.passes import CANDIDATES
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.forest import Forest

PATHS = 3  # of one request, that the Markov head goes on from at each position


class PendingTrees(NamedTuple):
    """On the host. They hold their values once the device has done what was queued so far."""

    found: Tensor  # what `Drafting._grow` gives
    ends: Tensor  # what it was given
    floor: float

    @property
    def lengths(self) -> Array:
        """Of the texts that they follow."""
        lengths: Array = self.ends.numpy()[:, 1] + 1
        return lengths

    def forest(self) -> Forest:
        """Without the paths that fell below the floor."""
        return _forest(self.found.numpy()[:, :, : len(self.ends)], self.lengths, self.floor)


def _forest(found: Array, lengths: Array, floor: float) -> Forest:
    forest, texts = Forest.empty(), np.arange(len(lengths))[:, None]
    # At first the text itself is the only path.
    nodes = np.full((len(lengths), PATHS), -1)
    survivals, live = np.ones(nodes.shape, np.float32), np.indices(nodes.shape)[1] == 0
    for level, (tokens, confidences, best) in enumerate(found):
        if not live.any():
            break
        nodes, live = nodes.repeat(CANDIDATES, 1), live.repeat(CANDIDATES, 1)
        owners, numbers = live.nonzero()[0], len(forest) + live.cumsum().reshape(live.shape) - 1
        new = tokens[live].astype(np.int64), confidences[live], lengths[owners] + level
        forest = forest.extended(Forest(owners, nodes[live], *new))
        chosen = texts, best[:, :PATHS].astype(np.int64)
        nodes, survivals = numbers[chosen], (survivals.repeat(CANDIDATES, 1) * confidences)[chosen]
        live = live[chosen] & (survivals >= np.float32(floor))
    return forest

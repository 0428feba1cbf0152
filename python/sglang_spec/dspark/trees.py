"""A head's drafts on their way from the device to the arena."""

from typing import Annotated, NamedTuple

import numpy as np
from torch import Tensor

from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import array_of, compiled
from sglang_spec.protocol.messages import CANDIDATES

PATHS = 3  # of one request, that the Markov head goes on from at each position
_Found = Annotated[Array, array_of(np.float32, 4)]


class PendingTrees(NamedTuple):
    """On the host. They hold their values once the device has done what was queued so far."""

    found: Tensor  # what `Drafting._grow` gives
    ends: Tensor  # what it was given
    floor: float

    def forest(self) -> tuple[Array, Forest]:
        """The lengths of the texts that they follow, and all paths that stay above the floor."""
        lengths = self.ends.numpy()[:, 1] + 1
        found = np.ascontiguousarray(self.found.numpy()[:, :, : len(lengths)])
        counts, *buffers = _trees(found, self.floor)
        return lengths, Forest.read(counts, *map(bytes, buffers))


@compiled
def _trees(found: _Found, floor: float) -> tuple[Array, Array, Array, Array]:
    levels, _, texts, width = found.shape
    most, end = levels * texts * width, 0
    parents, tokens = np.empty(most, np.uint16), np.empty(most, np.uint32)
    confidences, counts = np.empty(most, np.float32), np.zeros(texts, np.int64)
    numbers, reaches = np.empty(width, np.int64), np.empty(width, np.float32)  # of the candidates
    for text in range(texts):
        nodes, survivals = np.full(PATHS, -1), np.ones(PATHS, np.float32)  # of the paths
        nodes[0] = 0  # at first the text itself is the only one
        for level in range(levels):
            for place in range(width):
                path, numbers[place] = place // CANDIDATES, -1
                if nodes[path] >= 0:
                    parents[end], tokens[end] = nodes[path], found[level, 0, text, place]
                    confidences[end], counts[text] = found[level, 1, text, place], counts[text] + 1
                    numbers[place], reaches[place] = (
                        counts[text],
                        survivals[path] * confidences[end],
                    )
                    end += 1
            for path in range(PATHS):
                best = int(found[level, 2, text, path])
                nodes[path] = numbers[best] if reaches[best] >= np.float32(floor) else -1
                survivals[path] = reaches[best]
    return counts, parents[:end], tokens[:end], confidences[:end]

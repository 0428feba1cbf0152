"""The one form of drafts: the trees of many requests, as flat columns."""

import dataclasses
import functools

import numpy as np

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.texts import Texts


@dataclasses.dataclass(frozen=True)
class Forest:
    """A node is a token that may come. Parents precede their children, and siblings stand
    together, the likeliest first."""

    owner: Array  # the request
    parent: Array  # a node, or -1 for one that follows the request's text
    token: Array
    confidence: Array  # that it comes, if its parent does
    position: Array  # in the request's text

    @classmethod
    def empty(cls) -> "Forest":
        none = np.zeros(0, np.int64)
        return cls(none, none, none, np.zeros(0), none)

    @classmethod
    def at(
        cls, lengths: Array, owner: Array, parent: Array, token: Array, confidence: Array
    ) -> "Forest":
        """Trees that follow texts of these `lengths`, which are listed by owner."""
        forest = cls(owner, parent, token, confidence, lengths[owner] - 1)
        forest.position[:] += forest.along_paths(np.add, np.ones(len(owner), np.int64))
        return forest

    def __len__(self) -> int:
        return len(self.owner)

    @functools.cached_property
    def _jumps(self) -> list[Array]:
        """Each node's ancestor 1, 2, 4, ... levels up. -1 names a spare node at the end."""
        jumps, above = [], np.concatenate((self.parent, (-1,)))
        while above.max() >= 0:
            jumps.append(above)
            above = above[above]
        return jumps

    def along_paths(self, operation: np.ufunc, values: Array) -> Array:
        """Combines each node's value with those of its ancestors, in log(depth) steps."""
        totals: Array = np.concatenate((values, np.array([operation.identity], values.dtype)))
        for above in self._jumps:
            operation(totals, totals[above], out=totals)
        return totals[:-1]

    def agrees_with(self, texts: Texts) -> Array:
        """The nodes that their owners' texts have passed through, or may yet."""
        unwritten = self.position >= texts.length[self.owner]
        right = self.token == texts.at(self.owner, self.position)
        return self.along_paths(np.logical_and, unwritten | right)

    def is_first(self) -> Array:
        """The nodes that are their parent's likeliest child."""
        first = np.ones(len(self), bool)
        first[1:] = (self.parent[1:] != self.parent[:-1]) | (self.owner[1:] != self.owner[:-1])
        return first

    def select(self, nodes: Array) -> "Forest":
        """Those with these indices. One whose parent is left out comes to follow the text."""
        numbers = np.full(len(self) + 1, -1)
        numbers[nodes] = np.arange(len(nodes))
        return Forest(
            self.owner[nodes],
            numbers[self.parent[nodes]],
            self.token[nodes],
            self.confidence[nodes],
            self.position[nodes],
        )

    def extended(self, more: "Forest") -> "Forest":
        """The parents in `more` count from the start of the result."""
        if not len(self):
            return more
        return Forest(
            np.concatenate((self.owner, more.owner)),
            np.concatenate((self.parent, more.parent)),
            np.concatenate((self.token, more.token)),
            np.concatenate((self.confidence, more.confidence)),
            np.concatenate((self.position, more.position)),
        )

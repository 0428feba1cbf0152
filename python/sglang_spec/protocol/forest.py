"""The one form of drafts: the trees of many requests, as flat columns."""

import dataclasses
import functools

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, ragged
from sglang_spec.protocol.texts import Texts

_SPREAD = np.random.default_rng(0).integers(0, 2**62, 2 * m.MAX_PATH) * 2 + 1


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

    @classmethod
    def from_buffers(
        cls, counts: Array, parents: bytes, tokens: bytes, confidences: bytes = b""
    ) -> "Forest":
        """From a message's trees of `counts` nodes each. Positions count from their tops."""
        owner, places = ragged(counts.astype(np.int64))
        parent = np.frombuffer(parents, m.PARENT)
        parent = np.where(parent > 0, np.arange(len(owner)) - places + parent - 1, -1)
        token = np.frombuffer(tokens, m.TOKEN).astype(np.int64)
        shares = np.frombuffer(confidences, m.CONFIDENCE) if confidences else np.ones(len(owner))
        return cls.at(np.zeros(len(counts), np.int64), owner, parent, token, shares)

    def to_buffers(self, owners: int) -> tuple[Array, bytes, bytes, bytes]:
        """The reverse of `from_buffers`. The nodes must stand by owner."""
        counts = np.bincount(self.owner, minlength=owners)
        parents = np.maximum(0, self.parent + 1 - (counts.cumsum() - counts)[self.owner])
        return (
            counts,
            parents.astype(m.PARENT).tobytes(),
            self.token.astype(m.TOKEN).tobytes(),
            self.confidence.astype(m.CONFIDENCE).tobytes(),
        )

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

    def path_keys(self, depths: Array) -> Array:
        """A hash of each node's path. Two paths that collide cost no more than a poor draft."""
        return self.along_paths(np.add, (self.token + 1) * _SPREAD[depths % len(_SPREAD)])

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

"""Each request's facts, text and tree, in arrays that are made once and changed in place."""

import heapq
from typing import Annotated, NamedTuple

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import array_of, compile_all

Texts = Annotated[Array, array_of(np.int32, 2)]
# The buffers of a message.
Asks = Annotated[Array, array_of(m.ASK, is_read_only=True)]
Trees = Annotated[Array, array_of(m.TREE, is_read_only=True)]
Tokens = Annotated[Array, array_of(m.TOKEN, is_read_only=True)]
Parents = Annotated[Array, array_of(m.PARENT, is_read_only=True)]
Confidences = Annotated[Array, array_of(m.CONFIDENCE, is_read_only=True)]
# What both roles keep of a request's latest ask. See `messages.ASK`.
ASK_FACTS = {
    "depth": "i8",
    "outcomes": "i8",
    "floor": "f8",
    "branch": "?",
    "pending_count": "i8",
    "pending": ("i4", (m.MAX_PENDING,)),
    "pending_parents": ("i2", (m.MAX_PENDING,)),
    "asked_at": "f8",  # on the target's clock
}


class Forest(NamedTuple):
    """Trees as they travel: the nodes of one after those of the other. See `messages.Trees`."""

    counts: Array
    parents: Array
    tokens: Array
    confidences: Array

    @classmethod
    def read(cls, counts: Array, parents: bytes, tokens: bytes, confidences: bytes) -> "Forest":
        buffers = (parents, m.PARENT), (tokens, m.TOKEN), (confidences, m.CONFIDENCE)
        return cls(counts.astype(np.int64), *(np.frombuffer(*buffer) for buffer in buffers))

    def write(self, records: Array, message: m.Trees) -> None:
        records["nodes"] = self.counts
        message.trees, message.parents = records.tobytes(), self.parents.tobytes()
        message.tokens, message.confidences = self.tokens.tobytes(), self.confidences.tobytes()


class Arena:
    """A request's *entry* is its index in each array. A free entry's facts are all zero."""

    def __init__(
        self,
        capacity: int,
        facts: np.dtype[np.void],
        text: int,
        node: np.dtype[np.void],
        nodes: int,
    ) -> None:
        compile_all()
        # The system hands over this memory only as it is written, so low entries are used first.
        self.facts, self.nodes = np.zeros(capacity, facts), np.zeros((capacity, nodes), node)
        self.texts = np.zeros((capacity, text), np.int32)  # each a ring
        self._columns = {name: self.facts[name] for name in facts.names or ()}
        self._free = list(range(capacity))

    def __getitem__(self, fact: str) -> Array:
        """For all entries."""
        return self._columns[fact]

    def __len__(self) -> int:
        return len(self.facts) - len(self._free)

    def add(self, text: Array) -> int:
        entry, size = heapq.heappop(self._free), self.texts.shape[1]
        kept = np.arange(max(0, len(text) - size), len(text))
        self.texts[entry, kept % size], self["length"][entry] = text[kept], len(text)
        return entry

    def remove(self, entry: int) -> None:
        self.facts[entry] = 0
        heapq.heappush(self._free, entry)

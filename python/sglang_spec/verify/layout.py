"""The one description of a verify step, from which every attention backend is fed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, IntTable, compiled


class InStep(NamedTuple):
    rows: Array  # [4, of the step]: token, position, request, and place among that request's rows
    counts: Array  # of each request, with its spare rows
    seen: Array  # as a layout's, for `reach` rows


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each request has `counts` rows. Row 0 is its last committed token, and a parent precedes
    its children. What stands in the spare rows after those does not matter."""

    tokens: Array  # [requests, width]
    parents: Array  # likewise; row 0 names itself
    counts: Array
    contexts: Array  # tokens that each request has in the KV cache

    @classmethod
    def of(cls, trees: Sequence[tuple[list[int], list[int]]], contexts: Sequence[int]) -> "Layout":
        """From each request's tokens and parents."""
        counts = np.array([len(tokens) for tokens, _ in trees])
        table = np.zeros((2, len(trees), counts.max()), np.int64)
        for request, tree in enumerate(trees):
            table[:, request, : counts[request]] = tree
        return cls(table[0], table[1], counts, np.array(contexts))

    @property
    def width(self) -> int:
        return int(self.tokens.shape[1])

    @functools.cached_property
    def real(self) -> Array:
        real: Array = np.arange(self.width) < self.counts[:, None]
        return real

    @functools.cached_property
    def _ancestry(self) -> tuple[Array, Array]:
        return _ancestry(np.ascontiguousarray(self.parents), self.counts)

    @property
    def seen(self) -> Array:
        """[requests, width, width]: each row sees its ancestors and itself."""
        return self._ancestry[0]

    @property
    def depths(self) -> Array:
        return self._ancestry[1]

    def padded(self, width: int) -> "Layout":
        tokens, parents = np.zeros((2, len(self.counts), width), np.int64)
        tokens[:, : self.width], parents[:, : self.width] = self.tokens * self.real, self.parents
        return Layout(tokens, parents, self.counts, self.contexts)

    @property
    def is_chains(self) -> bool:
        return self.width <= 2 or bool((self.depths == np.arange(self.width))[self.real].all())

    def in_step(self, width: int, reach: int) -> InStep:
        """Spare rows bring the mean request up to `width`. None may have more than `reach`."""
        tokens, parents = np.ascontiguousarray(self.tokens), np.ascontiguousarray(self.parents)
        return InStep(*_in_step(tokens, parents, self.counts, self.contexts, width, reach))


@compiled
def _ancestry(parents: IntTable, counts: Ints) -> tuple[Array, Array]:
    """A spare row is taken for a child of row 0."""
    requests, width = parents.shape
    seen, depths = np.zeros((requests, width, width), np.bool_), np.zeros_like(parents)
    for request in range(requests):
        for row in range(width):
            ancestor, seen[request, row, row] = row, True
            while ancestor > 0:
                ancestor = parents[request, ancestor] * (ancestor < counts[request])
                seen[request, row, ancestor] = True
                depths[request, row] += 1
    return seen, depths


@compiled
def _in_step(
    tokens: IntTable, parents: IntTable, real: Ints, contexts: Ints, width: int, reach: int
) -> tuple[Array, Array, Array]:
    counts, spare = real.copy(), max(0, width * len(real) - real.sum())
    wider = np.zeros((len(real), reach), np.int64)
    wider[:, : parents.shape[1]] = parents
    seen, depths = _ancestry(wider, real)
    rows, row = np.empty((4, real.sum() + spare), np.int64), 0
    for request in range(len(real)):
        more = min(spare, max(0, width - real[request]))
        counts[request], spare = real[request] + more, spare - more
        for own in range(counts[request]):
            rows[0, row] = tokens[request, own] if own < real[request] else 0
            rows[1, row] = contexts[request] + depths[request, own]
            rows[2, row], rows[3, row], row = request, own, row + 1
    return rows, counts, seen

"""The committed texts of many requests, in one table."""

import heapq

import numpy as np

from sglang_spec.protocol.arrays import Array, ragged


class Texts:
    """Each request has a row, and subclasses add columns. A row keeps its last `window` tokens."""

    def __init__(self, capacity: int, window: int) -> None:
        self.capacity, self.window = capacity, 1 << (window - 1).bit_length()
        # The system hands over this memory only as it is written, so low rows are used first.
        self._tokens = np.zeros(capacity * self.window, np.int32)
        self._free = list(range(capacity))
        self._columns: list[tuple[Array, object]] = []
        self.length = self.column(0)

    def column(self, default: object, *shape: int) -> Array:
        """A value for each row, which is `default` in one that is free."""
        values = np.full((self.capacity, *shape), default)
        self._columns.append((values, default))
        return values

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    def add(self, text: Array) -> int:
        row = heapq.heappop(self._free)
        kept = np.arange(max(0, len(text) - self.window), len(text))
        self._tokens[self._places(row, kept)] = text[kept]
        self.length[row] = len(text)
        return row

    def remove(self, row: int) -> None:
        for values, default in self._columns:
            values[row] = default
        heapq.heappush(self._free, row)

    def append(self, rows: Array, counts: Array, tokens: Array) -> None:
        """`tokens` holds `counts[i]` tokens for `rows[i]`, one row after the other."""
        owners, places = ragged(counts)
        self._tokens[self._places(rows[owners], self.length[rows][owners] + places)] = tokens
        self.length[rows] += counts

    def at(self, rows: Array | int, positions: Array) -> Array:
        """What stands at a position outside the window is some other token of the row."""
        tokens: Array = self._tokens[self._places(rows, positions)]
        return tokens

    def _places(self, rows: Array | int, positions: Array) -> Array:
        return rows * self.window + (positions & (self.window - 1))

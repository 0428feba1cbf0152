"""The target's attention backend: what it can verify, and the rows that its graphs add."""

import dataclasses
import math
from typing import Any, NamedTuple

RAGGED_WIDTH = 16  # a ragged backend's default of --speculative-num-draft-tokens


class Backend(NamedTuple):
    trees: bool
    ragged: bool
    has_graphs: bool = True

    def restrict(self, original: Any, runner: Any) -> Any:
        """The CPU's own backend can do everything, so it can stand in for one that does less."""
        return dataclasses.replace(original(runner), trees=self.trees, ragged=self.ragged)

    def rows(self, rows: int, requests: int) -> int:
        """That the smallest graph computes which holds such a decode or verify step."""
        if not self.has_graphs:
            return rows
        if self.ragged and rows > requests:
            return _captured(math.ceil(rows / RAGGED_WIDTH)) * RAGGED_WIDTH
        return _captured(requests) * math.ceil(rows / requests)


def _captured(requests: int) -> int:
    """SGLang captures these sizes at least."""
    return 2 ** (requests - 1).bit_length() if requests < 8 else math.ceil(requests / 8) * 8


BACKENDS = {
    "unpadded": Backend(trees=True, ragged=True, has_graphs=False),
    "flashinfer": Backend(trees=True, ragged=False),
    "fa3": Backend(trees=False, ragged=False),
    "fa3-ragged": Backend(trees=False, ragged=True),
}

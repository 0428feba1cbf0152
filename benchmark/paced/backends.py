"""An attention backend: what it can verify, and the rows that its graphs add."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

RAGGED_WIDTH = 16  # a ragged backend's default of --speculative-num-draft-tokens


class Backend(NamedTuple):
    trees: bool  # it takes a mask
    ragged: bool

    def restrict(self, original: Any, runner: Any) -> Any:
        """The CPU's own backend can do everything, so it can stand in for one that does less."""
        return dataclasses.replace(original(runner), trees=self.trees, ragged=self.ragged)

    def rows(self, rows: int, requests: int, width: int) -> int:
        """That the smallest graph computes which holds such a decode or verify step."""
        if self.ragged and rows > requests:
            return _captured(math.ceil(rows / RAGGED_WIDTH)) * RAGGED_WIDTH
        return _padded()(requests, width) * width


@functools.cache
def _padded() -> Callable[[int, int], int]:
    """The batch sizes that the product has graphs for. Another checkout may have SGLang's."""
    try:
        from sglang_spec.srt.step.graphs import graph_size
    except ImportError:
        return lambda requests, _width: _captured(requests)
    return graph_size


def _captured(requests: int) -> int:
    """SGLang captures these sizes at least."""
    return 2 ** (requests - 1).bit_length() if requests < 8 else math.ceil(requests / 8) * 8


BACKENDS = {
    "flashinfer": Backend(trees=True, ragged=False),
    "fa3": Backend(trees=False, ragged=False),
    "fa3-ragged": Backend(trees=False, ragged=True),
}

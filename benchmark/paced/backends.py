"""An attention backend: what it can verify, and the rows that its graphs add."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

GROUP = 8  # of the large model's heads, that share a key
CASCADE_S = 64 * 4 * 3e-6  # four more small kernels in each layer


class Backend(NamedTuple):
    trees: bool  # it takes a mask
    packs: bool
    tree_width: int = 1  # above 1, only steps this wide take a mask, and they run as cascades

    def restrict(self, original: Any, runner: Any) -> Any:
        """The CPU's own backend can do everything, so it can stand in for one that does less."""
        own, wanted = original(runner), self._asdict() | {"ragged": False}
        wanted["trees"] &= self.tree_width == 1 or hasattr(own, "tree_width")  # another checkout
        return dataclasses.replace(own, **{k: v for k, v in wanted.items() if hasattr(own, k)})


def graph_rows(requests: int, width: int) -> int:
    """That the smallest graph computes which holds such a decode or verify step."""
    return _padded()(requests, width) * width


def readings(counts: np.ndarray) -> np.ndarray:
    """Of each request's keys. A packed step has the tiles of its mean request, so a request with
    more rows may need several, and each of those reads the keys."""
    width = counts.sum() // len(counts)
    tile = next((size for size in (16, 64) if width * GROUP <= size), 128) // GROUP
    return np.ceil(counts / max(tile, width))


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
    "flashinfer": Backend(trees=True, packs=True),
    "fa3": Backend(trees=True, packs=True, tree_width=16),
    "triton": Backend(trees=True, packs=False),
}

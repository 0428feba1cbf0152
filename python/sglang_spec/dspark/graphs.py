"""CUDA graphs for the head, whose hundreds of small kernels take longer to launch than to run."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """They share their memory, so one's output lasts only until the next is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...], Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def capture(self, key: Hashable, function: Callable[..., Any], *inputs: Tensor) -> None:
        """Call outside inference mode, whose tensors would break SGLang's own captures."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            function(*inputs)  # kernels cannot be compiled during a capture
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._pool, self._stream):
            self._captured[key] = graph, inputs, function(*inputs)

    def replay(self, key: Hashable, *inputs: Tensor) -> Any:
        """Inputs with fewer rows than were captured are filled up with zeros."""
        graph, buffers, output = self._captured[key]
        for buffer, rows in zip(buffers, inputs, strict=True):
            buffer[: len(rows)] = rows
            if len(rows) < len(buffer):
                buffer[len(rows) :].zero_()
        graph.replay()
        return output

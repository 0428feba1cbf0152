"""Moving arrays to the device, timing it, and whether the host can work while that does."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

AS_GPU_VARIABLE = "SGLANG_SPEC_CPU_AS_GPU"
_PAGEABLE_BYTES = 2**16  # CUDA may hold a larger copy of unpinned memory until the device is idle


def is_asynchronous(device: torch.device | str) -> bool:
    """Then reading a result stalls it, so it is better to compute too much than to look first."""
    return str(device) != "cpu" or os.environ.get(AS_GPU_VARIABLE) == "1"


class Stopwatch:
    """Times what is queued on the device inside `with`, without waiting for it there."""

    def __init__(self, device: torch.device | str) -> None:
        self._is_cuda = torch.device(device).type == "cuda"

    def __enter__(self) -> "Stopwatch":
        self._start = self._mark()
        return self

    def __exit__(self, *_error: object) -> None:
        self._end = self._mark()

    def _mark(self) -> Any:
        if not self._is_cuda:
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait(self) -> float:
        """The seconds that the work took. This is free once anything queued later was read."""
        if not self._is_cuda:
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


def _on_host(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    host = torch.from_numpy(array)
    is_large = array.nbytes > _PAGEABLE_BYTES and torch.device(device).type == "cuda"
    return host.pin_memory() if is_large else host


def send(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """A copy that waits for nothing."""
    return _on_host(array, device).to(device, non_blocking=True)


def send_into(array: NDArray[Any], tensor: torch.Tensor) -> None:
    tensor.copy_(_on_host(array, tensor.device), non_blocking=True)


def upload(
    parts: Sequence[NDArray[Any]], device: torch.device | str, dtype: DTypeLike = np.int64
) -> list[torch.Tensor]:
    """Arrays as contiguous tensors of their shapes. It is one copy."""
    whole = np.concatenate(parts, axis=None, dtype=dtype, casting="unsafe")
    pieces = send(whole, device).split_with_sizes([part.size for part in parts])
    return [p if a.ndim == 1 else p.view(a.shape) for p, a in zip(pieces, parts, strict=True)]

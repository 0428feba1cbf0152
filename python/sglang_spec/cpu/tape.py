"""Records the kernel calls of one forward pass, and replays them with no Python in between.

This is the CPU's counterpart of a CUDA graph. It knows no architecture: it records whatever the
model's own code calls. Every kernel takes a leading dimension of tokens, so one recording serves
any batch of up to `CAPACITY` tokens. A model that uses any other operator cannot be recorded,
and runs the same kernels one call at a time.
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sglang_spec.cpu.native import DTYPES, Kind, Op, Rows, TapeStep, library

CAPACITY = 1024


class NotRecordable(Exception):
    """The forward pass does something that a tape cannot repeat."""


class TapeRecorder(TorchDispatchMode):
    """While it is active, kernels are noted instead of run."""

    active: "TapeRecorder | None" = None

    def __init__(self, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tokens = tokens
        self.ops: list[Op] = []
        self.memory: list[object] = []
        self._spare: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        """A buffer is used again once the model lets go of it, which keeps a replay in cache."""
        size = self._repeat(rows) * width * dtype.itemsize
        spare = self._spare[size]
        if not spare:
            spare.append(np.empty(size * CAPACITY, np.uint8))
            self.memory.append(spare[0])
        buffer = spare.pop()
        lease = buffer[: size * self.tokens]
        weakref.finalize(lease, spare.append, buffer)
        return torch.frombuffer(lease, dtype=dtype).view(rows, width)

    def note(self, op: Op, rows: int) -> None:
        op.repeat = self._repeat(rows)
        self.ops.append(op)

    def _repeat(self, rows: int) -> int:
        if rows % self.tokens:
            raise NotRecordable("an operator works on only some of the tokens")
        return rows // self.tokens

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.clone.default:
            return self._copy(args[0])
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            raise NotRecordable(f"it calls {func}")
        result = func(*args, **(kwargs or {}))
        for view in result if isinstance(result, list | tuple) else (result,):
            if args[0].shape[:1] == (self.tokens,) and view.numel() % self.tokens:
                raise NotRecordable("it selects some of the tokens")
        return result

    def _copy(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[0] != self.tokens or not x[0].is_contiguous() or x.dtype not in DTYPES:
            raise NotRecordable("it reorders a tensor")
        y = self.allocate(self.tokens, x[0].numel(), x.dtype)
        source, copy = Rows(x.data_ptr(), x.stride(0)), Rows(y.data_ptr(), y.stride(0))
        self.note(Op(Kind.COPY, DTYPES[x.dtype], x=source, y=copy, n=y.shape[1]), self.tokens)
        return y.view(x.shape)


class Tape:
    """A recorded function of token ids [tokens] and positions [tokens].

    It gives [tokens, width], or such tensors in tuples and lists.
    """

    def __init__(self, forward: Callable[[torch.Tensor, torch.Tensor], Any], tokens: int) -> None:
        # In inference mode, operators such as `reshape` would hide whether they copy.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = torch.zeros(2, CAPACITY, dtype=torch.int64)
            ids, positions = self._inputs[:, :tokens]
            with TapeRecorder(tokens) as recorder:
                TapeRecorder.active = recorder
                try:
                    output = forward(ids, positions)
                finally:
                    TapeRecorder.active = None
        self._memory = recorder.memory
        self._ops = (Op * len(recorder.ops))(*recorder.ops)
        self._output = _each(output, lambda part: self._whole_buffer(part, tokens))

    def _whole_buffer(self, output: Any, tokens: int) -> torch.Tensor:
        if isinstance(output, torch.Tensor) and output.dim() == 2 and len(output) == tokens:
            for buffer in self._memory:
                if isinstance(buffer, np.ndarray) and buffer.ctypes.data == output.data_ptr():
                    whole = torch.frombuffer(buffer, dtype=output.dtype).view(CAPACITY, -1)
                    return whole[:, : output.shape[1]]
        raise NotRecordable("its result is not one kernel's output")

    def replay(self, ids: torch.Tensor, positions: torch.Tensor, step: TapeStep) -> Any:
        step.rows = tokens = len(ids)
        self._inputs[0, :tokens] = ids
        self._inputs[1, :tokens] = positions
        library().run(self._ops, len(self._ops), step)
        return _each(self._output, lambda whole: whole[:tokens].clone())


def _each(output: Any, change: Callable[[Any], torch.Tensor]) -> Any:
    if isinstance(output, tuple | list):
        return type(output)(_each(part, change) for part in output)
    return change(output)

"""The kernels as functions of tensors. No row's result depends on the other rows."""

import functools

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.functional import pad

from sglang_spec.cpu.native import DTYPES, Kind, Op, Rows, TapeStep, library
from sglang_spec.cpu.tape import TapeRecorder


def _rows(tensor: torch.Tensor | None) -> Rows:
    return Rows() if tensor is None else Rows(tensor.data_ptr(), tensor.stride(0))


def _matrix(x: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """x as [rows, width], each row contiguous. Kernels trust this, so it is checked here."""
    if x.dtype != dtype:
        raise TypeError(f"expected {dtype}, got {x.dtype}")
    x = x.reshape(-1, width)
    return x if x.stride(1) == 1 else x.contiguous()


def _output(rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    if TapeRecorder.active is not None:
        return TapeRecorder.active.allocate(rows, width, dtype)
    return torch.empty(rows, width, dtype=dtype)


def _launch(op: Op, rows: int, step: TapeStep | None = None) -> None:
    if TapeRecorder.active is not None:
        TapeRecorder.active.note(op, rows)
        return
    op.repeat = 1
    step = step or TapeStep()
    step.rows = rows
    library().run(op, 1, step)


class Weight:
    """A matrix [outputs, inputs] at its stored precision, which can be packed in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._packed_rows = 0
        self.coarse: tuple[torch.Tensor, torch.Tensor] | None = None  # int8 panels, and scales

    @staticmethod
    def fits(tensor: torch.Tensor) -> bool:
        plain = tensor.dtype in DTYPES and tensor.dim() == 2 and tensor.is_contiguous()
        return plain and tensor.shape[1] % 2 == 0

    def pack(self) -> None:
        """Reorders the elements for speed. Until `unpack`, only these kernels can read them."""
        if not self._packed_rows:
            if self.coarse is not None:
                self._round(*self.coarse)
            self._packed_rows = len(self.tensor) - len(self.tensor) % library().panel_width
            _launch(self.op(Kind.PACK), 1)

    def keep_coarse_copy(self, home: torch.Tensor) -> None:
        """From the next `pack` on, keeps an 8-bit copy in `home`, which has a byte per weight."""
        panels, rest = divmod(len(self.tensor), library().panel_width)
        if not rest and self.tensor.shape[1] % library().coarse_depth == 0:
            self.coarse = (
                home.view(torch.int8).view(panels, -1),
                torch.empty(len(self.tensor), dtype=torch.float32),
            )

    def _round(self, panels: torch.Tensor, scales: torch.Tensor) -> None:
        width, depth, inputs = library().panel_width, library().coarse_depth, self.tensor.shape[1]
        parts = panels.split(32), scales.split(32 * width), self.tensor.detach().split(32 * width)
        for to, scale, rows in zip(*parts, strict=True):
            scale.copy_(rows.float().abs().amax(1).clamp_(min=1e-20) / 127)
            rounded = (rows / scale[:, None]).round_().view(-1, width, inputs // depth, depth)
            to.copy_(rounded.transpose(1, 2).flatten(1))

    def unpack(self) -> None:
        _launch(self.op(Kind.UNPACK), 1)
        self._packed_rows = 0

    def op(self, kind: Kind, **operands: object) -> Op:
        n, k = self.tensor.shape
        dtype = DTYPES[self.tensor.dtype]
        return Op(kind, dtype, w=_rows(self.tensor), n=n, k=k, heads=self._packed_rows, **operands)


def linear(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None = None, *, fp32: bool = False
) -> torch.Tensor:
    """x: [..., inputs] -> [..., outputs], summed in fp32."""
    (outputs, inputs), dtype = weight.tensor.shape, weight.tensor.dtype
    flat = _matrix(x, inputs, dtype)
    y = _output(len(flat), outputs, torch.float32 if fp32 else dtype)
    bias = None if bias is None else _matrix(bias, outputs, dtype)
    op = weight.op(Kind.LINEAR, x=_rows(flat), y=_rows(y), a=_rows(bias), flag=fp32)
    if weight.coarse is not None:
        op.u, op.b = map(_rows, weight.coarse)
    _launch(op, len(flat))
    return y.view(*x.shape[:-1], outputs)


def add_adapters(
    y: torch.Tensor,
    x: torch.Tensor,
    down: torch.Tensor | None,
    up: torch.Tensor,
    offsets: torch.Tensor,
    adapters: torch.Tensor,
) -> None:
    """Adds LoRA's `up` times `down` times x to y: [rows, outputs], in place.

    down: [slots, parts * rank, inputs], or None if x has been through it. up: [slots, outputs,
    rank]. `offsets` bound the parts of the outputs. adapters: [rows, 3]: slot, rank and scaling.
    """
    if up.shape[2] % 2:  # the kernel takes its inputs in pairs
        up = pad(up, (0, 1))
    if down is not None and x.shape[-1] % 2:
        x, down = pad(x, (0, 1)), pad(down, (0, 1))
    x = _matrix(x, x.shape[-1], up.dtype)
    if len(adapters) < len(x) or y.dtype not in (up.dtype, torch.float32) or offsets.itemsize != 4:
        raise ValueError("the adapters do not fit this batch")
    op = Op(Kind.LORA, DTYPES[up.dtype], x=_rows(x), y=_rows(y.view(len(x), -1)), k=x.shape[1])
    op.a, op.b, op.window = _rows(adapters), _rows(offsets), len(offsets) - 1
    op.u, op.kv_heads, op.n = Rows(up.data_ptr(), up.stride(1)), up.stride(0), y.dtype != up.dtype
    if down is None:
        op.flag = True
    else:
        op.w, op.heads = Rows(down.data_ptr(), down.stride(1)), down.stride(0)
    _launch(op, len(x))


def embed(ids: torch.Tensor, weight: Weight) -> torch.Tensor:
    """ids: [...] int64 -> [..., width]"""
    flat = _matrix(ids, 1, torch.int64)
    y = _output(len(flat), weight.tensor.shape[1], weight.tensor.dtype)
    _launch(weight.op(Kind.EMBED, x=_rows(flat), y=_rows(y)), len(flat))
    return y.view(*ids.shape, y.shape[1])


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """x, residual: [..., width]. Returns the norm of their sum, and the sum."""
    width = len(weight)
    flat = _matrix(x, width, weight.dtype)
    y = _output(len(flat), width, x.dtype)
    op = Op(Kind.NORM, DTYPES[x.dtype], x=_rows(flat), y=_rows(y), w=_rows(weight), n=width)
    op.scale = eps
    total = None
    if residual is not None:
        residual = _matrix(residual.expand_as(x), width, x.dtype)
        total = _output(len(flat), width, x.dtype)
        op.a, op.b = _rows(residual), _rows(total)
    _launch(op, len(flat))
    return y.view(x.shape), None if total is None else total.view(x.shape)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """x: [..., 2 width] -> [..., width]"""
    width = x.shape[-1] // 2
    flat = _matrix(x, 2 * width, x.dtype)
    y = _output(len(flat), width, x.dtype)
    _launch(Op(Kind.SILU_MUL, DTYPES[x.dtype], x=_rows(flat), y=_rows(y), n=width), len(flat))
    return y.view(*x.shape[:-1], width)


def rotate(
    x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int
) -> torch.Tensor:
    """NeoX rotary embedding; may overwrite x.

    x: [tokens, heads * head_size], positions: [tokens] int64, cos_sin: [limit, rotated] fp32.
    """
    positions = _matrix(positions, 1, torch.int64)
    if not len(positions):
        return x
    flat = _matrix(x, x.numel() // len(positions), x.dtype)
    limit, rotated = _matrix(cos_sin, cos_sin.shape[1], torch.float32).shape
    op = Op(Kind.ROPE, DTYPES[x.dtype], x=_rows(flat), a=_rows(positions), w=_rows(cos_sin))
    op.n, op.k, op.heads, op.window = rotated, head_size, flat.shape[1] // head_size, limit
    _launch(op, len(flat))
    return flat.view(x.shape)


class AttentionStep:
    """Which keys each token of a step sees.

    Request i has `cached[i]` tokens and `counts[i]` new ones, whose KV slots are listed in row
    `rows[i]` of `table` (int32). A new token sees all before it, and itself. But the last requests
    may have `masks`, [requests, width, earlier + width] bool, which say for each new token which of
    the last `earlier` cached tokens and of the new ones it sees.
    """

    def __init__(
        self,
        table: torch.Tensor,
        rows: ArrayLike,
        cached: ArrayLike,
        counts: ArrayLike,
        masks: torch.Tensor | None = None,
    ) -> None:
        self._table, self._requests, self._masks = table, (rows, cached, counts), masks
        self.tokens = int(np.sum(counts))

    @functools.cached_property
    def native(self) -> TapeStep:
        rows, cached, counts = self._requests
        self._spans = spans = np.zeros((np.size(counts), 5), np.int64)
        spans[:, 0], spans[:, 1], spans[:, 3], spans[:, 4] = rows, cached, counts, -1
        step = TapeStep(spans=spans.ctypes.data, span_count=len(spans), table=_rows(self._table))
        if self._masks is not None:
            masked, width, keys = self._masks.shape
            spans[-masked:, 1] -= keys - width
            spans[-masked:, 2], spans[-masked:, 4] = keys - width, np.arange(masked) * width
            self._masks = _matrix(self._masks, keys, torch.bool)
            step.masks = _rows(self._masks)
        return step


def attend(
    q: torch.Tensor,
    new: tuple[torch.Tensor, torch.Tensor] | None,
    pool: tuple[torch.Tensor, torch.Tensor],
    step: AttentionStep,
    *,
    scale: float,
    window: int = -1,
    cap: float = 0.0,
) -> torch.Tensor:
    """Stores the `new` keys and values in the pool, then attends.

    q: [tokens, heads * size], new: [tokens, kv_heads, size], pool: [slots, kv_heads, size].
    With a `window`, a token sees only that many before it. `cap` softly bounds the scores.
    """
    _, kv_heads, size = pool[0].shape
    dtype = pool[0].dtype
    q = _matrix(q, q.numel() // step.tokens, dtype)
    y = _output(step.tokens, q.shape[1], dtype)
    op = Op(Kind.ATTEND, DTYPES[dtype], x=_rows(q), y=_rows(y), w=_rows(pool[0]), u=_rows(pool[1]))
    if new is not None:
        keys, values = (_matrix(part, kv_heads * size, dtype) for part in new)
        op.a, op.b = _rows(keys), _rows(values)
    op.k, op.heads, op.kv_heads = size, q.shape[1] // size, kv_heads
    op.scale, op.window, op.cap = scale, window, cap
    _launch(op, step.tokens, step.native)
    return y

"""Loads the kernel library that suits this CPU, and mirrors `csrc/ops.h`."""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import os
from collections.abc import Iterator
from ctypes import c_double, c_int64, c_void_p

import torch

# Best first, with the CPU features that each build needs.
_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
BUILDS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
CHOICE_VARIABLE = "SGLANG_SPEC_CPU_KERNELS"
DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}


class Kind(enum.IntEnum):
    LINEAR, EMBED, NORM, SILU_MUL, ROPE, ATTEND, COPY, PACK, UNPACK, LORA = range(10)


class Order(enum.IntEnum):
    """In which a few rows read their weights: see `csrc/panel.h`."""

    ONE_STREAM, SCATTERED, IN_TURNS = range(3)


class Rows(ctypes.Structure):
    _fields_ = (("base", c_void_p), ("stride", c_int64))


class Op(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "dtype", "repeat")),
        *((name, Rows) for name in "xyabwu"),
        *((name, c_int64) for name in ("n", "k", "heads", "kv_heads", "flag", "window")),
        *((name, c_double) for name in ("scale", "cap")),
    )


class TapeStep(ctypes.Structure):
    _fields_ = (
        ("rows", c_int64),
        ("threads", c_int64),
        ("coarse", c_int64),
        ("spans", c_void_p),
        ("span_count", c_int64),
        ("table", Rows),
        ("masks", Rows),
    )


def usable_builds() -> dict[str, str]:
    """The installed builds that this CPU can run, best first, with their files."""
    features = torch.cpu.get_capabilities()
    specs = {name: importlib.util.find_spec(f"{__package__}._kernels_{name}") for name in BUILDS}
    return {
        name: spec.origin
        for name, spec in specs.items()
        if spec and spec.origin and all(features.get(feature) for feature in BUILDS[name])
    }


class Library:
    def __init__(self, name: str, path: str) -> None:
        self.name, self._coarse = name, False
        self._code = ctypes.CDLL(path)
        self._code.run_ops.argtypes = (c_void_p, c_int64, c_void_p)
        self._code.run_ops.restype = None
        self.panel_width: int = self._code.panel_width()
        self.tile_rows: int = self._code.tile_rows()
        self.coarse_depth: int = self._code.coarse_depth()  # inputs that an 8-bit lane holds

    def run(self, ops: Op | ctypes.Array[Op], count: int, step: TapeStep) -> None:
        step.threads, step.coarse = torch.get_num_threads(), self._coarse
        self._code.run_ops(ctypes.byref(ops), count, ctypes.byref(step))

    @contextlib.contextmanager
    def coarse(self) -> Iterator[None]:
        """Inside, weights that have an 8-bit copy are read from that. Only for drafts."""
        self._coarse = True
        try:
            yield
        finally:
            self._coarse = False

    def tune(self, rows: int, spare_rows: int, lead: int, order: Order = Order.ONE_STREAM) -> None:
        self._code.tune(rows, spare_rows, lead, order)


@functools.cache
def library() -> Library:
    builds = usable_builds()
    if not builds:
        raise RuntimeError(
            "sglang-spec was installed without its CPU kernels. "
            "Install a C++17 compiler (g++ or clang++), then install sglang-spec again."
        )
    name = os.environ.get(CHOICE_VARIABLE) or next(iter(builds))
    if name not in builds:
        raise RuntimeError(f"{CHOICE_VARIABLE}={name} cannot run here: use {', '.join(builds)}.")
    return Library(name, builds[name])

"""The platform entry point. It runs inside `import sglang`, so it imports none of SGLang."""

import importlib.util
import os
from importlib.metadata import entry_points
from pathlib import Path

import torch

from sglang_spec.srt.cpu import stand_in
from sglang_spec.srt.releases import version


def activate() -> str | None:
    """Takes over only where stock SGLang could not start."""
    if _has_accelerator() or _has_other_platform() or _has_own_kernels():
        return None
    if not version.is_supported():
        return None
    stand_in.install()
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    os.environ["SGLANG_NATIVE_MOVE_KV_CACHE"] = "1"
    os.environ["SGLANG_ROPE_CACHE_FP32"] = "1"
    # Only a captured graph needs its inputs in fixed buffers, and this platform has none.
    os.environ.setdefault("SGLANG_EAGER_INPUT_NO_COPY", "1")
    # A few helpers compile themselves on first use, which would stall a request for seconds.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # For the schedulers, which start later: OpenMP's idle threads would spin on our kernels' cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    return "sglang_spec.srt.cpu.platform:CpuPlatform"


def _has_accelerator() -> bool:
    others = (getattr(torch, name, None) for name in ("npu", "hpu", "musa"))
    return torch.accelerator.is_available() or any(m and m.is_available() for m in others)


def _has_other_platform() -> bool:
    others = entry_points(group="sglang.srt.platforms").names - {"sglang_spec_cpu"}
    return bool(others) and os.environ.get("SGLANG_PLATFORM") != "sglang_spec_cpu"


def _has_own_kernels() -> bool:
    """SGLang's CPU build keeps its operators at the top; the CUDA build, in a folder per GPU."""
    spec = importlib.util.find_spec("sgl_kernel")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(any(Path(folder).glob("common_ops*.so")) for folder in folders)

"""Lets FlashInfer compile with nvcc alone, by adding what PyTorch's wheels and the driver bring.

Run as a program, it compiles those kernels and our loops all at once. Servers would take turns.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def environment(folder: Path) -> dict[str, str]:
    """Compilers search these paths last, so a whole toolkit's own files win."""
    if not (torch.cuda.is_available() and shutil.which("nvcc")):
        return {}
    torch.cuda.init()
    for driver in re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[:1]:
        (folder / "libcuda.so").symlink_to(driver)
    headers = Path(torch.__file__).parents[1].glob("nvidia/*/include")
    paths = {"CPLUS_INCLUDE_PATH": headers, "LIBRARY_PATH": [folder]}
    found = {
        name: os.pathsep.join(map(str, filter(None, [os.environ.get(name), *folders])))
        for name, folders in paths.items()
    }
    # SGLang would look for FlashInfer's kernels in another folder than FlashInfer alone uses.
    cache = os.environ.get("SGLANG_CACHE_DIR", os.path.expanduser("~/.cache/sglang"))
    found["FLASHINFER_WORKSPACE_BASE"] = os.environ.get("FLASHINFER_WORKSPACE_BASE", cache)
    # The nvcc on the path may be a link or a script, far from its toolkit.
    plan = subprocess.getoutput("nvcc --dryrun -E -x cu /dev/null")
    if top := re.search(r"^#\$ TOP=(.+)", plan, re.MULTILINE):
        found["CUDA_HOME"] = os.environ.get("CUDA_HOME") or os.path.realpath(top[1])
    return found


def compile_kernels() -> None:
    import flashinfer

    def attention(wrapper, tables):
        workspace = torch.empty(2**27, dtype=torch.uint8, device="cuda")
        ends = torch.arange(2, dtype=torch.int32, device="cuda")
        pages = *[ends] * tables, ends[:1], ends[1:]
        wrapper(workspace, backend="fa2").plan(*pages, 4, 2, 128, 1, q_data_type=torch.bfloat16)

    rows = torch.ones(1, 128, device="cuda")
    calls = (
        lambda: attention(flashinfer.BatchPrefillWithPagedKVCacheWrapper, tables=2),
        lambda: attention(flashinfer.BatchDecodeWithPagedKVCacheWrapper, tables=1),
        lambda: flashinfer.rmsnorm(rows.bfloat16(), rows[0].bfloat16()),
        lambda: flashinfer.packbits(rows[0].bool()),
        lambda: flashinfer.sampling_from_probs(rows / 128),
    )
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls))


def compile_loops(module: str) -> subprocess.Popen:
    code = f"import sglang_spec.{module}, sglang_spec.protocol.compiled as c; c.compile_all()"
    return subprocess.Popen([sys.executable, "-c", code])


if __name__ == "__main__":
    with compile_loops("policy.target.planner"), compile_loops("policy.drafter.scheduler"):
        compile_kernels()

"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup

SOURCES = "python/sglang_spec/cpu/csrc"
# Results must not depend on how the compiler chooses to fuse multiplies and adds.
COMMON = "-O2 -g0 -std=c++17 -pthread -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
AVX512_BF16 = f"{AVX512} -mavx512bf16 -mavx512vnni"  # no CPU has the first without the second
BUILDS = {"portable": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": AVX512_BF16}

setup(
    ext_modules=[
        Extension(
            f"sglang_spec.cpu._kernels_{name}",
            sources=[f"{SOURCES}/kernels.cpp"],
            depends=glob(f"{SOURCES}/*.h"),
            extra_compile_args=f"{COMMON} {flags}".split(),
            extra_link_args=["-pthread"],
            optional=True,  # a GPU machine needs none of them
        )
        for name, flags in BUILDS.items()
    ]
)

"""Stands in, in every process, for packages that SGLang imports and that do not travel.

A name from one of them can be imported and subclassed, and raises when called. A package that the
machine does have is found first.
"""

import importlib.machinery
import os
import pkgutil
import sys
from types import ModuleType

_ABSENT = {"sgl_kernel", "torchvision", "IPython", "anthropic", "openai_harmony"}
_ABSENT |= {"flash_mla", "llguidance", "sentencepiece", "soundfile"}
# The operators of `sgl_kernel` that a dense Qwen3 calls. It passes the norms to FlashInfer too.
_OPERATORS = {
    "sgl_kernel.rmsnorm": "flashinfer.norm:rmsnorm",
    "sgl_kernel.fused_add_rmsnorm": "flashinfer.norm:fused_add_rmsnorm",
    "sgl_kernel.utils.is_arch_support_pdl": "sglang.kernels.jit.utils:is_arch_support_pdl",
    "sgl_kernel.merge_state_v2": "sglang.kernels.ops.attention.merge_state:merge_state_triton",
    "sgl_kernel.flash_ops": "sgl_kernel.flash_ops:",
    # A strong reference is as right, and only keeps a prefill graph's memory from being shared.
    "sgl_kernel.weak_ref_tensor": "torch:detach",
}
# The real modules of FlashAttention 3.
_PARTS = os.path.join(os.path.dirname(__file__), "../../../sgl_kernel_parts")


class _Missing(type):
    def __getattr__(cls, name):
        return _stand_in(cls.__name__, name)

    def __call__(cls, *_args, **_kwargs):
        raise NotImplementedError(f"{cls.__name__} is not in the GPU bundle.")


class _Module(ModuleType):
    __version__ = "0"  # transformers compares it

    def __getattr__(self, name):
        return _stand_in(self.__name__, name)


def _stand_in(owner, name):
    if name.startswith("_"):
        raise AttributeError(name)
    if (path := f"{owner}.{name}") in _OPERATORS:
        return pkgutil.resolve_name(_OPERATORS[path])
    return _Missing(path, (), {})


class _Finder:
    def find_spec(self, name, *_where):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            module.__path__.append(_PARTS)


sys.meta_path.append(_Finder())
sys.modules["sgl_kernel.scalar_type"] = None  # it holds values, and SGLang copes without it
# Each Qwen3 layer asks this module whether to use its kernel, which is Blackwell's, in CuTe DSL.
_dual_gemm = _Module("sglang.kernels.ops.gemm.cutedsl_dual_gemm")
_dual_gemm.can_use_dual_gemm = lambda *_shape: False
sys.modules[_dual_gemm.__name__] = _dual_gemm

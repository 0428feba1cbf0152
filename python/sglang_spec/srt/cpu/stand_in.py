"""Stands in for `sgl_kernel`, whose published build cannot be imported without CUDA.

SGLang imports many operators from it that it never calls on this platform. Each of those becomes
a function that says what is missing.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, NoReturn

from sglang_spec.srt.cpu import gated_attention, operators


class _Operators(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in operators.__all__:
            return getattr(operators, name)

        def missing(*_args: Any, **_kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"This model or option needs {self.__name__}.{name}, "
                "which the CPU platform of sglang-spec does not have."
            )

        return missing


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "sgl_kernel":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Operators(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    # SGLang copes without these. The first holds values, not operators. The others are of no use
    # without a GPU, and would cost each of its processes seconds and 100 MB.
    for name in ("sgl_kernel.scalar_type", "flashinfer", "cutlass"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    sys.meta_path.insert(0, _Finder())
    gated_attention.install()

"""Speculative decoding for SGLang with drafts from other servers.

The product is used through flags, routes and the `sglang-spec` command. The public Python names
are `Engine` and `__version__`; every submodule is private.
"""

from importlib import import_module
from importlib.metadata import version
from typing import Any

__version__ = version("sglang-spec")
__all__ = ["Engine", "__version__"]


def __getattr__(name: str) -> Any:
    """`Engine` brings in torch and SGLang, which most commands do without."""
    if name == "Engine":
        return import_module("sglang_spec.srt.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Registers a function as one torch operator, which a GPU runs as one of `kernels`."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
# `torch.library.custom_op` would do, but adds several times a launch's cost to each call.
_LIBRARY = torch.library.Library("sglang_spec", "FRAGMENT")


def fused(shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function itself serves all other devices. `shapes` makes its outputs, unfilled."""

    def register(function: Function) -> Function:
        name = function.__name__

        def launch(*args: Any) -> Any:
            # Imported late, because a machine with no GPU may have no Triton.
            return getattr(importlib.import_module(f"{__package__}.kernels"), name)(*args)

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, launch, "CUDA")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", shapes, lib=_LIBRARY)
        return cast(Function, getattr(torch.ops.sglang_spec, name).default)

    return register

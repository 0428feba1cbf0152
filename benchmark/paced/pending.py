"""Tensors that behave as a GPU's do: computing with one is quick, and reading one waits."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_CONVERSIONS = (f"__{kind}__" for kind in ("array", "bool", "int", "float", "index"))
_READS = {"tolist", "item", "numpy", "data_ptr", *_CONVERSIONS}


class Pending(torch.Tensor):
    """Whatever is computed from it, or has it written in, is ready no sooner than it is."""

    ready_at = 0.0  # on `time.perf_counter`

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, inputs = func.__name__, tree_leaves((args, kwargs))
        ready_at = max(value.ready_at for value in inputs if isinstance(value, Pending))
        if name in _READS:
            if (wait_s := ready_at - time.perf_counter()) > 0:
                time.sleep(wait_s)
            return super().__torch_function__(func, types, args, kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Pending):
                delay(output, ready_at)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if in_place else kwargs and kwargs.get("out")
        if isinstance(written, torch.Tensor):
            delay(written, ready_at)
            with torch._C.DisableTorchFunctionSubclass():
                delay(written._base, ready_at)
        return result


def delay(tensor: torch.Tensor | None, until: float) -> None:
    """Changes the tensor itself, because others may hold it. A parameter is left as it is."""
    if type(tensor) is torch.Tensor:
        tensor.__class__ = Pending
    if type(tensor) is Pending:
        tensor.ready_at = max(tensor.ready_at, until)

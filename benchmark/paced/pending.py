"""Tensors that behave as a GPU's do: computing with one is quick, and reading one waits."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_CONVERSIONS = (f"__{kind}__" for kind in ("array", "bool", "int", "float", "index"))
_READS = {"tolist", "item", "numpy", "data_ptr", *_CONVERSIONS}


def wait_until(moment: float) -> None:
    if (wait_s := moment - time.perf_counter()) > 0:
        time.sleep(wait_s)


class Pending(torch.Tensor):
    """The device works in order, so a result is ready when all that was queued before it is.

    An operator costs about 2 us more with such a tensor, which is less than a GPU's launch.
    """

    queue_ends_at = ready_at = 0.0  # on `time.perf_counter`

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        if name in _READS:
            wait_until(getattr(args[0], "ready_at", 0.0))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if name == "__setitem__" or (args and result is args[0] and name.endswith("_")):
                queue(args[0])
                queue(args[0]._base)
            elif name != "__get__":
                for output in result if isinstance(result, tuple | list) else (result,):
                    if type(output) is torch.Tensor:
                        output.__class__ = cls
                        is_view = output._base is not None and type(args[0]) is cls
                        output.ready_at = args[0].ready_at if is_view else cls.queue_ends_at
        return result


def queue(tensor: torch.Tensor | None) -> None:
    """Changes the tensor itself, because others may hold it. A parameter is left as it is."""
    if type(tensor) in (torch.Tensor, Pending):
        tensor.__class__, tensor.ready_at = Pending, Pending.queue_ends_at


class Event(torch.cpu.Event):
    """It has passed once the device has done all that was queued before it."""

    _passes_at = 0.0

    def record(self, stream: object = None) -> None:
        self._passes_at = Pending.queue_ends_at

    def query(self) -> bool:
        return time.perf_counter() >= self._passes_at

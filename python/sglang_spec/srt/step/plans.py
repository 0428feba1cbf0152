"""FlashInfer's attention plans, for the steps that run as graphs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.releases.current import with_fitted_tiles
from sglang_spec.srt.swap import swapped
from sglang_spec.verify.device import send_into
from sglang_spec.verify.masks import packed_mask

_BACKEND = "sglang.srt.layers.attention.flashinfer_backend"  # imported only where it is used
# Takes each request's context, what its rows see of each other, and a spare request's context.
Finish = Callable[[Array, Array, int], None]


def capture(original: Callable[..., None], graphs: Any, runner: Any, *args: Any, **kw: Any) -> None:
    with contextlib.ExitStack() as stack:
        if (module := sys.modules.get(_BACKEND)) and not runner.spec_algorithm.is_none():
            wrapper = _with_verify_plans(module.BatchPrefillWithPagedKVCacheWrapper)
            stack.enter_context(swapped(module, BatchPrefillWithPagedKVCacheWrapper=wrapper))
        original(graphs, runner, *args, **kw)
    unpin(graphs.attn_backend)


def unpin(owner: Any) -> None:
    """Keeps the plans of a backend and of its parts whole until the device has them.

    A graph's plan is written into one pinned buffer, which the device reads only as it begins the
    step. A host that is a step ahead has by then written the next plan there. With other lengths in
    it, the kernel runs for minutes and then ends the server. A copy from unpinned memory is taken
    at once, and a plan is too small for that to wait.
    """
    if (pinned := getattr(owner, "_pin_memory_int_workspace_buffer", None)) is not None:
        unpinned = torch.empty(pinned.shape, dtype=pinned.dtype, device="cpu")
        owner._pin_memory_int_workspace_buffer = unpinned
    elif isinstance(owner, AttentionBackend):
        unpin(vars(owner))
    elif isinstance(owner, dict | list):
        for part in owner.values() if isinstance(owner, dict) else owner:
            unpin(part)


def can_defer(backend: Any) -> bool:
    """Whether all its verify graphs can be planned in two parts."""
    graphs = list(getattr(backend, "prefill_cuda_graph_metadata", {}).values())
    is_ours = bool(graphs) and len(graphs[0]) == 1 and isinstance(graphs[0][0], _VerifyPlans)
    return is_ours and backend.prefill_backend == "fa2"


@contextlib.contextmanager
def deferred() -> Iterator[list[Finish]]:
    """Inside, a verify's plan needs no lengths yet. It leaves a function that takes them."""
    with swapped(_VerifyPlans, unfinished=(unfinished := list[Finish]())):
        yield unfinished


class _VerifyPlans:
    """Mixed into FlashInfer's wrapper, whose own planning reads the device four times."""

    unfinished: ClassVar[list[Finish] | None] = None
    _backend: str
    _mask_indptr_buf: torch.Tensor
    _custom_mask_buf: torch.Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        is_kernel = name == "_cached_module" and value is not None and self._backend == "fa2"
        super().__setattr__(name, with_fitted_tiles(value) if is_kernel else value)

    def begin_forward(self, *args: Any, **kwargs: Any) -> None:
        if self.unfinished is None:
            super().begin_forward(*args, **kwargs)  # type: ignore[misc]
        else:
            self.unfinished.append(functools.partial(self._finish, args, kwargs))

    def _finish(
        self, args: Any, kwargs: dict[str, Any], contexts: Array, seen: Array, spare: int
    ) -> None:
        width, lengths = seen.shape[1], np.full(len(args[0]) - 1, spare + seen.shape[1])
        lengths[: len(contexts)] = contexts + width
        mask, starts = packed_mask(lengths, seen)
        send_into(mask, self._custom_mask_buf[: len(mask)])
        send_into(starts[0], self._mask_indptr_buf)
        _, rows, keys = map(torch.from_numpy, starts)
        host = {"qo_indptr_host": rows, "kv_indptr_host": keys, "kv_lens_host": keys.diff()}
        most = {"max_q_len": width, "max_kv_len": int(lengths.max())}
        plan = sys.modules[_BACKEND].fast_prefill_plan
        plan(self, *args, **kwargs | host | most | {"custom_mask": None})


@functools.cache
def _with_verify_plans(wrapper: type) -> type:
    return type(wrapper.__name__, (_VerifyPlans, wrapper), {})

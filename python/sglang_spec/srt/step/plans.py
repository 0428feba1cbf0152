"""The attention plans of FlashInfer and FlashAttention, for the steps that run as graphs."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.swap import swapped
from sglang_spec.verify.device import send_into, upload
from sglang_spec.verify.masks import bit_mask

_BACKEND = "sglang.srt.layers.attention.flashinfer_backend"  # imported only where it is used
_SMALL_TILE = 64  # of FlashInfer's, in rows times the heads that share a key. There is one larger.


class StepRows(NamedTuple):
    """Of a step's real requests."""

    contexts: Array
    counts: Array
    seen: Array  # [requests, reach, window]
    spare_context: int  # of a request that pads the graph

    def padded(self, requests: int, own_keys: Array | int) -> tuple[Array, Array]:
        """The keys and the rows of each of the graph's requests."""
        real, width = len(self.counts), self.counts.sum() // len(self.counts)
        lengths, counts = np.full(requests, self.spare_context + width), np.full(requests, width)
        lengths[:real], counts[:real] = self.contexts + own_keys, self.counts
        return lengths, counts


Finish = Callable[[StepRows], None]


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


def can_pack(backend: Any) -> bool:
    """Whether its verify graphs can be planned in two parts, of which the second has the rows."""
    graphs = list(getattr(backend, "prefill_cuda_graph_metadata", {}).values())
    is_ours = bool(graphs) and len(graphs[0]) == 1 and isinstance(graphs[0][0], _VerifyPlans)
    if is_flash_attention(backend):
        return bool(backend.topk <= 1)  # a cascade is planned from the mask
    return is_ours and backend.prefill_backend == "fa2"


def is_flash_attention(backend: Any) -> bool:
    return type(backend).__name__ == "FlashAttentionBackend" and not backend.needs_cpu_seq_lens


def load_ahead(graphs: Any, forward: Any) -> list[Finish]:
    """Loads a verify whose lengths only the device has. Returns what is left to do."""
    with swapped(_VerifyPlans, unfinished=(unfinished := list[Finish]())):
        graphs.load_batch(forward)
    forward.mark_forward_metadata_ready()
    if is_flash_attention(backend := graphs.attn_backend):
        unfinished.append(functools.partial(_set_rows, backend.target_verify_metadata[graphs.bs]))
    return unfinished


def _set_rows(metadata: Any, rows: StepRows) -> None:
    lengths, counts = rows.padded(len(metadata.cache_seqlens_int32), rows.counts)
    send_into(lengths.astype(np.int32), metadata.cache_seqlens_int32)
    send_into(lengths.cumsum(dtype=np.int32), metadata.cu_seqlens_k[1:])
    send_into(counts.cumsum(dtype=np.int32), metadata.cu_seqlens_q[1:])


def reaching(backend: Any, reach: int) -> contextlib.AbstractContextManager[None]:
    """Around a capture. FlashAttention's graph fixes the most rows that a request can have."""
    if reach == 1 or not is_flash_attention(backend):
        return contextlib.nullcontext()
    plan = backend.init_forward_metadata_out_graph

    def widened(*args: Any, **kwargs: Any) -> None:
        plan(*args, **kwargs)
        backend.forward_metadata.max_seq_len_q = reach

    return swapped(backend, init_forward_metadata_out_graph=widened)


def planned_requests(requests: int, rows: int, group: int) -> int:
    """That FlashInfer is told of, if `group` heads share a key.

    It sizes a graph's tiles as if one request had all the rows but one for each other request. That
    took an H100 a tenth longer for 64 requests. Further requests, with no rows, make the tiles fit.
    """
    width = rows // requests
    return rows - width + 1 if width * group <= _SMALL_TILE else requests


def _with_fitted_tiles(kernel: Any) -> Any:
    def plan(*args: Any) -> Any:
        *starts, lengths, rows, requests, heads, kv_heads = args[3:10]
        more = planned_requests(requests, rows, heads // kv_heads) - requests
        starts = [torch.cat((own, own[-1].expand(more))) for own in starts]
        lengths = torch.nn.functional.pad(lengths, (0, more))
        return kernel.plan(*args[:3], *starts, lengths, rows, requests + more, *args[8:])

    return types.SimpleNamespace(**vars(kernel) | {"plan": plan})


class _VerifyPlans:
    """Mixed into FlashInfer's wrapper, whose own planning reads the device four times."""

    unfinished: ClassVar[list[Finish] | None] = None
    _backend: str
    _mask_indptr_buf: torch.Tensor
    _custom_mask_buf: torch.Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        is_kernel = name == "_cached_module" and value is not None and self._backend == "fa2"
        super().__setattr__(name, _with_fitted_tiles(value) if is_kernel else value)

    def begin_forward(self, *args: Any, **kwargs: Any) -> None:
        if self.unfinished is None:
            super().begin_forward(*args, **kwargs)  # type: ignore[misc]
        else:
            self.unfinished.append(functools.partial(self._finish, args, kwargs))

    def _finish(self, args: Any, kwargs: dict[str, Any], rows: StepRows) -> None:
        _, key_starts, slots, *rest = args
        reach = rows.seen.shape[1]
        lengths, counts = rows.padded(len(key_starts) - 1, reach)
        mask, starts = bit_mask(lengths, counts, rows.seen)
        send_into(mask, self._custom_mask_buf[: len(mask)])
        send_into(starts[0], self._mask_indptr_buf)
        # A masked key still spoils the result if it is NaN, as a slot's last user may have left
        # it. So the keys that no row writes become copies of their request's first row's.
        owners, unused = (np.arange(reach) >= rows.counts[:, None]).nonzero()
        if len(owners):
            firsts = starts[2, owners] + rows.contexts[owners]
            to, source = upload((firsts + unused, firsts), slots.device)
            slots[to] = slots[source]
        _, row_starts, keys = map(torch.from_numpy, starts)
        host = {"qo_indptr_host": row_starts, "kv_indptr_host": keys, "kv_lens_host": keys.diff()}
        most = {"max_q_len": int(counts.max()), "max_kv_len": int(lengths.max())}
        plan, kwargs = sys.modules[_BACKEND].fast_prefill_plan, kwargs | {"custom_mask": None}
        plan(self, row_starts, key_starts, slots, *rest, **kwargs | host | most)


@functools.cache
def _with_verify_plans(wrapper: type) -> type:
    return type(wrapper.__name__, (_VerifyPlans, wrapper), {})

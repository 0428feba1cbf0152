"""KV slots for the rows of a step. `srt/patches/` gives the reason for each hook."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.allocation import alloc_for_spec_decode
from sglang.srt.runtime_context import get_exec, get_schedule, get_spec, mamba_track_grid

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.releases.current import tracks_decode_state


def lag() -> int:
    """With the overlap scheduler, a step is planned while another is in flight.

    A verify then leaves one slot unused, which is the one that its request needs next.
    """
    return int(not get_schedule().disable_overlap_schedule)


def reserve_per_decode(_original: Callable[[], int]) -> int:
    return 1 + lag()


def prepare_for_decode(_original: Callable[..., None], batch: Any) -> None:
    """Takes what plain decoding would, and room for drafts only while KV is plentiful."""
    facts = [
        (
            r.kv.kv_committed_len,
            r.kv.kv_allocated_len,
            len(r.origin_input_ids),
            r.sampling_params.max_new_tokens,
        )
        for r in batch.reqs
    ]
    committed, held, prompts, most = np.array(facts).T
    allocator, width = batch.token_to_kv_pool_allocator, get_spec().speculative_num_draft_tokens
    page = allocator.page_size
    if get_exec().mamba.enable_mamba_extra_buffer_lazy and tracks_decode_state(batch):
        batch.mamba_lazy_spec_prepare(mamba_track_grid(batch.tree_cache.page_size), width)
    needed = np.maximum(held, -((committed + 1 + lag()) // -page) * page)
    wanted = np.minimum(committed + width + lag() * (width + 1), prompts + most)
    free = allocator.available_size() + batch.tree_cache.evictable_size() - (needed - held).sum()
    # SGLang's paged allocation evicts a page more for each request than it needs.
    each = max(0, free // (2 * len(held) * page) - (page > 1)) * page
    grow(batch, held, np.clip(-(wanted // -page) * page, needed, needed + each))
    batch.seq_lens_cpu = torch.from_numpy(committed)  # for SGLang's metrics


def keep_written(original: Callable[..., None], sessions: Any, req: Any, outputs: int) -> None:
    """At the end of a turn. No step has read its last token, so that one's slot holds no KV."""
    original(sessions, req, outputs)
    written = len(req.origin_input_ids) + max(0, outputs - 1)
    if written < req.kv.kv_allocated_len:
        sessions._free_kv_aligned(req.kv, written, req.kv.kv_allocated_len)
        req.kv.kv_allocated_len = written
        req.kv.kv_committed_len = min(req.kv.kv_committed_len, written)


def grow(batch: Any, held: Array, lengths: Array) -> None:
    """`lengths` are whole pages."""
    if more := int((lengths - held).sum()):
        host = torch.from_numpy(np.array([held, lengths], np.int32))
        device = host.to(batch.device, non_blocking=True)
        alloc_for_spec_decode(
            batch.tree_cache,
            batch.req_to_token_pool,
            reqs=batch.reqs,
            req_pool_indices=batch.req_pool_indices,
            cur_kv_lens=device[0],
            cur_kv_lens_cpu=host[0],
            nxt_kv_lens=device[1],
            nxt_kv_lens_cpu=host[1],
            num_needed_tokens=more,
            batch=batch,
        )

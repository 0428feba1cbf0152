"""Dense attention in the place of the GPU kernels, written from those libraries' documentation.

Each call must first bind to the signature that the installed library has.
"""

import inspect
import itertools
import math
import types

import flashinfer
import numpy as np
import torch


def _for_each_head(part, q):
    return part.double().repeat_interleave(q.shape[1] // part.shape[1], 1)


def scores(q, keys, allowed, scale):
    products = torch.einsum("qhd,khd->hqk", q.double(), _for_each_head(keys, q))
    return (products * scale).masked_fill(~allowed, -torch.inf)


def attend(q, keys, values, allowed, scale):
    """q: [rows, heads, size]; keys, values: [length, kv_heads, size]; allowed: [rows, length]."""
    weights = scores(q, keys, allowed, scale).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, _for_each_head(values, q)).to(q.dtype)


def merge_states(first, first_sums, second, second_sums):
    """Attention over two sets of keys, from each set's result and its log-sum-exp."""
    share = (first_sums - second_sums).sigmoid()[..., None]
    return share * first + (1 - share) * second, torch.logaddexp(first_sums, second_sums)


def causal(rows, length):
    """Aligned at the end, in both libraries."""
    return torch.ones(rows, length, dtype=torch.bool).tril(length - rows)


def bind(function, *args, **kwargs):
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return types.SimpleNamespace(**bound.arguments)


def workspace(requests, rows, heads, kv_heads, size):
    """The bytes that a graph's plan asks for: see `PrefillPlan` in FlashInfer's `scheduler.cuh`."""
    from sglang_spec.srt.step.plans import planned_requests

    group = heads // kv_heads
    requests = planned_requests(requests, rows, group)
    longest = (rows - requests + 1) * group
    tile = 128 if longest > 64 and size < 256 else 64 if longest > 16 else 16
    tiles = math.ceil(rows * group / tile) + requests - 1
    return heads * math.ceil(tiles * tile / group) * (size + 1) * 4


class _Wrapper:
    def __init__(self, *args, **kwargs):
        self.made = bind(self.real.__init__, self, *args, **kwargs)
        self.is_cuda_graph_enabled = self.made.use_cuda_graph
        self._custom_mask_buf = getattr(self.made, "custom_mask_buf", None)
        self._paged_kv_indices_buf = getattr(self.made, "paged_kv_indices_buffer", None)
        assert self.made.kv_layout == "NHD"

    def begin_forward(self, *args, **kwargs):
        args = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        self.plan = bind(self.real.begin_forward, self, *args, **kwargs)
        assert self.plan.page_size == 1
        if self.is_cuda_graph_enabled:
            self._check_buffers()

    def _run(self, q, cache, rows, kv_indptr, indices, last_page_lens, mask, scale):
        assert {t.dtype for t in (rows, kv_indptr, indices, last_page_lens)} == {torch.int32}
        assert last_page_lens.tolist() == [1] * (len(rows) - 1)
        assert q.shape[:2] == (rows[-1], self.plan.num_qo_heads)
        assert kv_indptr[-1] <= len(indices)
        outputs, used = [], 0
        spans = zip(*(itertools.pairwise(t.tolist()) for t in (rows, kv_indptr)), strict=True)
        for (first, last), (start, end) in spans:
            allowed = causal(last - first, end - start)
            if mask is not None:  # it takes the place of causality
                allowed = mask[used : (used := used + allowed.numel())].view(allowed.shape)
            keys, values = (part[indices[start:end]] for part in cache)
            outputs.append(attend(q[first:last], keys, values, allowed, scale))
        assert mask is None or used == len(mask)
        return torch.cat(outputs)


class PagedPrefill(_Wrapper):
    real = flashinfer.BatchPrefillWithPagedKVCacheWrapper

    def _check_buffers(self):
        """A graph has one batch size, the rows of its first plan, and a mask always or never."""
        plan, rows = self.plan, int(self.plan.qo_indptr[-1])
        assert len(plan.qo_indptr) == len(self.made.qo_indptr_buf)
        assert rows <= vars(self).setdefault("most_rows", rows)
        assert len(plan.paged_kv_indices) <= len(self.made.paged_kv_indices_buf)
        assert (plan.custom_mask is None) == (self._custom_mask_buf is None)

    @property
    def _mask_indptr_buf(self):
        return self.made.mask_indptr_buf

    def forward(self, *args, **kwargs):
        call, plan = bind(self.real.forward, self, *args, **kwargs), self.plan
        assert call.causal
        paging = plan.paged_kv_indptr, plan.paged_kv_indices, plan.paged_kv_last_page_len
        cache = call.paged_kv_cache
        return self._run(call.q, cache, plan.qo_indptr, *paging, plan.custom_mask, call.sm_scale)


def fast_prefill_plan(real):
    """`real` is SGLang's. It trusts the host's lengths, and leaves the mask that it finds."""

    def plan(wrapper, *args, **kwargs):
        call = bind(real, wrapper, *args, **kwargs)
        assert call.custom_mask is None
        assert torch.equal(call.qo_indptr_host, call.qo_indptr)
        assert torch.equal(call.kv_indptr_host, call.paged_kv_indptr)
        assert torch.equal(call.kv_lens_host, call.paged_kv_indptr.diff())
        assert {call.qo_indptr_host.dtype, call.kv_lens_host.dtype} == {torch.int32}
        sizes, packed = call.qo_indptr.diff() * call.kv_lens_host, wrapper._custom_mask_buf.numpy()
        parts = [
            np.unpackbits(packed[start:], count=size, bitorder="little")
            for start, size in zip(wrapper._mask_indptr_buf.tolist(), sizes.tolist(), strict=False)
        ]
        mask = torch.from_numpy(np.concatenate(parts)).bool()
        _Wrapper.begin_forward(wrapper, *args, custom_mask=mask)

    return plan


class Decode(_Wrapper):
    real = flashinfer.BatchDecodeWithPagedKVCacheWrapper

    def _check_buffers(self):
        assert len(self.plan.last_page_len) == len(self.made.paged_kv_last_page_len_buffer)

    def forward(self, *args, **kwargs):
        call, plan = bind(self.real.forward, self, *args, **kwargs), self.plan
        rows = torch.arange(len(call.q) + 1, dtype=torch.int32)
        paging = plan.indptr, plan.indices, plan.last_page_len
        return self._run(call.q, call.paged_kv_cache, rows, *paging, None, call.sm_scale)


class RaggedPrefill(_Wrapper):
    """Only made: these tests have every prefill read from the pool."""

    real = flashinfer.BatchPrefillWithRaggedKVCacheWrapper


def flash_attention(real):
    """`real` is SGLang's own entry to the kernel, which has tiles for `max_seqlen_q` rows each."""

    def flash_attn_with_kvcache(*args, **kwargs):
        call = bind(real, *args, **kwargs)
        assert call.window_size == (-1, -1)
        output = torch.full_like(call.q, torch.nan)
        sums = torch.full(call.q.shape[:2], torch.nan)
        spans = itertools.pairwise(call.cu_seqlens_q.tolist())
        for (first, last), pages, length in zip(
            spans, call.page_table, call.cache_seqlens.tolist(), strict=True
        ):
            assert last - first <= call.max_seqlen_q
            cache, q = (call.k_cache, call.v_cache), call.q[first:last]
            keys, values = (part[pages[:length]].flatten(0, 1)[:length] for part in cache)
            allowed = causal(last - first, length) | (not call.causal)
            output[first:last] = attend(q, keys, values, allowed, call.softmax_scale)
            sums[first:last] = scores(q, keys, allowed, call.softmax_scale).logsumexp(2).T
        return (output, sums.T) if call.return_softmax_lse else output

    return flash_attn_with_kvcache

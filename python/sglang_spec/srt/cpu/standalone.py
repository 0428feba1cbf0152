"""Attention for the draft model of SGLang's own STANDALONE, on the kernels that our drafter has.

SGLang takes a draft model's backend from a fixed list, whose only entry for a CPU needs Intel AMX.
This module stands in for that entry, so the names of its two constructors are SGLang's.
"""

import copy
import functools
import sys
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend

from sglang_spec.cpu import ops
from sglang_spec.cpu.native import library
from sglang_spec.srt.cpu.attention import CpuAttention
from sglang_spec.srt.cpu.layers import keep_coarse_copies


class DraftAttention(CpuAttention):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        keep_coarse_copies(runner.model)
        runner.model.forward = library().coarse()(runner.model.forward)

    def running_step(self) -> ops.AttentionStep:
        """Each draft step has a copy of this backend, and all replay one tape."""
        backend: DraftAttention = get_attn_backend()
        return backend.step


class DraftSteps:
    """The decode steps of one round. Each has a row for each of a request's `topk` branches."""

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        self._topk, self._steps = topk, steps
        # The first draft token comes from the pass that read the accepted ones.
        self.attn_backends = [copy.copy(runner.attn_backend) for _ in range(steps - 1)]
        self._requests = runner.req_to_token_pool

    def init_forward_metadata(self, batch: Any) -> None:
        """Gives each branch a row of KV slots: those of its request's text, and then its own."""
        cached = batch.seq_lens.repeat_interleave(self._topk)
        owners = batch.req_pool_indices.repeat_interleave(self._topk)
        table = self._requests.req_to_token[owners, : int(cached.max()) + self._steps]
        columns = cached[:, None] + torch.arange(self._steps)
        table.scatter_(1, columns, batch.out_cache_loc.view_as(columns).to(table.dtype))
        rows, counts = range(len(table)), [1] * len(table)
        for done, backend in enumerate(self.attn_backends):
            backend.step = ops.AttentionStep(table, rows, cached.numpy() + done, counts)


IntelAMXAttnBackend = functools.cache(DraftAttention)  # SGLang asks twice for one runner's
IntelAMXMultiStepDraftBackend = DraftSteps


def install() -> None:
    sys.modules["sglang.srt.layers.attention.intel_amx_backend"] = sys.modules[__name__]

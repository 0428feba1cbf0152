"""SGLang's attention backend on our CPU platform."""

from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType

from sglang_spec.config.declare import ConfigError
from sglang_spec.cpu import ops
from sglang_spec.srt.cpu.replay import ReplayedBody


class CpuAttention(AttentionBackend):
    """Prefill, decode and verify all use one kernel, so a token gets the same result in each."""

    step: ops.AttentionStep

    def __init__(self, runner: Any) -> None:
        super().__init__()
        if runner.kv_cache_dtype != runner.dtype:
            raise ConfigError(
                "The CPU platform keeps KV in the model's type: drop --kv-cache-dtype."
            )
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        ReplayedBody.install(runner, self.running_step)

    def running_step(self) -> ops.AttentionStep:
        return self.step

    def init_forward_metadata(self, batch: Any) -> None:
        table, info = self.req_to_token_pool.req_to_token, batch.spec_info
        rows, cached, masks = batch.req_pool_indices.numpy(), batch.seq_lens.numpy(), None
        if not batch.forward_mode.is_target_verify():
            extends = batch.forward_mode.is_extend(include_draft_extend_v2=True)
            counts = np.array(batch.extend_seq_lens_cpu) if extends else np.ones_like(rows)
            cached = cached - counts
        elif hasattr(info, "seen"):
            counts, masks = info.counts, info.seen
            rows, cached = rows[: len(counts)], cached[: len(counts)]  # DP attention pads them
        else:  # of SGLang's own NGRAM and STANDALONE
            counts = np.full_like(rows, info.draft_token_num)
            masks = info.custom_mask.view(len(rows), info.draft_token_num, -1)
        self.step = ops.AttentionStep(table, rows, cached, counts, masks)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extras: Any,
    ) -> torch.Tensor:
        """q: [tokens, heads * size], k and v: [tokens, kv_heads, size]."""
        causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
        usual = layer.qk_head_dim == layer.v_head_dim and layer.qk_head_dim % 2 == 0
        if not causal or not usual or any(extra is not None for extra in extras.values()):
            raise NotImplementedError(
                "The CPU platform of sglang-spec has only causal attention with equal key and "
                "value sizes, and no sinks."
            )
        if spare := len(q) - (tokens := self.step.tokens):  # DP attention pads its batches
            q, k, v = (None if part is None else part[:tokens] for part in (q, k, v))  # type: ignore[assignment]
        output = ops.attend(
            q,
            (k, v) if save_kv_cache and k is not None and v is not None else None,
            self.token_to_kv_pool.get_kv_buffer(layer.layer_id),
            self.step,
            scale=layer.scaling,
            window=layer.sliding_window_size or -1,
            cap=layer.logit_cap or 0.0,
        )
        return torch.nn.functional.pad(output, (0, 0, 0, spare)) if spare else output

    forward_decode = forward_extend

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        return 1


def register(name: str) -> None:
    register_attention_backend(name)(CpuAttention)

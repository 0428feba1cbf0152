"""The gated delta rule, which is the linear attention of Qwen3-Next and Qwen3.5, in plain torch.

Every kind of step takes its tokens one at a time, so a token gets the same result in each.
"""

import functools
import itertools
from typing import Any

import torch
from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm as GatedRMSNorm
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    MambaAttnBackendBase,
)
from torch import Tensor
from torch.nn.functional import silu, softplus

from sglang_spec.cpu import ops


class CpuDeltaRule(MambaAttnBackendBase):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.conv_states_shape = self.req_to_token_pool.mamba_pool.mamba_cache.conv[0].shape

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        """mixed_qkv: [tokens, channels]; a, b: [tokens, value heads]."""
        table, step = self.req_to_token_pool, self.forward_metadata
        cache = table.mamba_pool.mamba2_layer_cache(table.mamba_map[layer.layer_id])
        output = mixed_qkv.new_zeros(len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
        verifies, tracked = forward_batch.forward_mode.is_target_verify(), _tracked(forward_batch)
        spans = itertools.pairwise(step.query_start_loc.tolist())
        for request, (start, end) in enumerate(spans):
            slot = step.mamba_cache_indices[request]
            window, state = cache.conv[0][slot], cache.temporal[slot]
            for row, token in enumerate(range(start, end)):
                inputs = torch.cat((window, mixed_qkv[token, :, None].to(window.dtype)), 1)
                output[token], state = _advance(layer, inputs, state, a[token], b[token])
                window = inputs[:, 1:]
                if verifies:
                    cache.intermediate_conv_window[0][request, row] = window
                    cache.intermediate_ssm[request, row] = state
                elif row + 1 == tracked.get(request):
                    to = step.mamba_track_indices[request]
                    cache.conv[0][to], cache.temporal[to] = window, state
            if not verifies:
                cache.conv[0][slot], cache.temporal[slot] = window, state
        return output[None]

    forward_decode = forward_extend


def _tracked(batch: Any) -> dict[int, int]:
    """The requests whose state the prefix cache wants, each with the number of tokens before it."""
    if batch.mamba_track_mask is None:
        return {}
    requests = batch.mamba_track_mask.nonzero()[:, 0].tolist()
    if batch.forward_mode.is_decode():
        return dict.fromkeys(requests, 1)
    return dict(zip(requests, batch.mamba_track_aligned_lens()[requests].tolist(), strict=True))


def _advance(layer: Any, inputs: Tensor, state: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """inputs: [channels, the convolution's width]; state: [value heads, value size, key size]."""
    mixed = silu((inputs.float() * layer.conv_weights).sum(1))
    keys = mixed[: -layer.v_dim].view(2, layer.num_k_heads, 1, -1)
    keys = keys * (keys.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    query, key = keys.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1)
    decay = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    faded = state * decay[:, None, None]
    error = mixed[-layer.v_dim :].view(layer.num_v_heads, -1) - (faded * key).sum(2)
    updated = faded + (error * b.float().sigmoid()[:, None])[:, :, None] * key
    return (updated * query).sum(2) * layer.head_k_dim**-0.5, updated.to(state.dtype)


class CpuHybridAttention(HybridLinearAttnBackend):
    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: Tensor,
        mamba_track_indices: Tensor | None,
        mamba_steps_to_track: Tensor | None,
        **_: Any,
    ) -> None:
        cache = self.req_to_token_pool.mamba_pool.get_speculative_mamba2_params_all_layers()
        slots = self.linear_attn_backend.forward_metadata.mamba_cache_indices
        scatter = self._scatter_speculative_state_with_mask
        pairs = (
            (cache.temporal, cache.intermediate_ssm),
            (*cache.conv, *cache.intermediate_conv_window),
        )
        for kept, by_row in pairs:
            scatter(
                kept, by_row, slots[: len(last_correct_step_indices)], last_correct_step_indices
            )
            if mamba_track_indices is not None:
                scatter(kept, by_row, mamba_track_indices, mamba_steps_to_track)


def adopt(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedRMSNormGated | GatedRMSNorm):
            module.forward = functools.partial(_gated_norm, module)


def _gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    normed, _ = ops.rms_norm(x, module.weight.to(x.dtype), module.eps)
    if module.activation == "sigmoid":
        return normed * gate.sigmoid()
    return ops.silu_and_mul(torch.cat((gate, normed), -1))

"""The operators that SGLang's Qwen3.5 takes from `torch.ops.sgl_kernel` on any CPU."""

from typing import Any

import torch
from torch import Tensor


def install() -> None:
    for operator in (
        fused_sigmoid_mul_cpu,
        fused_qk_gemma_rmsnorm_cpu,
        fused_qk_gemma_rmsnorm_with_gate_cpu,
        fused_qkvzba_split_reshape_cat_contiguous_cpu,
    ):
        setattr(torch.ops.sgl_kernel, operator.__name__, operator)


def fused_sigmoid_mul_cpu(x: Tensor, gate: Tensor) -> None:
    x.mul_(gate.reshape(x.shape).sigmoid())


def fused_qk_gemma_rmsnorm_cpu(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, head_size: int
) -> tuple[Tensor, ...]:
    return tuple(
        torch.rms_norm(x.reshape(-1, head_size).float(), [head_size], 1 + w.float(), eps).to(
            x.dtype
        )
        for x, w in ((q, q_weight), (k, k_weight))
    )


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    q_and_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, size: int, _: int
) -> tuple[Tensor, ...]:
    q, gate = q_and_gate.reshape(-1, 2, size).unbind(1)
    return *fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, size), gate.contiguous()


def fused_qkvzba_split_reshape_cat_contiguous_cpu(*args: Any) -> Any:
    from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
        qwen3_5_gdn_prefill_projection_views,
    )

    return qwen3_5_gdn_prefill_projection_views(*args)

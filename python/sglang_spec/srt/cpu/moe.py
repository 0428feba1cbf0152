"""Runs a mixture of experts on our kernels, because torch's round differently by batch size."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from sglang_spec.cpu import ops

logger = logging.getLogger(__name__)
Expert = tuple[ops.Weight, ops.Weight]  # its gate and up projections, and its down projection


def adopt(model: torch.nn.Module) -> list[ops.Weight]:
    """Returns the experts' weights, which only our kernels read from now on."""
    weights: list[ops.Weight] = []
    layer: Any
    for layer in model.modules():
        if type(getattr(layer, "quant_method", None)) is not UnquantizedFusedMoEMethod:
            continue
        if not _is_usual(layer):
            logger.warning("sglang-spec: these experts run on torch; answers may vary by batch")
            break
        pairs = zip(layer.w13_weight.data, layer.w2_weight.data, strict=True)
        experts = [(ops.Weight(up), ops.Weight(down)) for up, down in pairs]
        layer.quant_method._forward_method = functools.partial(_forward, experts)
        weights += [weight for expert in experts for weight in expert]
    return weights


def _is_usual(layer: Any) -> bool:
    config = layer.moe_runner_config
    extras = (config.gemm1_alpha, config.swiglu_limit, getattr(layer, "w13_weight_bias", None))
    plain = config.activation == "silu" and config.is_gated and all(x is None for x in extras)
    fits = ops.Weight.fits(layer.w13_weight[0]) and ops.Weight.fits(layer.w2_weight[0])
    return plain and fits and not config.apply_router_weight_on_input


def _forward(experts: list[Expert], layer: Any, dispatch_output: Any) -> Any:
    shares, choices, _ = dispatch_output.topk_output
    return StandardCombineInput(mix(dispatch_output.hidden_states, experts, choices, shares))


def add_shared_expert(
    _original: Callable[..., None],
    x: torch.Tensor,
    gate: torch.Tensor,
    shared: torch.Tensor,
    total: torch.Tensor,
) -> None:
    """x, shared, total: [tokens, width]; gate: [width]."""
    total += shared * ops.linear(x, ops.Weight(gate[None])).sigmoid()


def mix(
    x: torch.Tensor, experts: list[Expert], choices: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """x: [tokens, width]; choices, shares: [tokens, k]. A choice of -1 is another rank's expert."""
    total = torch.zeros(x.shape, dtype=torch.float32)
    woken = [number for number in sorted(set(choices.flatten().tolist())) if number >= 0]
    # Each token adds its experts up in the order of their numbers, whatever else is in the batch.
    for number in woken:
        (tokens, places), (up, down) = torch.where(choices == number), experts[number]
        y = ops.linear(ops.silu_and_mul(ops.linear(x[tokens], up)), down, fp32=True)
        total[tokens] += y * shares[tokens, places, None]
    logger.debug("sglang-spec: %d tokens woke %d experts", len(x), len(woken))
    return total.to(x.dtype)

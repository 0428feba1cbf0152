"""Points the layers of SGLang's own model at our kernels."""

import collections
import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sglang_spec.cpu import machine, ops, tuning
from sglang_spec.cpu.native import DTYPES, library
from sglang_spec.srt.cpu import moe

logger = logging.getLogger(__name__)

# Models read the weights of other layers (routers, absorbed projections) directly, so those
# keep their layout.
_PACKABLE = (
    QKVParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)


class _Linear(UnquantizedLinearMethod):
    def __init__(self, weight: ops.Weight) -> None:
        super().__init__()
        self.weight = weight

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return ops.linear(x, self.weight, bias)

    def apply_into(
        self, layer: Any, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


class _Embedding(UnquantizedEmbeddingMethod):
    def __init__(self, weight: ops.Weight) -> None:
        super().__init__()
        self.weight = weight

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The output head."""
        return ops.linear(x.to(self.weight.tensor.dtype), self.weight, bias, fp32=True)

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return ops.embed(ids, self.weight)


_METHODS = {UnquantizedLinearMethod: _Linear, UnquantizedEmbeddingMethod: _Embedding}


def adopt(model: torch.nn.Module, *, tune: bool = True) -> None:
    for module in model.modules():
        if forward := _forward_for(module):
            module._forward_method = functools.partial(forward, module)  # type: ignore[assignment]
    packed = _adopt_weights(model)
    model.__dict__["packed_weights"] = packed
    if packed:
        machine.move_to_huge_pages([weight.tensor for weight in packed])
        for weight in packed:
            weight.pack()
        if tune:
            tuning.tune(packed)
    for weight in moe.adopt(model):  # views of one tensor, which cannot move to other pages
        weight.pack()
        packed.append(weight)
    logger.info("sglang-spec: %s kernels, %d threads", library().name, torch.get_num_threads())


def _adopt_weights(model: torch.nn.Module) -> list[ops.Weight]:
    """Returns the weights that only our kernels read, and that can therefore be packed."""
    owners: dict[torch.Tensor, list[Any]] = collections.defaultdict(list)
    for module in model.modules():
        parameter = module._parameters.get("weight")
        if parameter is not None and ops.Weight.fits(parameter):
            owners[parameter].append(module)
    packable = []
    for tensor, modules in owners.items():
        weight = ops.Weight(tensor)
        ours = [m for m in modules if type(getattr(m, "quant_method", None)) in _METHODS]
        for module in ours:
            module.quant_method = _METHODS[type(module.quant_method)](weight)
        if ours == modules and all(isinstance(module, _PACKABLE) for module in ours):
            packable.append(weight)
    return packable


@contextlib.contextmanager
def stored_layout(model: torch.nn.Module) -> Iterator[None]:
    """Lets SGLang read or write the weights as it loaded them."""
    packed: list[ops.Weight] = model.__dict__.get("packed_weights", [])
    model.__dict__["packed_weights"] = []  # so that a nested use leaves them unpacked
    for weight in packed:
        weight.unpack()
    try:
        yield
    finally:
        for weight in packed:
            weight.pack()
        model.__dict__["packed_weights"] = packed


def keep_coarse_copies(model: torch.nn.Module) -> None:
    """Call before the first forward pass, whose recording notes where the weights are."""
    weights: list[ops.Weight] = model.__dict__["packed_weights"]
    sizes = [weight.tensor.numel() for weight in weights]
    if weights:
        with stored_layout(model):
            for weight, home in zip(
                weights, machine.lazy_zeros(sum(sizes)).split(sizes), strict=True
            ):
                weight.keep_coarse_copy(home)


def _forward_for(module: Any) -> Any:
    if type(module) is SiluAndMul:
        return _silu_and_mul
    if type(module) is RMSNorm:
        unusual = module.variance_size_override or module.override_orig_dtype
        return None if unusual or module.fp32_residual else _rms_norm
    if type(module).__dict__.get("forward") is None and isinstance(module, RotaryEmbedding):
        usual = type(module).forward_native is RotaryEmbedding.forward_native
        fp32 = module.cos_sin_cache.dtype == torch.float32
        return _rotate if usual and fp32 and module.is_neox_style else None
    return None


def _silu_and_mul(_module: Any, x: torch.Tensor) -> torch.Tensor:
    return ops.silu_and_mul(x)


def _rms_norm(
    module: Any,
    x: torch.Tensor,
    residual: torch.Tensor | None = None,
    post_residual_addition: torch.Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    dtypes = {t.dtype for t in (x, residual, module.weight) if t is not None}
    if post_residual_addition is not None or len(dtypes) > 1 or x.dtype not in DTYPES:
        return module.forward_native(x, residual, post_residual_addition)
    y, total = ops.rms_norm(x, module.weight, module.variance_epsilon, residual)
    return y if total is None else (y, total)


def _rotate(
    module: Any,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    offsets: torch.Tensor | None = None,
    fused_set_kv_buffer_arg: None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    positions = (positions if offsets is None else positions + offsets).long()
    angles, size = module.cos_sin_cache, module.head_size
    return ops.rotate(query, positions, angles, size), ops.rotate(key, positions, angles, size)

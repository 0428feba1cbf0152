"""LoRA on our kernels. SGLang's torch backend pins memory, and rounds differently by batch size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.backend.lora_registry import register_lora_backend
from sglang.srt.lora.layers import ParallelLMHeadWithLoRA, VocabParallelEmbeddingWithLoRA
from sglang.srt.lora.utils import generate_sequence_lengths, get_lm_head_pruned_lens
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_spec.config.declare import ConfigError
from sglang_spec.cpu import ops
from sglang_spec.cpu.tape import CAPACITY
from sglang_spec.srt.cpu.platform import LORA_BACKEND, ignore_pinning


@dataclasses.dataclass
class RowAdapters:
    rows: Tensor  # [rows, 3]: each one's slot, rank and scaling. The base model's rank is 0.


class CpuLoraBackend(BaseLoRABackend):
    name = LORA_BACKEND
    batch_info: RowAdapters
    lm_head_batch_info: RowAdapters | None
    lm_head_pass_batch_infos: list[RowAdapters] | None

    def __init__(self, server_args: Any, **slots_and_device: Any) -> None:
        super().__init__(**slots_and_device)
        self._on_tape = torch.zeros(CAPACITY, 3)  # a replay reads them where it was recorded

    def validate_lora_targets(self, base_model: torch.nn.Module, target_modules: set[str]) -> None:
        has_experts = any(isinstance(module, FusedMoE) for module in base_model.modules())
        if has_experts and {"gate_up_proj", "down_proj"} <= target_modules:
            raise ConfigError("The CPU platform of sglang-spec cannot apply adapters to experts.")
        is_split = "in_proj_qkvz" in target_modules and get_parallel().tp_size > 1
        if is_split and _is_qwen3_next(base_model):
            raise ConfigError(
                "SGLang splits Qwen3-Next's in_proj_qkvz among ranks in one order, and an adapter "
                "on it in another: use --tp-size 1."
            )

    def prepare_lora_batch(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        scalings: list[float],
        *_graphs: Any,
        **_prefill_graphs: Any,
    ) -> None:
        by_slot = np.array([range(len(lora_ranks)), lora_ranks, scalings], np.float32).T

        def rows(slots: list[int], counts: Any) -> RowAdapters:
            return RowAdapters(torch.from_numpy(by_slot[np.repeat(slots, counts)].copy()))

        self.reset_batch_state()
        self.batch_info = rows(weight_indices, generate_sequence_lengths(forward_batch).tolist())
        if len(own := self.batch_info.rows) <= CAPACITY:
            self.batch_info.rows = self._on_tape[: len(own)].copy_(own)
        # A prefill computes only some rows' logits, and may take several passes for them.
        if (counts := get_lm_head_pruned_lens(forward_batch)) is not None:
            self.lm_head_batch_info = rows(weight_indices, counts)
            passes = self._get_lm_head_pass_segments(weight_indices, counts)
            self.lm_head_pass_batch_infos = passes and [rows(*one) for one in passes]

    def forward_with_base(
        self,
        layer: Any,
        x: Tensor,
        base_fn: Callable[[], Tensor],
        lora_a: Tensor,
        lora_b: Tensor,
        offsets: Tensor,
        _offsets_on_host: Sequence[int],
        *,
        all_reduce: Callable[[Tensor], Tensor] | None = None,
        pruned_batch_info: RowAdapters | None = None,
        **_kind: Any,
    ) -> Tensor:
        y, adapters = base_fn(), (pruned_batch_info or self.batch_info).rows
        if isinstance(layer, VocabParallelEmbeddingWithLoRA):
            low = lora_a[adapters[:, 0].long(), :, x.clamp(max=lora_a.shape[2] - 1)]
            ops.add_adapters(y, low, None, lora_b, offsets, adapters)
        else:
            ops.add_adapters(y, x, lora_a, lora_b, offsets, adapters)
        return all_reduce(y) if all_reduce else y


class _Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def wrap_layers(original: Callable[..., None], runner: Any) -> None:
    register_lora_backend(LORA_BACKEND)(lambda: CpuLoraBackend)
    ignore_pinning()
    if _is_qwen3_next(runner.model):
        from sglang.srt.models.qwen3_5 import Qwen3_5ForCausalLM

        # SGLang would guess the sizes of its layers, and miss its queries' gates.
        sizes = Qwen3_5ForCausalLM.get_hidden_dim
        runner.model.get_hidden_dim = functools.partial(sizes, runner.model)
    with _Unpinned():
        original(runner)
    for adapter in runner.lora_manager.lora_refs.values():
        if misfit := _misfit(runner.lora_manager, adapter):
            raise ConfigError(misfit)
    for head in runner.model.modules():
        if isinstance(head, ParallelLMHeadWithLoRA):
            packed = (w for w in runner.model.packed_weights if w.tensor is head.weight)
            head.forward = functools.partial(_logits, head, next(packed, ops.Weight(head.weight)))


def load_if_it_fits(original: Callable[..., Any], manager: Any, adapter: Any, *args: Any) -> Any:
    result = original(manager, adapter, *args)
    if result.success and (misfit := _misfit(manager, adapter)):
        manager.unload_lora_adapter(adapter)
        return manager.create_lora_update_result(success=False, error_message=misfit)
    return result


def _misfit(manager: Any, adapter: Any) -> str | None:
    """Copies it to the layers' buffers, as its first request would. Each batch fetches its own."""
    try:
        manager.fetch_new_loras({adapter.lora_id})
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"SGLang cannot apply the adapter {adapter.lora_name} to this model: {error}"
    return None


def _is_qwen3_next(model: Any) -> bool:
    return type(model).__name__ == "Qwen3NextForCausalLM"


def _logits(head: Any, weight: ops.Weight, x: Tensor) -> Tensor:
    """SGLang's wrapper would multiply by the weight itself, which our kernels have reordered."""
    logits = ops.linear(x, weight, getattr(head, "bias", None), fp32=True)
    if not head.lora_active:
        return logits
    backend, index = head.lora_backend, head.lora_backend._lm_head_pass_idx
    passes = index is not None and backend.lm_head_pass_batch_infos
    rows = passes[index] if passes else backend.lm_head_batch_info
    buffers = head.lm_head_A_buffer, head.lm_head_B_buffer, head.output_offset, head.lora_offsets
    adapted: Tensor = backend.forward_with_base(
        head, x, lambda: logits, *buffers, pruned_batch_info=rows
    )
    return adapted

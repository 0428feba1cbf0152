"""Replaces the model's forward pass, and nothing around it."""

import importlib.util
import time
from typing import Any

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .backends import BACKENDS, CASCADE_S, graph_rows, readings
from .language import Language
from .model import Model
from .pending import Event, Pending, queue, wait_until

_MASKS = "sglang_spec.srt.drafter.masks"


class ScriptedForward:
    """Takes the host as long as a launch would. Its logits can be read once the step is over."""

    def __init__(self, model: Model) -> None:
        self._language, self._device = Language(model.seed), model.device
        self._is_small, self.backend = model.is_small, BACKENDS[model.device.backend]
        # Another checkout may lack them. `test_budgets.py` shows that they read nothing.
        self._has_own_plans = model.is_small and bool(importlib.util.find_spec(_MASKS))

    def forward(
        self,
        _original: object,
        _model: object,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        batch: Any,
        *_args: object,
        **_kwargs: object,
    ) -> Any:
        # SGLang is half imported when a plugin loads.
        from sglang.srt.layers.logits_processor import LogitsProcessorOutput

        mode, device, launch_s = batch.forward_mode, self._device, self._device.launch_s
        is_cascade = not self._is_small and 1 < self.backend.tree_width <= self._width(batch)
        is_cascade = is_cascade and bool(batch.spec_info.custom_mask.numel())
        if is_cascade:  # its graph is loaded only now, with some thirty small kernels
            launch_s += 2 * device.mask_s
        elif mode.is_target_verify() and (self._is_small or self.backend.tree_width == 1):
            launch_s += device.mask_s
            if not self._has_own_plans:  # FlashInfer's plan for a mask reads the device
                wait_until(Pending.queue_ends_at)
        is_prefill = mode.is_extend() and not mode.is_target_verify()
        # The device works on a prefill's first layers while the host launches the others.
        launched_at = time.perf_counter() + launch_s
        returns_at = launched_at + is_prefill * device.prefill_s
        # A device reads its own results without the host's waiting for them.
        with torch._C.DisableTorchFunctionSubclass():
            tokens, places, lengths = input_ids.numpy(), positions.numpy(), batch.seq_lens.numpy()
            rows, keys = len(tokens), lengths
            if is_prefill:
                ends = batch.extend_seq_lens.numpy().cumsum()
                tokens, places = tokens[ends - 1], places[ends - 1]
            else:
                rows = graph_rows(len(lengths), self._width(batch))
            if mode.is_target_verify() and not self._is_small:
                keys = lengths * readings(batch.spec_info.counts)
        logits = torch.from_numpy(self._logits(tokens, places))
        step_s = device.step_s(rows, int(keys.sum())) + is_cascade * device.scale * CASCADE_S
        Pending.queue_ends_at = (
            max(time.perf_counter(), launched_at, Pending.queue_ends_at) + step_s
        )
        while time.perf_counter() < returns_at:  # so the script's own time is part of the launch
            pass
        queue(logits)
        return LogitsProcessorOutput(next_token_logits=logits)

    def _width(self, batch: Any) -> int:
        """A target pads its own steps. A drafter on a CPU does not, but its graphs would."""
        if not batch.forward_mode.is_target_verify():
            return 1
        if self._is_small:
            return 2 ** (batch.spec_info.draft_token_num - 1).bit_length()
        return len(batch.input_ids) // batch.batch_size

    def _logits(self, tokens: np.ndarray, places: np.ndarray) -> np.ndarray:
        if self._is_small:
            return self._language.guess(tokens, places)
        return self._language.target_logits[tokens]


def _plan_on_device(original: Any, backend: Any, batch: Any) -> None:
    """A GPU's backend plans from the device's lengths without reading them. The CPU's reads."""
    with torch._C.DisableTorchFunctionSubclass():
        original(backend, batch)


def install(model: Model) -> None:
    # The CPU platform keeps the overlap scheduler by itself, under SGLANG_SPEC_CPU_AS_GPU.
    scripted, torch.cpu.Event = ScriptedForward(model), Event
    path = "sglang.srt.models.qwen3.Qwen3ForCausalLM.forward"
    HookRegistry.register(path, scripted.forward, HookType.AROUND)
    path = "sglang_spec.srt.target.runner.abilities_of"
    HookRegistry.register(path, scripted.backend.restrict, HookType.AROUND)
    path = "sglang_spec.srt.cpu.attention.CpuAttention.init_forward_metadata"
    HookRegistry.register(path, _plan_on_device, HookType.AROUND)

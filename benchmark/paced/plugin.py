"""An SGLang plugin that replaces the model's forward pass, and nothing around it."""

import os
import time
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .backends import BACKENDS
from .language import FIRST_WORD, VOCABULARY, Language
from .model import MODEL_VARIABLE, Model
from .pending import Pending


class ScriptedForward:
    """Returns logits at once. They can be read when the device would have finished them."""

    def __init__(self, model: Model) -> None:
        language, self._device = Language(model.seed), model.device
        self._logits = language.drafter_logits if model.is_small else language.target_logits
        self.backend, self._free_at = BACKENDS[model.device.backend], 0.0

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

        mode = batch.forward_mode
        # A device reads its own results without the host's waiting for them.
        with torch._C.DisableTorchFunctionSubclass():
            tokens, places, lengths = input_ids.numpy(), positions.numpy(), batch.seq_lens.numpy()
            is_prefill = mode.is_extend() and not mode.is_target_verify()
            rows = len(tokens) if is_prefill else self.backend.rows(len(tokens), len(lengths))
            step_s = self._device.step_s(rows, len(lengths), int(lengths.sum()))
            self._free_at = max(time.perf_counter(), self._free_at) + step_s
            if is_prefill:
                ends = batch.extend_seq_lens.numpy().cumsum()
                tokens, places = tokens[ends - 1], places[ends - 1]
        logits = torch.from_numpy(self._logits(tokens, places)).as_subclass(Pending)
        logits.ready_at = self._free_at
        return LogitsProcessorOutput(next_token_logits=logits)


def remember_noise(original: Any, memory: Any, row: int, answer: Any, setting: str) -> None:
    """The scripted texts run together, so real answers would flatter the memory. It gets noise
    instead, and at first as much as it holds. It then has all of its costs and none of its gains.
    """
    count = len(answer) if len(memory.corpus) or setting == "off" else memory.corpus.capacity
    original(memory, row, np.random.default_rng().integers(FIRST_WORD, VOCABULARY, count), setting)
    for _ in range((count - len(answer)) // 1024):
        memory.corpus.index(1024)


def load() -> None:
    # The CPU platform keeps the overlap scheduler by itself, under SGLANG_SPEC_CPU_AS_GPU.
    model = ScriptedForward(msgspec.json.decode(os.environ[MODEL_VARIABLE], type=Model))
    path = "sglang.srt.models.llama.LlamaForCausalLM.forward"
    HookRegistry.register(path, model.forward, HookType.AROUND)
    path = "sglang_spec.policy.target.memory.Memory.remember"
    HookRegistry.register(path, remember_noise, HookType.AROUND)
    if model.backend.has_graphs:
        path = "sglang_spec.srt.target.runner.abilities_of"
        HookRegistry.register(path, model.backend.restrict, HookType.AROUND)

"""Hands the target's hidden states to whatever keeps them by KV slot.

What is kept by slot follows the KV through the prefix cache and through chunked prefill.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode

from sglang_spec.config.declare import ConfigError
from sglang_spec.protocol.arrays import ragged
from sglang_spec.srt.target.runner import Loaded
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import is_asynchronous, upload


class Sink(Protocol):
    def write(
        self, slots: torch.Tensor, positions: torch.Tensor, output: Any, rows: torch.Tensor
    ) -> None:
        """The `rows` of the logits processor's `output` are now the tokens in those slots."""


class HiddenStateCapture:
    def __init__(self, runner: Any, layers: Sequence[int]) -> None:
        """Call before graphs are captured."""
        self.sinks: list[Sink] = []
        if not layers:
            return
        name, count = runner.model_config.model_path, runner.model_config.num_hidden_layers
        if not hasattr(runner.model, "set_dflash_layers_to_capture"):
            raise ConfigError(f"SGLang cannot capture the hidden states of {name}.")
        if max(layers) > count - 2:
            raise ConfigError(f"SGLang can capture layers up to {count - 2} of {name}.")
        runner.model.set_dflash_layers_to_capture(list(layers))

    def after_prefill(self, batch: Any, output: Any) -> None:
        if self.sinks:
            owners, places = ragged(np.array(batch.extend_lens))
            positions = np.array(batch.prefix_lens)[owners] + places
            where, rows = upload((positions, np.arange(len(owners))), batch.device)
            self.write(batch, where, rows, output)

    def after_verify(self, batch: Any, loaded: Loaded, accepted: Accepted, output: Any) -> None:
        """Call once the accepted paths stand at the ends of their requests' cached texts."""
        if not self.sinks:
            return
        most = torch.arange(accepted.rows.shape[1], device=accepted.rows.device)
        kept = (most < accepted.counts[:, None]).flatten()
        rows, slots = accepted.rows.flatten(), batch.out_cache_loc[accepted.places].flatten() * kept
        if not is_asynchronous(slots.device):  # elsewhere the others go to slot 0, which is spare
            rows, slots = rows[kept], slots[kept]
        for sink in self.sinks:
            sink.write(slots, loaded.positions[rows], output, rows)

    def write(self, batch: Any, positions: torch.Tensor, rows: torch.Tensor, output: Any) -> None:
        """For rows whose KV stays where the step has put it."""
        for sink in self.sinks if len(rows) else ():
            sink.write(batch.out_cache_loc[rows].long(), positions, output, rows)


def capture_every_token(_original: Callable[[], Any]) -> Any:
    return CaptureHiddenMode.FULL

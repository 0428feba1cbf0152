"""Hands the target's hidden states to whatever keeps them by KV slot.

What is kept by slot follows the KV through the prefix cache and through chunked prefill.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode

from sglang_spec.config.declare import ConfigError
from sglang_spec.srt.target.inputs import upload
from sglang_spec.verify.layout import Layout


class Sink(Protocol):
    def write(
        self, slots: torch.Tensor, positions: torch.Tensor, output: Any, rows: torch.Tensor
    ) -> None:
        """The `rows` of the logits processor's `output` are now the tokens in those slots."""


class Tap:
    def __init__(self, runner: Any, layers: Sequence[int]) -> None:
        """Call before graphs are captured."""
        self._runner = runner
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
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            rows = range(sum(batch.extend_lens))
            self._write(
                batch, [range(start, start + count) for start, count in spans], rows, output
            )

    def after_verify(self, batch: Any, layout: Layout, paths: list[list[int]], output: Any) -> None:
        """Call once the accepted paths stand at the ends of their requests' cached texts."""
        if self.sinks:
            starts = batch.spec_info.layout.starts  # the hidden states keep their padding
            rows = [start + row for start, path in zip(starts, paths, strict=True) for row in path]
            spans = zip(layout.contexts, paths, strict=True)
            self._write(batch, [range(n, n + len(path)) for n, path in spans], rows, output)

    def _write(self, batch: Any, spans: list[range], rows: Sequence[int], output: Any) -> None:
        if not rows:
            return
        owners = [owner for owner, span in enumerate(spans) for _ in span]
        places = [position for span in spans for position in span]
        who, positions, chosen = upload([owners, places, rows], batch.device)
        slots = self._runner.req_to_token_pool.req_to_token[batch.req_pool_indices[who], positions]
        for sink in self.sinks:
            sink.write(slots.long(), positions, output, chosen)


def capture_every_token(_original: Callable[[], Any]) -> Any:
    return CaptureHiddenMode.FULL

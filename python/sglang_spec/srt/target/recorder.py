"""Writes the hidden states of finished requests to disk, as training data for a DSpark head."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from sglang_spec.dspark.features import SUFFIX, Sample

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, runner: Any, folder: str, layers: int) -> None:
        self._table, self._folder = runner.req_to_token_pool.req_to_token, Path(folder)
        slots, width = (
            runner.max_total_num_tokens + runner.page_size,
            runner.model_config.hidden_size,
        )
        self._features = torch.empty(slots, layers * width, dtype=torch.bfloat16, device="cpu")
        self._final = torch.empty(slots, width, dtype=torch.bfloat16, device="cpu")
        runner.model.logits_processor.keep_last_hidden_states = True

    def write(
        self, slots: torch.Tensor, _positions: torch.Tensor, output: Any, rows: torch.Tensor
    ) -> None:
        slots = slots.cpu()
        self._features[slots] = output.hidden_states[rows].to("cpu", torch.bfloat16)
        self._final[slots] = output.last_hidden_states[rows].to("cpu", torch.bfloat16)

    def save(self, req: Any) -> None:
        """Call when it has ended. A request's id names its file, if it is a number."""
        if not re.fullmatch(r"[0-9]{1,12}", req.rid):
            return
        tokens = torch.tensor([*req.origin_input_ids, *req.output_ids])
        slots = self._table[req.kv.req_pool_idx, : len(tokens) - 1].long().cpu()
        prompt_length = torch.tensor(len(req.origin_input_ids))
        sample = Sample(tokens, prompt_length, self._features[slots], self._final[slots])
        try:
            sample.save(self._folder / f"{req.rid}{SUFFIX}")
        except (OSError, SafetensorError) as error:
            logger.warning("sglang-spec: cannot record a request's hidden states: %s", error)

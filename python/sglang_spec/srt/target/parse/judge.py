"""Runs one piece of a draft through the target, and keeps the KV of what passed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.utils.common import ceil_align

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.parse.prefixes import Piece
from sglang_spec.srt.releases.current import require_mlp_sync
from sglang_spec.srt.step.batches import part_of, to_forward
from sglang_spec.srt.target import kv
from sglang_spec.srt.target.hidden_states import HiddenStateCapture
from sglang_spec.srt.target.runner import VerifyRunner
from sglang_spec.verify import judging


class Judge:
    def __init__(
        self,
        runner: Any,
        verify: VerifyRunner,
        hidden_states: HiddenStateCapture,
        suffix: judging.Suffix,
    ) -> None:
        if not verify.takes_trees or verify.tree_width > 1:
            raise ConfigError(
                "PARSE needs a custom mask of any size: use --attention-backend flashinfer, and a "
                "model with neither latent attention nor sliding windows."
            )
        if require_mlp_sync():
            raise ConfigError("PARSE cannot go with DP attention or an all-to-all MoE backend.")
        self._runner, self._verify, self._suffix = runner, verify, suffix
        self._hidden_states = hidden_states

    def room(self, batch: Any, req: Any, start: int) -> int:
        """How many rows can follow the first `start`, leaving the others KV for their round."""
        allocator, page = batch.token_to_kv_pool_allocator, self._runner.page_size
        free = allocator.available_size() + batch.tree_cache.evictable_size()
        free = max(0, free // page - 2 * (page > 1)) * page
        table = batch.req_to_token_pool.req_to_token.shape[1] // page * page
        limit = min(req.kv.kv_allocated_len + free, table, self._runner.model_config.context_len)
        return int(limit - start - 2)  # `run` takes up to two more

    def run(self, batch: Any, index: int, piece: Piece) -> tuple[list[float], list[float]]:
        own, part = batch.reqs[index].kv, part_of(batch, [index])
        layout, read = judging.layout_of(piece, self._suffix.tokens, piece.start)
        if layout.width in (1, self._verify.width):  # a captured graph would take the step
            layout = dataclasses.replace(layout.padded(layout.width + 1), counts=layout.counts + 1)
        end = ceil_align(int(layout.contexts[0]) + layout.width + 1, self._runner.page_size)
        held = np.array([own.kv_allocated_len])
        kv.grow(part, held, allocated := np.maximum(held, end))
        loaded = self._verify.load(part, layout, allocated, eager=True)
        with self._logits_of(torch.tensor(read, device=batch.device)):
            output = self._runner.forward(to_forward(part, self._runner)).logits_output
        chain = torch.arange(len(piece.chain), device=batch.device)
        self._hidden_states.write(part, loaded.positions[chain], chain, output)
        return judging.scores_in(output.next_token_logits, piece, self._suffix.verdicts)

    def keep(self, batch: Any, index: int, context: int) -> None:
        """The chain's KV stands where the text's belongs. One slot stays for the next step."""
        own = batch.reqs[index].kv
        kept = ceil_align(context + 1, self._runner.page_size)
        if kept < own.kv_allocated_len:
            batch.tree_cache.free_kv_row(own, [(kept, own.kv_allocated_len)])
            own.kv_allocated_len = kept

    @contextlib.contextmanager
    def _logits_of(self, rows: torch.Tensor) -> Iterator[None]:
        """A verify step makes logits for every row, but most of a suffix's are never read."""

        def select(_module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            metadata = LogitsMetadata.from_forward_batch(args[3])
            metadata.draft_extend_select_index = rows
            return (*args[:3], metadata, *args[4:])

        with self._runner.model.logits_processor.register_forward_pre_hook(select):
            yield

"""Runs one piece of a draft through the target, and keeps the KV of what passed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.utils.common import ceil_align, require_mlp_sync

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.prefixes import Piece
from sglang_spec.srt.batches import part_of, to_forward
from sglang_spec.srt.cpu.platform import ATTENTION_BACKEND
from sglang_spec.srt.target.backends import verify_backend
from sglang_spec.srt.target.step import Step
from sglang_spec.srt.target.tap import Tap
from sglang_spec.verify import judging
from sglang_spec.verify.layout import Layout


class Judge:
    def __init__(self, runner: Any, step: Step, tap: Tap, suffix: judging.Suffix) -> None:
        if not step.takes_trees or verify_backend(runner) not in (ATTENTION_BACKEND, "flashinfer"):
            raise ConfigError(
                "PARSE needs a custom mask of any size: use --attention-backend flashinfer, and a "
                "model with neither latent attention nor sliding windows."
            )
        if require_mlp_sync():
            raise ConfigError("PARSE cannot go with DP attention or an all-to-all MoE backend.")
        self._runner, self._step, self._tap, self._suffix = runner, step, tap, suffix

    def room(self, batch: Any, req: Any, start: int) -> int:
        """How many rows can follow the first `start`, leaving the others KV for their round."""
        allocator, page = batch.token_to_kv_pool_allocator, self._runner.page_size
        free = allocator.available_size() + batch.tree_cache.evictable_size()
        free = max(0, free // page - 2 * (page > 1)) * page
        table = batch.req_to_token_pool.req_to_token.shape[1] // page * page
        limit = min(req.kv.kv_allocated_len + free, table, self._runner.model_config.context_len)
        return int(limit - req.kv.kv_committed_len - start - 1)  # `run` may add a row

    def run(self, batch: Any, index: int, piece: Piece) -> tuple[list[float], list[float]]:
        rows, read = judging.rows_of(piece, self._suffix.tokens)
        if len(rows.tokens) == self._step.width:
            rows = rows.padded(self._step.width + 1)  # or a captured graph would take the step
        context = batch.reqs[index].kv.kv_committed_len + piece.start
        layout, part = Layout([rows], [context]), part_of(batch, [index])
        part.seq_lens_cpu = torch.tensor([context])
        part.seq_lens = part.seq_lens_cpu.to(batch.device)
        self._step.allocate(part, layout)
        self._step.load(part, layout, eager=True)
        with self._logits_of(torch.tensor(read, device=batch.device)):
            output = self._runner.forward(to_forward(part, self._runner)).logits_output
        self._tap.after_verify(part, layout, [list(range(len(piece.chain)))], output)
        return judging.scores_in(output.next_token_logits, piece, self._suffix.verdicts)

    def keep(self, batch: Any, index: int, count: int) -> None:
        """The chain's KV stands where the text's belongs, so only the rest needs freeing."""
        kv = batch.reqs[index].kv
        batch.seq_lens_cpu[index] = batch.seq_lens[index] = kv.kv_committed_len + count
        kept = ceil_align(kv.kv_committed_len + count, self._runner.page_size)
        if kept < kv.kv_allocated_len:
            batch.tree_cache.free_kv_row(kv, [(kept, kv.kv_allocated_len)])
            kv.kv_allocated_len = kept

    @contextlib.contextmanager
    def _logits_of(self, rows: torch.Tensor) -> Iterator[None]:
        """A verify step makes logits for every row, but most of a suffix's are never read."""

        def select(_module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            metadata = LogitsMetadata.from_forward_batch(args[3])
            metadata.draft_extend_select_index = rows
            return (*args[:3], metadata, *args[4:])

        with self._runner.model.logits_processor.register_forward_pre_hook(select):
            yield

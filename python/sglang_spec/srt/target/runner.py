"""Runs a verify step on SGLang's model runner. Only this file knows of its padding."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_spec

from sglang_spec.policy.cost import padded_widths, reach_of
from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.models import has_extra_inputs, is_recurrent
from sglang_spec.srt.releases.current import require_mlp_sync
from sglang_spec.srt.step import plans
from sglang_spec.srt.step.batches import bare_batch, set_lengths, to_forward
from sglang_spec.srt.step.buffers import step_graphs
from sglang_spec.srt.step.graphs import most_verify_rows
from sglang_spec.srt.step.inputs import VerifyInput, no_rows
from sglang_spec.srt.target.backends import abilities_of
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import is_asynchronous, send, upload
from sglang_spec.verify.layout import Layout

_KV_MOVE_CHUNK = 256  # the most slots that SGLang moves in one launch
CASCADE_TOPK = 2  # FlashAttention's backend takes trees with any `topk` above 1


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A layout as it stands in a step."""

    layout: Layout
    counts: Array  # of each request's rows, with spare ones
    owners: torch.Tensor  # [rows of the step], like `positions`
    positions: torch.Tensor
    width: int  # that the step runs at

    @functools.cached_property
    def rows(self) -> Array:
        """[requests, layout.width]: of the step."""
        rows: Array = (self.counts.cumsum() - self.counts)[:, None] + np.arange(self.layout.width)
        return rows


def slots_at(batch: Any, cells: tuple[torch.Tensor, ...], ends: torch.Tensor | None) -> Any:
    """Of rows and columns of the request table. From the columns `ends` on, a request has no KV.

    Spare rows there write theirs to slot 0, which no request has.
    """
    table = batch.req_to_token_pool.req_to_token
    slots = table[cells]
    if ends is not None:
        table[cells] = slots = slots * (cells[1] < ends)
    return slots.long()


class VerifyRunner:
    """In order: `load`, the forward pass inside `graphs`, `keep`."""

    def __init__(self, runner: Any) -> None:
        self.model_runner, self._abilities = runner, abilities_of(runner)
        self._graphs = step_graphs(runner)
        self.width: int = get_spec().speculative_num_draft_tokens
        self.takes_trees, self.tree_width = self._abilities.trees, self._abilities.tree_width
        if self.is_cascade(self.width):  # SGLang captures this width itself, after this
            runner.attn_backend.topk = CASCADE_TOPK
        # Ranks that exchange tokens in each layer must all take the same kind of step.
        self.may_differ = not require_mlp_sync()
        narrower = padded_widths(self.width)[:-1] if self.may_differ else ()
        # A step's rows for each request. There are none if each may have any number.
        self.widths = () if self._abilities.ragged else (*narrower, self.width)
        self.usual_width = max(w for w in self.widths or [self.width] if not self.is_cascade(w))
        self.most_rows = most_verify_rows(runner)  # of a step that has drafts
        is_unusual = has_extra_inputs(runner) or is_recurrent(runner.model_config)
        self.can_stage = len(self.widths) > 1 and not is_unusual  # see `staging.py`
        self.takes_any_rows = not self._abilities.fixed_width
        self.reaches: dict[int, int] = {}  # by width, if steps are packed

    def is_cascade(self, width: int) -> bool:
        return 1 < self.tree_width <= width

    def needs_mask(self, width: int) -> bool:
        return self._abilities.needs_mask or self.is_cascade(width)

    def capture(self) -> None:
        """Call once SGLang has its own graphs, which are for the full width."""
        graphs, full = self.model_runner.decode_cuda_graph_runner, self.width
        is_able = graphs and (self.tree_width > 1 or plans.can_pack(graphs.attn_backend))
        is_able = is_able or self.takes_any_rows
        if self._abilities.packs and self.can_stage and is_able:
            trees = self.takes_trees and self.tree_width == 1
            self.reaches = {
                w: w if self.is_cascade(w) else reach_of(w, full, trees=trees) for w in self.widths
            }
        if self._abilities.fixed_width and self.may_differ:
            for width in self.widths[:-1] or (1,):
                topk = CASCADE_TOPK if self.is_cascade(width) else 1
                self._graphs.add(width, self.reaches.get(width, width), topk)
        if self.takes_trees:
            self._compile_kv_moves()

    def _compile_kv_moves(self) -> None:
        """Triton would otherwise compile each variant of the kernel while requests wait.

        There is one for each power of two that holds the count, and one if 16 divides that.
        """
        spare = torch.zeros(_KV_MOVE_CHUNK, dtype=torch.int64, device=self.model_runner.device)
        for power in range(1, _KV_MOVE_CHUNK.bit_length()):
            for count in (2**power - 1, 2**power):
                self.model_runner.token_to_kv_pool.move_kv_cache(spare[:count], spare[:count])

    def graphs(self, width: int) -> contextlib.AbstractContextManager[None]:
        return self._graphs.use(width)

    def width_for(self, layout: Layout) -> int:
        return next(w for w in self.widths if w >= layout.width and self.can_mask(layout, w))

    def can_mask(self, layout: Layout, width: int) -> bool:
        return width >= self.tree_width or layout.is_chains

    def load(
        self,
        batch: Any,
        layout: Layout,
        allocated: Array,
        *,
        roots: torch.Tensor | None = None,
        eager: bool = False,
    ) -> Loaded:
        """Turns the batch into this step. The scheduler restores it afterwards.

        `allocated` is each request's KV. `roots` take the place of the layout's first tokens. An
        `eager` step is not shaped to fit a captured graph.
        """
        if layout.width == 1 and self.may_differ:
            return self._load_decode(batch, layout, roots)
        is_padded, contexts = self.widths and not eager, layout.contexts
        width = self.width_for(layout) if is_padded else self.width
        rows, counts, seen = layout.in_step(*(width, width) if is_padded else (0, layout.width))
        parts = *rows[:3], contexts[rows[2]] + rows[3], allocated[rows[2]], contexts
        tokens, positions, whose, columns, ends, lengths = upload(parts, batch.device)
        if roots is not None:
            tokens[::width] = roots
        is_short = (contexts + counts > allocated).any()
        cells = batch.req_pool_indices[whose], columns
        slots = slots_at(batch, cells, ends if is_short else None)
        inputs = tokens, positions, contexts, counts, send(seen, batch.device)
        info = VerifyInput(*inputs, masked=self.needs_mask(width))
        batch.forward_mode, batch.spec_info = ForwardMode.TARGET_VERIFY, info
        batch.input_ids, batch.out_cache_loc = info.draft_token, slots
        set_lengths(batch, contexts, lengths)
        return Loaded(layout, counts, whose, positions, width)

    def _load_decode(self, batch: Any, layout: Layout, roots: torch.Tensor | None) -> Loaded:
        """With no drafts, the step is the one that a server without speculation takes."""
        rows, contexts = np.arange(len(layout.counts)), layout.contexts
        parts = layout.tokens[:, 0], contexts, contexts + 1, rows
        tokens, positions, lengths, owners = upload(parts, batch.device)
        batch.forward_mode, batch.spec_info = ForwardMode.DECODE, None
        batch.input_ids = tokens if roots is None else roots
        table = batch.req_to_token_pool.req_to_token
        batch.out_cache_loc = table[batch.req_pool_indices, positions].long()
        set_lengths(batch, contexts + 1, lengths)
        return Loaded(layout, layout.counts, owners, positions, 1)

    def idle(self, batch: Any) -> Any:
        """With DP attention, the forward batch of a rank that has only others' tokens to serve."""
        if batch.is_extend_in_batch:
            return to_forward(batch, self.model_runner)
        batch.spec_info = no_rows(self.width, batch.device)
        forward, graphs = (
            to_forward(batch, self.model_runner),
            self.model_runner.decode_cuda_graph_runner,
        )
        if not (graphs and graphs.can_run_graph(forward)):
            # After an eager step SGLang trims the hidden states, even if there are none.
            forward.capture_hidden_mode = CaptureHiddenMode.FULL
        return forward

    def trial(self, layout: Layout, rows: torch.Tensor) -> torch.Tensor:
        """The logits of a step on these rows of the request table, for the cost profile."""
        runner = self.model_runner
        batch = bare_batch(runner, ForwardMode.DECODE, rows, layout.contexts)
        with self.graphs(self.load(batch, layout, layout.contexts + self.width).width):
            output = runner.forward(to_forward(batch, runner)).logits_output
        logits: torch.Tensor = output.next_token_logits
        return logits

    def keep(self, batch: Any, layout: Layout, accepted: Accepted) -> None:
        """Makes the KV of each accepted path the end of its request's cached text."""
        if layout.is_chains:
            return  # in a chain it is so already
        # The kernel ignores strides, so each list of slots must be contiguous.
        to, source = (batch.out_cache_loc[r].flatten() for r in (accepted.places, accepted.rows))
        if not is_asynchronous(to.device):
            to, source = to[to != source], source[to != source]
        if len(to):
            self.model_runner.token_to_kv_pool.move_kv_cache(to, source)

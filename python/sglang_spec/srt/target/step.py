"""Runs a verify step on SGLang's model runner. Only this file knows of its padding."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_for_spec_decode
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout
from sglang.srt.utils.common import ceil_align

from sglang_spec.policy.cost import CostModel, Profile
from sglang_spec.policy.padding import PaddedCost
from sglang_spec.srt.batches import to_forward
from sglang_spec.srt.target.backends import abilities_of
from sglang_spec.srt.target.inputs import VerifyInput, no_rows, upload
from sglang_spec.verify.layout import Layout


class Step:
    """In order: `allocate`, `load`, the forward pass, `unpad`, `keep`."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._abilities = runner, abilities_of(runner)
        self.width: int = get_spec().speculative_num_draft_tokens
        self.is_ragged, self.takes_trees = self._abilities.ragged, self._abilities.trees
        # Elsewhere the scheduler reserves a whole width of KV for each request.
        self._allocates = self.is_ragged and runner.device == "cpu"

    def cost(self, profile: Profile) -> CostModel:
        return CostModel(profile) if self.is_ragged else PaddedCost(profile, self.width)

    def spare_slots(self, batch: Any) -> list[int]:
        """Draft rows that each request has KV for, without any request being retracted."""
        if not self._allocates:
            return [self.width - 1] * len(batch.reqs)
        allocator, page = (
            batch.token_to_kv_pool_allocator,
            batch.token_to_kv_pool_allocator.page_size,
        )
        free = allocator.available_size() + batch.tree_cache.evictable_size()
        # SGLang's paged allocation evicts a page more for each request than it needs.
        each = max(0, free // len(batch.reqs) // page - (page > 1)) * page
        limit = batch.req_to_token_pool.req_to_token.shape[1] // page * page
        return [
            min(req.kv.kv_allocated_len + each, limit) - req.kv.kv_committed_len - 1
            for req in batch.reqs
        ]

    def allocate(self, batch: Any, layout: Layout) -> None:
        page = batch.token_to_kv_pool_allocator.page_size
        held = [req.kv.kv_allocated_len for req in batch.reqs]
        sizes = zip(held, layout.contexts, layout.counts, strict=True)
        needed = [max(has, ceil_align(context + count, page)) for has, context, count in sizes]
        if needed == held:
            return
        host = torch.tensor([held, needed], dtype=torch.int32)
        device = host.to(batch.device)
        alloc_for_spec_decode(
            batch.tree_cache,
            batch.req_to_token_pool,
            reqs=batch.reqs,
            req_pool_indices=batch.req_pool_indices,
            cur_kv_lens=device[0],
            cur_kv_lens_cpu=host[0],
            nxt_kv_lens=device[1],
            nxt_kv_lens_cpu=host[1],
            num_needed_tokens=sum(needed) - sum(held),
            batch=batch,
        )

    def load(self, batch: Any, layout: Layout, *, eager: bool = False) -> None:
        """Turns the batch into this verify step. The scheduler restores it afterwards.

        An `eager` step is not shaped to fit a captured graph.
        """
        graphs = self._runner.decode_cuda_graph_runner
        sizes = getattr(graphs, "capture_num_tokens", None)  # of graphs that take ragged chains
        compact = bool(sizes) and not eager and len(layout.counts) <= graphs.max_bs
        if not (compact or eager or self._allocates):
            layout = layout.padded(max(self.width, *layout.counts))
        info = VerifyInput(layout, batch.device, masked=self._abilities.needs_mask)
        table = batch.req_to_token_pool.req_to_token
        slots = table[batch.req_pool_indices[info.owners], info.columns].long()
        if compact:
            info.ragged_verify_layout = RaggedVerifyLayout.from_verify_lens(
                verify_lens_cpu=layout.counts, device=batch.device, grid=sizes
            )
            info.draft_token_num = info.num_tokens_per_req = self.width
            # Spare rows fill the graph, and write their KV to slot 0, which no request has.
            spare = (0, info.ragged_verify_layout.graph_num_tokens - len(slots))
            slots, info.draft_token, info.positions = (
                torch.nn.functional.pad(part, spare)
                for part in (slots, info.draft_token, info.positions)
            )
        batch.forward_mode, batch.spec_info = ForwardMode.TARGET_VERIFY, info
        batch.input_ids, batch.out_cache_loc = info.draft_token, slots
        batch.seq_lens_sum = sum(layout.contexts)

    def unpad(self, batch: Any, layout: Layout, output: Any) -> None:
        """Leaves only the layout's own rows in the logits, the positions and the slots."""
        info = batch.spec_info
        if len(output.next_token_logits) > sum(layout.counts):
            (rows,) = upload([layout.rows_in(info.layout)], batch.device)
            output.next_token_logits = output.next_token_logits[rows]
            info.positions, info.owners = info.positions[rows], info.owners[rows]
            batch.out_cache_loc = batch.out_cache_loc[rows]

    def idle(self, batch: Any) -> Any:
        """With DP attention, the forward batch of a rank that has only others' tokens to serve."""
        if batch.is_extend_in_batch:
            return to_forward(batch, self._runner)
        batch.spec_info = no_rows(self.width, batch.device)
        forward, graphs = to_forward(batch, self._runner), self._runner.decode_cuda_graph_runner
        if not (graphs and graphs.can_run_graph(forward)):
            # After an eager step SGLang trims the hidden states, even if there are none.
            forward.capture_hidden_mode = CaptureHiddenMode.FULL
        return forward

    def keep(self, batch: Any, layout: Layout, paths: list[list[int]]) -> None:
        """Makes the KV of each accepted path the end of its request's cached text."""
        moves = [
            (start + place, start + row)
            for start, path in zip(layout.starts, paths, strict=True)
            for place, row in enumerate(path)
            if place != row
        ]
        if moves and batch.out_cache_loc.is_cpu and self._runner.page_size == 1:
            self._swap_slots(batch, layout, moves)
        elif moves:
            # The kernel ignores strides, so each list of slots must be contiguous.
            to, source = upload(list(zip(*moves, strict=True)), batch.device)
            slots = batch.out_cache_loc
            self._runner.token_to_kv_pool.move_kv_cache(slots[to], slots[source])
        # In place, because the scheduler would read new lengths back from the device.
        lengths = [n + len(path) for n, path in zip(layout.contexts, paths, strict=True)]
        batch.seq_lens_cpu.copy_(host := torch.tensor(lengths))
        batch.seq_lens.copy_(host, non_blocking=True)

    def _swap_slots(self, batch: Any, layout: Layout, moves: list[tuple[int, int]]) -> None:
        """Where any slot may hold any position, the table can change instead of the KV."""
        slots = batch.out_cache_loc.tolist()
        for to, source in moves:
            slots[to], slots[source] = slots[source], slots[to]
        rows = batch.req_pool_indices.numpy()[layout.owners()]
        batch.req_to_token_pool.req_to_token.numpy()[rows, layout.columns()] = slots

"""A verify step that is set up before its drafts are chosen, while the last step still runs.

Setting a step up takes the host several milliseconds, for which the device would stand idle. Most
of that needs only the step's width and the requests' lengths, and the device has those first.

A graph has a fixed number of rows, but only attention cares whose they are. So where the backend
allows it, a step is *packed*: requests with long, likely drafts get the rows that others leave.
"""

import functools
from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_spec.srt.step import plans
from sglang_spec.srt.step.batches import set_lengths, to_forward
from sglang_spec.srt.step.inputs import VerifyInput
from sglang_spec.srt.target.results import Progress
from sglang_spec.srt.target.runner import Loaded, VerifyRunner, slots_at
from sglang_spec.verify.device import send, upload
from sglang_spec.verify.layout import Layout


@functools.cache
def _constants(count: int, device: str) -> list[torch.Tensor]:
    """The numbers below `count`, and as many zeros."""
    return upload((np.arange(count), np.zeros(count)), device)


class StagedStep:
    """If its width turns out to be the wrong one, the batch can still be loaded as any other."""

    def __init__(self, verify: VerifyRunner, batch: Any, progress: Progress, width: int) -> None:
        self._verify, self._batch, self._progress, self.width = verify, batch, progress, width
        runner, counts = verify.model_runner, np.full(len(progress.allocated), width)
        contexts, longest = progress.contexts_ahead(batch.device)
        longest = np.minimum(longest, batch.req_to_token_pool.req_to_token.shape[1] - width)
        self.reach = verify.reaches.get(width, width)
        if longest.max() + self.reach > runner.model_config.context_len:
            self.reach = width  # a backend's tables end there
        columns = contexts[:, None] + _constants(self.reach, batch.device)[0]
        is_short = (longest + self.reach > progress.allocated).any()
        ends = send(progress.allocated[:, None], batch.device) if is_short else None
        self._slots = slots_at(batch, (batch.req_pool_indices[:, None], columns), ends)
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.out_cache_loc = self._slots[:, :width].flatten()
        # The positions are right for chains, and a backend that takes trees plans without them.
        positions = columns[:, :width].flatten()
        batch.input_ids = _constants(len(positions), batch.device)[1]
        inputs = batch.input_ids, positions, longest, counts
        batch.spec_info = VerifyInput(*inputs, seen=positions[:0], masked=False)
        set_lengths(batch, longest, contexts)
        self._unfinished: list[plans.Finish] = []
        with verify.graphs(width):
            self.forward, self._graphs = to_forward(batch, runner), runner.decode_cuda_graph_runner
            if self._can_load_graph():
                # The backend then lists the KV slots of all rows that a request may come to have.
                more = self.reach - width
                set_lengths(self.forward, longest + more, contexts + more)
                self._unfinished = plans.load_ahead(self._graphs, self.forward)
            elif not verify.takes_any_rows:
                self.reach = width

    def _can_load_graph(self) -> bool:
        """Other backends plan from the mask, or from the host's lengths, and so only at launch."""
        if not (self._graphs and self._graphs.can_run_graph(self.forward)):
            return False
        backend = self._graphs.attn_backend
        needs_host = backend.needs_cpu_seq_lens or self._verify.needs_mask(self.width)
        return plans.can_pack(backend) or not needs_host

    def for_layout(self, layout: Layout) -> "StagedStep":
        """This one, unless it is too narrow for a tree, or cannot be packed after all."""
        if layout.width <= self.reach and self._verify.can_mask(layout, self.width):
            return self
        return StagedStep(self._verify, self._batch, self._progress, self._verify.width_for(layout))

    def fill(self, layout: Layout) -> Loaded:
        """Then `forward` is ready to run. The layout must be within this step's rows and reach."""
        batch, forward, contexts = self._batch, self.forward, layout.contexts
        rows, counts, seen = layout.in_step(self.width, self.reach)
        is_planned = not forward.needs_forward_metadata_init()
        rows[3] += self.reach * rows[2]  # each row's place among the slots
        inputs, *mask = upload([rows] if is_planned else [rows, seen], batch.device)
        forward.input_ids, forward.positions, owners, places = inputs.unbind()
        batch.input_ids = forward.input_ids
        if self.reach > self.width:
            batch.out_cache_loc = forward.out_cache_loc = self._slots.take(places)
        if not is_planned:
            parts = forward.input_ids, forward.positions, contexts, counts, mask[0].bool()
            forward.spec_info = VerifyInput(*parts, masked=self._verify.needs_mask(self.width))
            set_lengths(forward, contexts, forward.seq_lens)
        elif self.reach > self.width:
            self._graphs.buffers.out_cache_loc[: len(owners)] = forward.out_cache_loc
        for finish in self._unfinished:
            finish(plans.StepRows(contexts, counts, seen, self._graphs.seq_len_fill_value))
        return Loaded(layout, counts, owners, forward.positions, self.width)

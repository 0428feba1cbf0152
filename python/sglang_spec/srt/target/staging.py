"""A verify step that is set up before its drafts are chosen, while the last step still runs.

Setting a step up takes the host several milliseconds, for which the device would stand idle. Most
of that needs only the step's width and the requests' lengths, and the device has those first.
"""

from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_spec.srt.step import plans
from sglang_spec.srt.step.batches import set_lengths, to_forward
from sglang_spec.srt.step.inputs import VerifyInput
from sglang_spec.srt.target.results import Progress
from sglang_spec.srt.target.runner import Loaded, VerifyRunner
from sglang_spec.verify.device import send, upload
from sglang_spec.verify.layout import Layout


class StagedStep:
    """If its width turns out to be the wrong one, the batch can still be loaded as any other."""

    def __init__(self, verify: VerifyRunner, batch: Any, progress: Progress, width: int) -> None:
        self._verify, self._batch, self.width = verify, batch, width
        self._counts = np.full(len(progress.allocated), width)
        self._rows = np.arange(self._counts.sum()).reshape(-1, width)
        contexts, longest = progress.contexts_ahead(batch.device)
        parts = self._rows.ravel() // width, self._rows[0], progress.allocated[:, None]
        self._owners, own, allocated = upload(parts, batch.device)
        table = batch.req_to_token_pool.req_to_token
        longest = np.minimum(longest, table.shape[1] - width)
        cells = batch.req_pool_indices[:, None], contexts[:, None] + own
        slots = table[cells]
        if (longest + width > progress.allocated).any():
            # Spare rows write their KV to slot 0, which no request has.
            table[cells] = slots = slots * (cells[1] < allocated)
        batch.forward_mode, batch.out_cache_loc = ForwardMode.TARGET_VERIFY, slots.flatten().long()
        # The positions are right for chains, and a backend that takes trees plans without them.
        batch.input_ids, positions = torch.zeros_like(self._owners), cells[1].flatten()
        inputs = batch.input_ids, positions, longest, self._counts
        batch.spec_info = VerifyInput(*inputs, seen=positions[:0], masked=False)
        set_lengths(batch, longest, contexts)
        self._unfinished: list[plans.Finish] = []
        with verify.graphs(width):
            self.forward = to_forward(batch, verify.model_runner)
            self._load_graph(verify.model_runner.decode_cuda_graph_runner)

    def _load_graph(self, graphs: Any) -> None:
        """Other backends plan from the mask, or from the host's lengths, and so only at launch."""
        if graphs and graphs.can_run_graph(self.forward):
            backend = graphs.attn_backend
            needs_host = backend.needs_cpu_seq_lens or self._verify.needs_mask
            if plans.can_defer(backend) or not needs_host:
                with plans.deferred() as self._unfinished:
                    graphs.load_batch(self.forward)
                self.forward.mark_forward_metadata_ready()
                self._spare_context: int = graphs.seq_len_fill_value

    def fill(self, layout: Layout) -> Loaded:
        """Then `forward` is ready to run. The layout has this step's width."""
        batch, forward, contexts = self._batch, self.forward, layout.contexts
        parts = (layout.tokens * layout.real).ravel(), (contexts[:, None] + layout.depths).ravel()
        forward.input_ids, forward.positions = upload(parts, batch.device)
        batch.input_ids = forward.input_ids
        for finish in self._unfinished:
            finish(contexts, layout.seen, self._spare_context)
        if forward.needs_forward_metadata_init():
            inputs = forward.input_ids, forward.positions, contexts, self._counts
            seen, masked = send(layout.seen, batch.device), self._verify.needs_mask
            forward.spec_info = VerifyInput(*inputs, seen, masked=masked)
            set_lengths(forward, contexts, forward.seq_lens)
        return Loaded(layout, self._rows, self._owners, forward.positions, self.width)

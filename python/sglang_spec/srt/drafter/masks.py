"""Runs masked draft steps, in which all rows of a request read its text's KV together.

To SGLang such a step is a verify of NGRAM's. It has no more rows than the users' largest step, so
its graphs share their logits. On a GPU they run on FlashInfer, also if the users' run on `fa3`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from sglang_spec.policy.drafter.steps import MASKED_WIDTHS, MOST_ROWS, Step
from sglang_spec.srt.cpu.platform import ATTENTION_BACKEND
from sglang_spec.srt.models import has_extra_inputs
from sglang_spec.srt.releases.current import require_mlp_sync
from sglang_spec.srt.step import plans
from sglang_spec.srt.step.batches import bare_batch, to_forward
from sglang_spec.srt.step.buffers import step_graphs
from sglang_spec.srt.step.inputs import VerifyInput
from sglang_spec.verify.device import is_asynchronous, send

_BACKEND = "flashinfer"  # the one whose mask covers cached tokens too
_HEAD_SIZES = 64, 128, 256  # that it has kernels for


def _takes_masks(runner: Any) -> bool:
    """Latent attention ignores a mask, and a sliding window would count a tree's nodes as text."""
    is_unusual = runner.use_mla_backend or runner.sliding_window_size or has_extra_inputs(runner)
    if is_unusual or require_mlp_sync() or not is_asynchronous(runner.device):
        return False  # and a CPU pays in full for each spare row
    backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
    has_graphs = runner.decode_cuda_graph_runner and not get_exec().graph.disable_cuda_graph_padding
    is_beside = backends <= {"fa3", _BACKEND} and runner.model_config.head_dim in _HEAD_SIZES
    return backends == {ATTENTION_BACKEND} or bool(has_graphs and is_beside)


class MaskedSteps:
    def __init__(self, runner: Any) -> None:
        self._runner, self._graphs = runner, step_graphs(runner)
        self.widths: dict[int, int] = {}  # each with its most requests
        stock = runner.decode_cuda_graph_runner
        for width in MASKED_WIDTHS if _takes_masks(runner) else ():
            if not stock:
                self.widths[width] = MOST_ROWS // width
            elif stock.max_bs >= width:
                self._graphs.use_backend(width, _BACKEND)
                self._graphs.add(width, width)
                with self._graphs.use(width):
                    if plans.can_pack(runner.attn_backend):
                        most = runner.decode_cuda_graph_runner.max_bs
                        self.widths[width] = min(most, MOST_ROWS // width)

    def forward(
        self, step: Step, inputs: Sequence[Tensor], adapters: Sequence[str | None]
    ) -> Tensor:
        """`inputs` are each request's lane and context, and each row's token and slot."""
        (lanes, contexts, tokens, slots), runner = inputs, self._runner
        counts = np.full_like(step.contexts, width := step.width)
        positions, mode = send(step.lengths - 1, lanes.device), ForwardMode.TARGET_VERIFY
        with self._graphs.use(width):
            graphs = runner.decode_cuda_graph_runner  # whose plan gets the mask from the host
            seen = positions[:0] if graphs else send(step.seen, lanes.device)
            info = VerifyInput(tokens, positions, step.contexts, counts, seen, masked=False)
            fields = {"input_ids": tokens, "out_cache_loc": slots, "seq_lens": contexts}
            batch = bare_batch(runner, mode, lanes, step.contexts, adapters[::width], **fields)
            batch.spec_info = info
            forward = to_forward(batch, runner)
            for finish in plans.load_ahead(graphs, forward) if graphs else ():
                finish(plans.StepRows(step.contexts, counts, step.seen, graphs.seq_len_fill_value))
            logits: Tensor = runner.forward(forward).logits_output.next_token_logits
        return logits

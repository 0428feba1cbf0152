"""More shapes of step than the one that SGLang prepares for.

A GPU's attention backend and its graphs are each made for one number of rows a request. So every
other width gets a pair of its own, as with SGLang's adaptive speculation.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class StepGraphs:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._by_width: dict[int, dict[str, Any]] = {}  # the runner's attributes for each

    def add(self, width: int, algorithm: str | None, backend: str | None = None) -> None:
        """Steps as on a server with that algorithm: with None, they are stock's decode steps."""
        runner, stock = self._runner, self._runner.decode_cuda_graph_runner
        settings = {
            "speculative_algorithm": algorithm,
            "speculative_num_draft_tokens": algorithm and width,
            "speculative_num_steps": algorithm and max(1, width - 1),
            "speculative_eagle_topk": algorithm and 1,
        }
        own = {"spec_algorithm": SpeculativeAlgorithm.from_string(algorithm)}
        with get_spec().override(**settings), swapped(runner, **own):
            attention = (
                ATTENTION_BACKENDS[backend](runner) if backend else runner._get_attention_backend()
            )
            own["attn_backend"] = attention
            with swapped(runner, attn_backend=attention):
                logger.info("sglang-spec: preparing steps of %d rows a request", width)
                own["decode_cuda_graph_runner"] = stock and type(stock)(runner)
        self._by_width[width] = own

    def add_masked(self, widths: tuple[int, ...], backend: str, most_rows: int) -> None:
        """For a server that does not speculate. It has graphs for a few batch sizes only."""
        runner, decode = self._runner, get_exec().graph.cuda_graph_config.decode
        logits = GraphSharedOutput(device=runner.device, max_rows=most_rows)
        for width in widths:
            sizes = [2**n for n in range(most_rows.bit_length()) if 2**n * width <= most_rows]
            with swapped(runner, graph_shared_output=logits), swapped(decode, bs=sizes):
                self.add(width, SpeculativeAlgorithm.NGRAM.name, backend)

    def use(self, width: int) -> contextlib.AbstractContextManager[None]:
        """A width that was not added runs as SGLang has set it up."""
        own = self._by_width.get(width)
        return swapped(self._runner, **own) if own else contextlib.nullcontext()

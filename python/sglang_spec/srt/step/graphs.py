"""More shapes of step than the one that SGLang prepares for.

A GPU's attention backend and its graphs are each made for one number of rows a request. So every
other width gets a pair of its own, as with SGLang's adaptive speculation.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.common import ceil_align

from sglang_spec.config.options import MAX_DRAFT_TOKENS
from sglang_spec.policy.cost import MAX_ROWS
from sglang_spec.srt.releases.current import bind_backend, require_mlp_sync
from sglang_spec.srt.swap import swapped
from sglang_spec.verify.device import is_asynchronous

logger = logging.getLogger(__name__)

Original = Callable[..., Any]
# Each row has a vocabulary of logits, and long before so many a GPU is bound by compute.
VERIFY_ROWS = 1024


def most_verify_rows(runner: Any) -> int:
    """A larger batch gets narrower drafts, unless all ranks must keep to one width."""
    if require_mlp_sync() or not is_asynchronous(runner.device):
        return MAX_ROWS
    plain = get_exec().graph.cuda_graph_config.decode.max_bs or 0
    # So aligned, the logits of the full width's graphs have room for those of every other.
    return int(ceil_align(max(VERIFY_ROWS, plain), MAX_DRAFT_TOKENS))


def _most_requests(runner: Any, width: int) -> int:
    return -(most_verify_rows(runner) // -width)


def limit_graph_sizes(
    original: Original, model_runner: Any, captured_req_width: int = 1, **kwargs: Any
) -> Any:
    decode = get_exec().graph.cuda_graph_config.decode
    most = _most_requests(model_runner, captured_req_width)
    with swapped(decode, bs=sorted({min(size, most) for size in decode.bs})):
        return original(model_runner, captured_req_width, **kwargs)


def limit_warm_up(original: Original, eager: Any) -> Any:
    most = _most_requests(eager.model_runner, eager.model_runner.decode_num_tokens_per_req())
    with swapped(eager, _eager_max_bs=min(eager._eager_max_bs, most)):
        return original(eager)


def recapture(original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    runner.spectre_graphs.recapture()


class StepGraphs:
    def __init__(self, runner: Any) -> None:
        self._runner, runner.spectre_graphs = runner, self
        self._algorithms: dict[int, str | None] = {}  # by width
        self._by_width: dict[int, dict[str, Any]] = {}  # the runner's attributes for each

    def add(self, width: int, algorithm: str | None) -> None:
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
            attention = build_attention_backends(model_runner=runner).attn_backend
            bind_backend(runner, attention)
            own["attn_backend"] = attention
            with swapped(runner, attn_backend=attention):
                logger.info("sglang-spec: preparing steps of %d rows a request", width)
                own["decode_cuda_graph_runner"] = stock and type(stock)(runner)
        self._by_width[width], self._algorithms[width] = own, algorithm

    def recapture(self) -> None:
        """Graphs hold the weights' addresses, which an update can change."""
        algorithms, self._by_width = self._algorithms, {}
        for width, algorithm in algorithms.items():
            self.add(width, algorithm)

    def use(self, width: int) -> contextlib.AbstractContextManager[None]:
        """A width that was not added runs as SGLang has set it up."""
        own = self._by_width.get(width)
        return swapped(self._runner, **own) if own else contextlib.nullcontext()

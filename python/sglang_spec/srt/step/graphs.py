"""More shapes of step than the one that SGLang prepares for.

A GPU's attention backend and its graphs are each made for one number of rows a request. So every
other width gets a pair of its own, as with SGLang's adaptive speculation.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from sglang_spec.policy.cost import MAX_ROWS, VERIFY_ROWS
from sglang_spec.srt.releases.current import bind_backend, require_mlp_sync
from sglang_spec.srt.step import plans
from sglang_spec.srt.swap import swapped
from sglang_spec.verify.device import is_asynchronous

logger = logging.getLogger(__name__)

Original = Callable[..., Any]
_FREE_ROWS = 128  # up to which a step's time is mostly that of reading the weights
# A backend's buffers that grow with the context. Each step fills the part that it reads.
_TABLES = [
    "cuda_graph_kv_indices",
    "cuda_graph_custom_mask",
    "page_table",
    "page_table_draft_decode",
]


def most_verify_rows(runner: Any) -> int:
    """A larger batch gets narrower drafts, unless all ranks must keep to one width."""
    if require_mlp_sync() or not is_asynchronous(runner.device):
        return MAX_ROWS
    return max(VERIFY_ROWS, get_exec().graph.cuda_graph_config.decode.max_bs or 0)


def _most_requests(runner: Any, width: int) -> int:
    return -(most_verify_rows(runner) // -width)


def graph_size(requests: int, width: int) -> int:
    """That so many are padded to. Each graph takes time and memory, and there are many widths."""
    power = 1 << requests.bit_length() - 1
    if width == 1:  # as in stock's decode steps, up to `_FREE_ROWS`
        step = power if requests < 8 else 4 if requests < 16 else max(8, power // 8)
    else:
        step = power // 2 if 1.5 * power * width > _FREE_ROWS else power
    return -(requests // -step) * step


def graph_sizes(runner: Any, width: int) -> list[int]:
    """Of the batch sizes that SGLang is set to capture, those that this width gets."""
    graph, most = get_exec().graph, _most_requests(runner, width)
    sizes = sorted({min(size, most) for size in graph.cuda_graph_config.decode.bs})
    if require_mlp_sync() or graph.disable_cuda_graph_padding:
        return sizes
    return sorted({graph_size(size, width): size for size in sizes}.values())


def limit_graph_sizes(
    original: Original, model_runner: Any, captured_req_width: int = 1, **kwargs: Any
) -> Any:
    decode = get_exec().graph.cuda_graph_config.decode
    with swapped(decode, bs=graph_sizes(model_runner, captured_req_width)):
        return original(model_runner, captured_req_width, **kwargs)


def limit_warm_up(original: Original, eager: Any) -> Any:
    most = _most_requests(eager.model_runner, eager.model_runner.decode_num_tokens_per_req())
    with swapped(eager, _eager_max_bs=min(eager._eager_max_bs, most)):
        return original(eager)


def recapture(original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    runner.spectre_graphs.recapture()


def _tables(owner: Any, name: str = "") -> Iterator[tuple[Any, Tensor]]:
    """Those of a backend and of its parts, each with its kind."""
    if str(name).endswith("_expand"):
        return  # a cascade reads these tables and the others in the same step
    if isinstance(owner, AttentionBackend | dict):
        for key, part in (owner if isinstance(owner, dict) else vars(owner)).items():
            yield from _tables(part, key)
    elif name in _TABLES and owner is not None:
        for place, table in enumerate(owner if isinstance(owner, list) else [owner]):
            yield (name, place, table.dtype), table


class StepGraphs:
    def __init__(self, runner: Any) -> None:
        self._runner, runner.spectre_graphs = runner, self
        self._reaches: dict[int, int] = {}  # by width
        self._by_width: dict[int, dict[str, Any]] = {}  # the runner's attributes for each
        self._tables: dict[Any, Tensor] = {}  # the largest of each kind

    def use_backend(self, width: int, name: str) -> None:
        """Call before `add`, for another attention backend than the server's."""
        self._by_width[width] = {f"{k}_attention_backend_str": name for k in ("prefill", "decode")}

    def add(self, width: int, reach: int, topk: int = 1) -> None:
        """One request may have `reach` rows. A width of 1 gives stock's decode steps."""
        runner, stock = self._runner, self._runner.decode_cuda_graph_runner
        # A drafter has no algorithm of its own.
        algorithm = (get_spec().speculative_algorithm or "NGRAM") if width > 1 else None
        settings = {
            "speculative_algorithm": algorithm,
            "speculative_num_draft_tokens": algorithm and width,
            "speculative_num_steps": algorithm and max(1, width - 1),
            "speculative_eagle_topk": algorithm and topk,
        }
        own, self._reaches[width] = self._by_width.setdefault(width, {}), reach
        own["spec_algorithm"] = SpeculativeAlgorithm.from_string(algorithm)
        with get_spec().override(**settings), swapped(runner, **own):
            if "attn_backend" not in own:
                own["attn_backend"] = build_attention_backends(model_runner=runner).attn_backend
                bind_backend(runner, own["attn_backend"])
            if stock:
                own["decode_cuda_graph_runner"] = self._capture(stock, own["attn_backend"], width)

    def _capture(self, stock: Any, attention: Any, width: int) -> Any:
        """Steps run one after the other, so all widths share their tables and their logits."""
        logger.info("sglang-spec: capturing steps of %d rows a request", width)
        decode = get_exec().graph.cuda_graph_config.decode
        sizes, most = graph_sizes(self._runner, width), stock.max_num_token // width
        allocate = attention.init_cuda_graph_state
        self._tables = self._tables or dict(_tables(stock.attn_backend))

        def share(*sizes: int) -> None:
            allocate(*sizes)
            for kind, table in _tables(attention):
                if (shared := self._tables.get(kind, table)).numel() < table.numel():
                    shared = table
                self._tables[kind] = shared
                table.data = shared.view(-1)[: table.numel()].view(table.shape)

        with (
            swapped(self._runner, attn_backend=attention),
            swapped(attention, init_cuda_graph_state=share),
            plans.reaching(attention, self._reaches[width]),
            swapped(decode, bs=sorted({min(size, most) for size in sizes})),
        ):
            return type(stock)(self._runner)

    def recapture(self) -> None:
        """Graphs hold the weights' addresses, which an update can change."""
        self._tables = {}
        for width, reach in self._reaches.items():
            if old := self._by_width[width].get("decode_cuda_graph_runner"):
                old.backend.cleanup()  # it is part of a cycle, which a frozen heap never frees
                self.add(width, reach)

    def use(self, width: int) -> contextlib.AbstractContextManager[None]:
        """A width that was not added runs as SGLang has set it up."""
        own = self._by_width.get(width)
        return swapped(self._runner, **own) if own else contextlib.nullcontext()

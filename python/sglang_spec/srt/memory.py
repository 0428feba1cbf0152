"""Keeps GPU memory for a target's graphs, and says what to change if another server has taken it.

SGLang gives its KV pool all but a share of the memory that is free when it starts. That share holds
the graphs of one width. And the first of two servers leaves no room for the second, to which
SGLang's own advice is to take more.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_device, get_server_args

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.cost import padded_widths
from sglang_spec.srt.releases.current import require_mlp_sync
from sglang_spec.srt.step.graphs import graph_sizes
from sglang_spec.srt.step.plans import planned_requests

_MIB, _GIB = 2**20, 2**30
GRAPH_BYTES = 8 * _MIB  # what SGLang allows for one. A plan of FlashInfer's takes as much again.
BACKEND_BYTES = 32 * _MIB
_QWEN_WORKSPACE = 512 * _MIB  # the most that SGLang would give FlashInfer by itself
_LEAST_FREE = 0.5  # of the GPU. With less, the share that SGLang leaves is too small to work in.
_SHARED = 0.1  # of the GPU, beyond this server's tensors: more than CUDA itself takes for it
_SYMPTOMS = ("out of memory", "no GPU memory", "Not enough memory")


def has_graphs(runner: Any) -> bool:
    backend = context.get_exec().graph.cuda_graph_config.decode.backend
    return bool(runner.device == "cuda" and backend != Backend.DISABLED)


def set_aside(runner: Any, row_bytes: int = 0, more_bytes: int = 0) -> torch.Tensor:
    """Memory for a target's other widths, to be held while the KV pool is sized.

    Every graph keeps `row_bytes` of hidden states for each of its rows.
    """
    if not has_graphs(runner):
        return torch.empty(0)
    full, backends = context.get_spec().speculative_num_draft_tokens, context.attention_backends()
    widths = (full,) if require_mlp_sync() else padded_widths(full)
    if "flashinfer" in backends:
        _widen_workspace(runner, widths)
    for width in widths:
        sizes = graph_sizes(runner, width)
        more_bytes += sum(sizes) * width * row_bytes
        if width < full:
            more_bytes += BACKEND_BYTES + len(sizes) * GRAPH_BYTES * (
                1 + ("flashinfer" in backends)
            )
            if "triton" in backends:  # whose masks are not shared
                more_bytes += sizes[-1] * width * runner.model_config.context_len
    return torch.empty(more_bytes, dtype=torch.uint8, device=runner.device)


def _widen_workspace(runner: Any, widths: tuple[int, ...]) -> None:
    """In a graph, FlashInfer keeps partial results for a whole tile of rows of every request."""
    config, ranks = runner.model_config, context.get_parallel().attn_tp_size
    heads, kv_heads = config.get_num_attention_heads(ranks), config.get_num_kv_heads(ranks)
    group, needed = heads // kv_heads, 0
    for width in (width for width in widths if width > 1):
        rows = width * (requests := graph_sizes(runner, width)[-1])
        told = planned_requests(requests, rows, group)
        longest = (rows - told + 1) * group
        tile = 16 if longest <= 16 else 64 if longest <= 64 or config.head_dim >= 256 else 128
        tiles = told + rows * group // tile + 1
        needed = max(needed, tiles * tile * kv_heads * (config.head_dim + 1) * 4)
    is_roomy = context.get_exec().deterministic.enable_deterministic_inference  # it has 2 GiB
    if needed > envs.SGLANG_FLASHINFER_WORKSPACE_SIZE.get() and not is_roomy:
        size = max(needed, _QWEN_WORKSPACE)
        workspace = torch.empty(size, dtype=torch.uint8, device=runner.device)
        context.get_buffer("flashinfer_workspace", lambda: workspace)


def _advice(taken: float, total: float) -> ConfigError:
    return ConfigError(
        f"Other processes hold about {taken / _GIB:.0f} of the {total / _GIB:.0f} GiB of GPU "
        f"{get_device().gpu_id}, which leaves this server too little. Move it to a free GPU with "
        "--base-gpu-id. To share a GPU, start both servers with --max-total-tokens, so that their "
        "weights and KV pools together leave a third of it free."
    )


def require_room(original: Callable[..., float], *, device: str, **kwargs: Any) -> float:
    """Before a weight is read. An operator who has sized the pool is taken to know."""
    free_gib, args = original(device=device, **kwargs), get_server_args()
    if device == "cuda" and args.max_total_tokens is None and args.mem_fraction_static is None:
        total = torch.cuda.mem_get_info(get_device().gpu_id)[1]
        if free_gib * _GIB < _LEAST_FREE * total:
            raise _advice(total - free_gib * _GIB, total)
    return free_gib


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Around a launch. SGLang passes such errors on as text, under several types."""
    try:
        yield
    except Exception as error:
        if get_device().device == "cuda" and any(words in str(error) for words in _SYMPTOMS):
            free, total = torch.cuda.mem_get_info(gpu := get_device().gpu_id)
            if (taken := total - free - torch.cuda.memory_reserved(gpu)) > _SHARED * total:
                raise _advice(taken, total) from error
        raise

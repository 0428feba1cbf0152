"""Forward passes that belong to no user's request: draft steps, and the cost profile."""

import copy
import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_parallel

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.releases.current import keep_requests, require_mlp_sync, require_mlp_tp_gather


@dataclasses.dataclass(frozen=True)
class _Nobody:
    """All that `ForwardBatch.init_new` asks of a request."""

    rid: str = "sglang-spec"
    lora_id: str | None = None
    token_type_ids: None = None
    extend_end: int = 0
    extend_is_final: bool = True
    full_untruncated_fill_ids: tuple[()] = ()
    kv = types.SimpleNamespace(kv_committed_len=0)


_NOBODY = _Nobody()


def bare_batch(
    runner: Any,
    mode: ForwardMode,
    rows: torch.Tensor,
    lengths: Array,
    adapters: Sequence[str | None] = (),
    **fields: Any,
) -> ScheduleBatch:
    """`rows` are rows of the runner's request table, and `lengths` their sequence lengths.

    The first requests have these LoRA `adapters`.
    """
    host = torch.from_numpy(lengths)
    if (device := fields.pop("seq_lens", None)) is None:
        device = host.to(runner.device, non_blocking=True)
    reqs = [_Nobody(lora_id=adapter) if adapter else _NOBODY for adapter in adapters]
    if require_mlp_sync():
        fields |= _counts_of_all_ranks(mode, len(rows), fields.get("extend_num_tokens", len(rows)))
    return ScheduleBatch(
        reqs=reqs + [_NOBODY] * (len(lengths) - len(reqs)),
        req_to_token_pool=runner.req_to_token_pool,
        device=runner.device,
        spec_algorithm=runner.spec_algorithm,
        forward_mode=mode,
        req_pool_indices=rows,
        seq_lens=device,
        orig_seq_lens=device,
        seq_lens_cpu=host,
        seq_lens_sum=int(lengths.sum()),
        multimodal_inputs=[None] * len(lengths),
        **fields,
    )


def _counts_of_all_ranks(mode: Any, requests: int, tokens: int) -> dict[str, Any]:
    """What the scheduler would gather from ranks that exchange tokens. All run this same batch."""
    ranks = get_parallel().num_dp_ranks if require_mlp_tp_gather() else 1
    return {
        "global_num_tokens": [tokens] * ranks,
        "global_num_tokens_for_logprob": [requests] * ranks,
        "is_extend_in_batch": mode.is_extend(),
        "can_run_decode_cuda_graph": mode.is_decode(),
    }


def part_of(batch: ScheduleBatch, places: list[int]) -> ScheduleBatch:
    """Some of the requests of a batch that is in its forward pass. The batch stays as it is."""
    part = copy.copy(batch)
    keep_requests(part, places)
    return part


def set_lengths(batch: Any, host: Array, device: torch.Tensor) -> None:
    batch.seq_lens = batch.orig_seq_lens = device
    batch.seq_lens_cpu, batch.seq_lens_sum = torch.from_numpy(host), int(host.sum())


def to_forward(batch: ScheduleBatch, runner: Any) -> ForwardBatch:
    return ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)

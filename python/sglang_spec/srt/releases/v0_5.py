"""SGLang 0.5.23. `v1_0.py` says what each public name is for."""

import copy
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.layers import logprob_processor
from sglang.srt.runtime_context import get_exec, get_lora
from sglang.srt.utils.auth import AuthLevel, auth_level
from sglang.srt.utils.common import async_d2h as async_d2h
from sglang.srt.utils.common import is_gfx95_supported as is_gfx95_supported
from sglang.srt.utils.common import require_mlp_sync as require_mlp_sync
from sglang.srt.utils.common import require_mlp_tp_gather as require_mlp_tp_gather
from sglang.utils import find_printable_text as find_printable_text
from torch import Tensor

from sglang_spec.srt.seeds import seed_of
from sglang_spec.verify.device import send

Original = Callable[..., Any]

SEEDS = "sampling_seed"
FUSED_ACCEPT = "accept_lens_pool"
SUMS_FREQUENCY_PENALTY = True
GRAMMAR_GOES_FIRST = False


# FlashInfer


# The scheduler


def last_result(scheduler: Any) -> Any:
    queue = scheduler.result_queue if scheduler.enable_overlap else ()
    return queue[-1][1] if queue else None


def most_adapters() -> int:
    """In one step. The base weights count as one."""
    return int(get_lora().max_loras_per_batch)


def is_paused(scheduler: Any) -> bool:
    return bool(scheduler._engine_paused)


def grammar_barrier(_target_worker: Any, arguments: dict[str, Any]) -> Callable[[], Any] | None:
    return arguments.get("grammar_barrier")


def hand_over(result: Any, blocks: list[list[int]]) -> None:
    result.grammar_retained_tokens, result.grammar_advanced = blocks, True


def commit_verify(
    original: Original, processor: Any, result: Any, batch: Any, absent: list[int], *_rest: Any
) -> list[list[int]]:
    # SGLang keeps no accounts of a round for a request that it takes for retracted.
    hidden = [req for place in absent if not (req := batch.reqs[place]).is_retracted]
    for req in hidden:
        req.is_retracted = True
    tokens: list[list[int]] = original(processor, result, batch)
    for req in hidden:
        req.is_retracted = False
    return tokens


def tracks_decode_state(_batch: Any) -> bool:
    return bool(get_exec().mamba.enable_mamba_extra_buffer)


def bind_backend(runner: Any, backend: Any) -> None:
    runner.kv_index_translator.bind_and_verify_backends([backend])


# Sampling


def keep_requests(batch: Any, places: list[int]) -> None:
    # By now the penalties are out of the batch, but filtering still turns to them.
    nobody = types.SimpleNamespace(filter=lambda _places: None)
    batch.sampling_info = dataclasses.replace(batch.sampling_info, penalizer_orchestrator=nobody)
    batch.filter_batch(keep_indices=places)
    batch.sampling_info.penalizer_orchestrator = None


def is_all_greedy(info: Any) -> bool:
    return bool(info.is_all_greedy)


def may_have_penalties(info: Any) -> bool:
    return info.acc_additive_penalties is not None


def has_logit_processor(info: Any) -> bool:
    return bool(info.has_custom_logit_processor)


def apply_custom_logit_processor(logits: Tensor, info: Any) -> None:
    from sglang.srt.layers import sampler  # or the detokenizer would load a GPU's kernels

    sampler.apply_custom_logit_processor(logits, info)


def logit_bias(info: Any, _logits: Tensor) -> Tensor:
    return info.logit_bias  # type: ignore[no-any-return]


def for_sampler(info: Any, _logits: Tensor, changes: dict[str, Tensor]) -> Any:
    return dataclasses.replace(info, has_custom_logit_processor=False, **changes)


def compute_logprobs(batch: Any, output: Any, tokens: Tensor) -> None:
    most = tokens.shape[1]
    logprob_processor.compute_spec_logprobs(batch, output, tokens.flatten(), chain_stride=most)


# The HTTP server and the detokenizer


def add_admin_route(app: Any, path: str, endpoint: Callable[..., Any]) -> None:
    app.add_api_route(path, auth_level(AuthLevel.ADMIN_OPTIONAL)(endpoint), methods=["POST"])


def stream_states(detokenizer: Any, output: Any, *_rest: Any) -> list[Any]:
    return list(map(detokenizer.decode_status.get, output.rids))


# Hooks that only this release needs. `srt/patches/` gives the reason for each.


def prepare_sampling(original: Original, cls: type, batch: Any, vocab_size: int) -> Any:
    info = original(cls, batch, vocab_size)
    seeds = [seed_of(req) for req in batch.reqs]
    info.sampling_seed = send(np.array(seeds, np.int64), batch.device)
    if info.penalizer_orchestrator.is_required and any(req.output_ids for req in batch.reqs):
        _recount_penalties(info.penalizer_orchestrator, batch.reqs)
    return info


def apply_penalties(
    original: Original, orchestrator: Any, logits: Tensor, repeat: int | None = None
) -> None:
    """With a `repeat`, SGLang sums the additive ones first, as its overlap scheduler does."""
    original(orchestrator, logits, repeat or 1)


def skip_penalties(original: Original, scheduler: Any, batch: Any, **kwargs: Any) -> Any:
    """For one step. All that our sampler asks of them is `may_have_penalties`."""

    def note() -> None:
        is_required = info.penalizer_orchestrator.is_required
        info.acc_additive_penalties = torch.empty(0) if is_required else None
        info.acc_scaling_penalties = None
        del info.update_penalties

    if batch.forward_mode.is_decode():
        info = batch.sampling_info
        info.update_penalties = note
    return original(scheduler, batch, **kwargs)


def count_latest_tokens(original: Original, scheduler: Any, batch: Any) -> Any:
    """SGLang counts the last token that it has read. The one in flight is on the device."""

    def count() -> None:
        scheduler.schedule_stream.wait_stream(scheduler.forward_stream)
        tokens = scheduler.future_map.output_tokens_buf[batch.req_pool_indices]
        batch.sampling_info.penalizer_orchestrator.cumulate_output_tokens(tokens)

    is_plain = scheduler.spec_algorithm.is_none() and scheduler.disaggregation_mode.value == "null"
    if not (scheduler.enable_overlap and is_plain):
        return original(scheduler, batch)
    batch.cumulate_penalty_output_tokens = count
    try:
        return original(scheduler, batch)
    finally:
        del batch.cumulate_penalty_output_tokens


def _recount_penalties(orchestrator: Any, reqs: list[Any]) -> None:
    """Gives requests that resume after a retraction the penalties that they had earned."""
    for penalizer in orchestrator.penalizers.values():
        for row, req in enumerate(reqs):
            if not penalizer.is_prepared() or not req.output_ids:
                continue
            # A penalizer can only count for its whole batch, so make one that views this row.
            single = copy.copy(penalizer)
            for name, value in vars(penalizer).items():
                if isinstance(value, Tensor):
                    setattr(single, name, value[row : row + 1])
            for token in torch.tensor(req.output_ids, device=orchestrator.device).split(1):
                single.cumulate_output_tokens(token)

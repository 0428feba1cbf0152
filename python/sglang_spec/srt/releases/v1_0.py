"""SGLang 1.0.1. The docstrings here hold for the same names in every release's module."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.layers import logprob_processor
from sglang.srt.layers.dp_attention import require_mlp_sync as require_mlp_sync
from sglang.srt.layers.dp_attention import require_mlp_tp_gather as require_mlp_tp_gather
from sglang.srt.managers.incremental_detokenize import find_printable_text as find_printable_text
from sglang.srt.managers.io_struct import CheckpointReqOutput
from sglang.srt.runtime_context import get_exec, get_lora
from sglang.srt.sampling.custom_logit_processor import (
    apply_custom_logit_processor as apply_custom_logit_processor,
)
from sglang.srt.sampling.sampling_params_pool import SamplingRows
from sglang.srt.utils.async_probe import sanitize_nan_logits
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel
from sglang.srt.utils.device import async_d2h as async_d2h
from sglang.srt.utils.device import is_gfx95_supported as is_gfx95_supported
from torch import Tensor

from sglang_spec.config.options import MAX_DRAFT_TOKENS
from sglang_spec.srt.seeds import seed_of
from sglang_spec.verify.device import upload

Original = Callable[..., Any]

SEEDS = "sampling_seeds"  # their field in a batch's sampling info
FUSED_ACCEPT = "accept_count"  # set on a linear-attention backend whose verify keeps the state
SUMS_FREQUENCY_PENALTY = False  # once for each occurrence, which rounds unlike a product
GRAMMAR_GOES_FIRST = True  # it takes a token before the stops do, so its end counts at once


# FlashInfer


# The scheduler


def last_result(scheduler: Any) -> Any:
    """Of the step that the overlap scheduler has launched last and not yet processed, or None."""
    return [*scheduler.inflight_steps][-1].result if scheduler.inflight_steps else None


def most_adapters() -> int:
    """In one step. The base weights count as one."""
    return int(get_lora().max_device_loras)


def is_paused(scheduler: Any) -> bool:
    return bool(scheduler.pause_state.paused)


def grammar_barrier(target_worker: Any, _arguments: dict[str, Any]) -> Callable[[], Any] | None:
    """What advances the grammars over the tokens in flight. `arguments` came with the batch."""
    return target_worker.sampling_barrier  # type: ignore[no-any-return]


def hand_over(result: Any, blocks: list[list[int]]) -> None:
    """Gives SGLang each request's tokens of a verify. Its grammar has taken them already."""
    result.output_ids, result.accept_lens_cpu = blocks, list(map(len, blocks))
    result.grammar_rejected_rows = [False] * len(blocks)


def commit_verify(
    original: Original, processor: Any, result: Any, batch: Any, absent: list[int], *rest: Any
) -> list[list[int]]:
    """Has SGLang count a verify, but not for the `absent` places. Returns what it will append."""
    present, tokens = list(rest[0]), rest[1]
    for place in absent:
        present[place] = False
    original(processor, result, batch, present, tokens)
    return tokens  # type: ignore[no-any-return]


def tracks_decode_state(batch: Any) -> bool:
    """Whether recurrent states go to the prefix cache as an answer grows."""
    is_on = get_exec().mamba.enable_mamba_extra_buffer
    return bool(is_on and batch.token_to_kv_pool_allocator.state.tracks_decode_state)


def bind_backend(runner: Any, backend: Any) -> None:
    """Connects an attention backend that SGLang did not build to the runner's KV slots."""
    runner.runner_ids.bind_and_verify_backends([backend])


# Sampling


def keep_requests(batch: Any, places: list[int]) -> None:
    """Filters a copy of a batch that is in its forward pass, and leaves the original as it is."""
    info, count = copy.copy(batch.sampling_info), len(batch.reqs)
    # The bias of a request that is left out goes to a spare row.
    new_places = [places.index(p) if p in places else len(places) for p in range(count)]
    (index,), (renumbered,) = (
        upload((np.array(part),), batch.device) for part in (places, new_places)
    )
    rows = SamplingRows(*(getattr(info, name) for name in SamplingRows._fields))
    kept = {name: v[index] for name, v in rows._asdict().items() if isinstance(v, Tensor)}
    if (bias := rows.logit_bias) is not None:
        kept["logit_bias"] = bias._replace(rows=renumbered[bias.rows])
    batch.filter_batch(keep_indices=places)
    info.set_launch_state(batch.reqs, rows._replace(**kept), num_prefill_rows=0)
    batch.sampling_info = info


def is_all_greedy(info: Any) -> bool:
    return bool(info.facts.all_greedy)


def may_have_penalties(info: Any) -> bool:
    return bool(info.facts.penalties)


def has_logit_processor(info: Any) -> bool:
    return bool(info.facts.custom_logit_processor)


def logit_bias(info: Any, logits: Tensor) -> Tensor:
    """[at least the batch's requests, vocabulary], for a batch that has one."""
    bias, dense = info.logit_bias, logits.new_zeros(len(info.top_ks) + 1, logits.shape[1])
    return dense.index_put_((bias.rows, bias.token_ids), bias.values.to(dense.dtype))


def for_sampler(info: Any, logits: Tensor, changes: dict[str, Tensor]) -> Any:
    """The sampling info, with `changes`, for logits that have been through their processors."""
    sanitize_nan_logits(logits, "verify")
    vars(info := copy.copy(info)).update(changes)
    return info


def compute_logprobs(batch: Any, output: Any, tokens: Tensor) -> None:
    """tokens: [requests, most]. The `output` has one row of logits for each, and gets logprobs."""
    logits, most = output.next_token_logits, tokens.shape[1]
    logprob_processor.compute_spec_logprobs(batch, output, logits, tokens.flatten(), most)


# The HTTP server and the detokenizer


def add_admin_route(app: Any, path: str, endpoint: Callable[..., Any]) -> None:
    """A POST that needs the admin key, where the server has one."""
    app.add_api_route(path, endpoint, methods=["POST"])
    # Levels go by a route's `path`, which a GET may share. Requests are matched without that.
    route = app.routes[-1]
    route.path = f"POST {path}"
    AUTH_LEVELS[route.path] = AuthLevel.ADMIN_OPTIONAL


def stream_states(_detokenizer: Any, _output: Any, *rest: Any) -> list[Any]:
    """For the arguments that decode a batch's output: each request's state, or None."""
    return list(rest[0])


# Hooks that only this release needs. `srt/patches/` gives the reason for each.


def settle_first(original: Original, processor: Any, result: Any, batch: Any) -> Any:
    processor.model_worker.settle(result.__dict__.get("spectre_step"))
    return original(processor, result, batch)


def widen_table(original: Callable[[int], int], context_len: int) -> int:
    return original(context_len + MAX_DRAFT_TOKENS + 1)


def refuse_checkpoint(_original: Original, manager: Any, _request: Any) -> Any:
    message = "A server with a --spectre-role has connections to peers, which cannot be restored."
    return CheckpointReqOutput(success=False, message=message, state=manager.state)


def seed_every_row(_original: Original) -> bool:
    return True


def our_seed(_original: Original, req: Any, _deterministic: bool) -> int:
    return seed_of(req)


def share_params(_original: Original, params: Any, _index: int) -> Any:
    return params

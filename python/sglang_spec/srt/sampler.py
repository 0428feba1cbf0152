"""Makes a request's tokens a function of the request alone: not of its batch, nor of a drafter."""

import copy
import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler, _SamplingMaskCapture

from sglang_spec.verify import sampling

Original = Callable[..., Any]
_unseeded = itertools.count()


class InvariantSampler(Sampler):
    def __init__(self) -> None:
        super().__init__()
        # SGLang then computes logprobs one way, whether or not the batch is all greedy.
        self.enable_deterministic = True
        if torch.cuda.is_available():  # or requests would wait while the kernel compiles
            sampling.draw_any(torch.ones(1, 2, device="cuda"))

    def _sample_from_probs(
        self, probs: torch.Tensor, info: Any, positions: torch.Tensor, _unfiltered: bool
    ) -> tuple[torch.Tensor, Any]:
        """probs: [rows, vocabulary]; positions: [rows], of the token before the one to draw."""
        filters, rows = (info.top_ks, info.top_ps, info.min_ps), info.sampling_mask_batch_indices
        if rows is not None:  # clients have asked which tokens the filters keep
            probs = sampling.restrict(probs, *filters)
        tokens = sampling.draw(probs, info.sampling_seed, positions.long() + 1, *filters)
        if rows is None:
            return tokens, None
        return tokens, _SamplingMaskCapture(
            weights=probs[rows], token_ids=None, selected_weight=None, batch_rows=rows
        )


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_of(req: Any) -> int:
    """The seed of the request's noise. One that it lacks is made up, alike on every rank."""
    if "noise_seed" not in req.__dict__:
        seed = req.sampling_params.sampling_seed
        if seed is None:
            seed = _digest(torch.initial_seed(), next(_unseeded), req.rid)
        req.noise_seed = seed % 2**63
    return int(req.noise_seed)


def create_sampler(_original: Original, *_args: Any, **_kwargs: Any) -> InvariantSampler:
    return InvariantSampler()


def prepare_sampling(original: Original, cls: type, batch: Any, vocab_size: int) -> Any:
    info = original(cls, batch, vocab_size)
    seeds = [seed_of(req) for req in batch.reqs]
    info.sampling_seed = torch.tensor(seeds, dtype=torch.int64, device=batch.device)
    if info.penalizer_orchestrator.is_required and any(req.output_ids for req in batch.reqs):
        _recount_penalties(info.penalizer_orchestrator, batch.reqs)
    return info


def apply_penalties(
    original: Original, orchestrator: Any, logits: torch.Tensor, repeat: int | None = None
) -> None:
    """With a `repeat`, SGLang sums the additive ones first, as its overlap scheduler does."""
    original(orchestrator, logits, repeat or 1)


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
                if isinstance(value, torch.Tensor):
                    setattr(single, name, value[row : row + 1])
            for token in torch.tensor(req.output_ids, device=orchestrator.device).split(1):
                single.cumulate_output_tokens(token)


def vary_seeds(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives each of a request's `n` samples its own seed. The first keeps the request's."""
    params = getattr(request, "sampling_params", None)
    if params is not None and params.sampling_seed is not None and params.n > 1:
        # The samples are sent one after the other, and share `params`.
        request.sampling_params = copy.copy(params)
        params.sampling_seed = _digest(params.sampling_seed)
    return original(manager, request, *args, **kwargs)

"""Makes a request's tokens a function of the request alone: not of its batch, nor of a drafter."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler, _SamplingMaskCapture, register_sampler_backend
from sglang.srt.runtime_context import get_exec

from sglang_spec.srt.releases.current import SEEDS
from sglang_spec.srt.seeds import digest
from sglang_spec.verify import sampling

Original = Callable[..., Any]


class InvariantSampler(Sampler):
    """Stock noise goes by sorted rank, so a seeded text would depend on the rest of the batch."""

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
        tokens = sampling.draw(probs, getattr(info, SEEDS), positions.long() + 1, *filters)
        if rows is None:
            return tokens, None
        return tokens, _SamplingMaskCapture(
            weights=probs[rows], token_ids=None, selected_weight=None, batch_rows=rows
        )


def install() -> None:
    """Under the name of the backend that the launch has chosen, which other code still goes by."""
    register_sampler_backend(get_exec().kernel.sampling_backend, InvariantSampler)


def vary_seeds(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives each of a request's `n` samples its own seed. The first keeps the request's."""
    params = getattr(request, "sampling_params", None)
    if params is not None and params.sampling_seed is not None and params.n > 1:
        # The samples are sent one after the other, and share `params`.
        request.sampling_params = copy.copy(params)
        params.sampling_seed = digest(params.sampling_seed)
    return original(manager, request, *args, **kwargs)

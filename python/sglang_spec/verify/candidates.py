"""From a draft model's logits to the tokens that the target is likely to pick."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.policy.drafter.passes import CANDIDATES
from sglang_spec.protocol.arrays import Array
from sglang_spec.verify import sampling
from sglang_spec.verify.device import upload

# A target's best token is the drafter's best more often than the drafter's own softmax says.
SHARPNESS = 1.5
POOL = 16  # tokens that share a row's confidence
# Noise may lift a token from further down, which is worth a look while rows are few.
_SAMPLED_POOL, _FEW_ROWS = 64, 128
_EXCLUDED = 2.0  # off a token's logit. The target filters by its own, so that token may yet win.
_BLOCK = 64


class Draws(NamedTuple):
    """How the target will draw each row's next token. Each is [rows, 1], but for `nuclei`."""

    streams: Tensor
    temperatures: Tensor  # 0 for a greedy row
    sharpness: Tensor  # the inverse
    nuclei: Tensor  # by rank: the most probability that may come before a token
    min_ps: Tensor | None

    @classmethod
    def of(
        cls,
        seeds: Array,
        positions: Array,
        settings: Array,
        device: torch.device | str,
        sizes: Array | None = None,
    ) -> list["Draws"]:
        """For steps of these `sizes`, or for one. `settings` are as in `DraftReqs.sampling`."""
        temperatures, top_ks, top_ps, min_ps = settings.T[:, :, None]
        is_greedy, has_min_p = temperatures == 0, min_ps.any()
        allowed = is_greedy | (top_ks <= 0) | (np.arange(_SAMPLED_POOL) < top_ks)
        nuclei = np.where(allowed, np.where(is_greedy | (top_ps >= 1), 2.0, top_ps), -1.0)
        streams = sampling.streams(torch.from_numpy(seeds), torch.from_numpy(positions))
        parts = temperatures, 1 / np.maximum(temperatures, 1e-6), nuclei, min_ps * ~is_greedy
        tensors = *upload((streams.numpy(),), device), *upload(parts, device, np.float32)
        steps = [len(seeds)] if sizes is None else sizes.tolist()
        split = zip(*(tensor.split_with_sizes(steps) for tensor in tensors), strict=True)
        return [cls(a, b, c, d, least if has_min_p else None) for a, b, c, d, least in split]


def _best(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` over only the blocks that can hold the answer, which reads the logits once."""
    rows, size = logits.shape
    if size % _BLOCK or size < 4 * count * _BLOCK:
        values, tokens = logits.topk(min(count, size))
        return values, tokens
    blocks = logits.view(rows, -1, _BLOCK).amax(2).topk(count, sorted=False).indices
    tokens = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)
    values, places = logits.gather(1, tokens).topk(count)
    return values, tokens.gather(1, places)


def rank(
    logits: Tensor, draws: Draws | None = None, vocabulary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] to scores and tokens [rows, POOL], the likeliest first.

    `vocabulary` is the token of each column, if not all have one.
    """
    scores, tokens = _best(logits, _SAMPLED_POOL if draws and len(logits) <= _FEW_ROWS else POOL)
    if vocabulary is not None:
        tokens = vocabulary[tokens]
    if draws is None:
        return scores, tokens
    scores, places = _with_noise(scores, tokens, draws).topk(POOL)
    return scores, tokens.gather(1, places)


def best_few(scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """From what `rank` gives to tokens and confidences [rows, CANDIDATES]."""
    return tokens[:, :CANDIDATES], (scores * SHARPNESS).softmax(1)[:, :CANDIDATES]


def propose(
    logits: Tensor, draws: Draws | None = None, vocabulary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return best_few(*rank(logits, draws, vocabulary))


def _with_noise(scores: Tensor, tokens: Tensor, draws: Draws) -> Tensor:
    """With the target's noise added to the logits, sampling is a greedy choice again."""
    probs = (scores * draws.sharpness).softmax(1)
    excluded = probs.cumsum(1).sub_(probs) > draws.nuclei[:, : tokens.shape[1]]
    if draws.min_ps is not None:
        excluded |= probs < probs[:, :1] * draws.min_ps
    noise = sampling.rough_noise(draws.streams, tokens).log_()
    return scores.addcmul(draws.temperatures, noise, value=-1).add_(excluded, alpha=-_EXCLUDED)

"""Sampling whose result depends only on the distribution, the seed and the position.

Each token id gets its own exponential noise E, and the token with the largest p / E wins, which
is an exact draw from p (the Gumbel-max trick). A drafter that knows the seed knows the noise, and
so tends to draw the same token; yet nothing that it sends can change the target's draw.
"""

import numpy as np
import torch
from torch import Tensor

from sglang_spec.verify import noise
from sglang_spec.verify.operators import fused

# Nearly every nucleus is smaller than one of these, and a full sort costs ten times as much.
_LIKELY_NUCLEI = (32, 256)
_AT_ONCE = 2**17  # tokens, whose noise then fits a CPU's cache


def _kept(ranked: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Which of the falling probabilities `ranked` [rows, n] pass top-k and top-p."""
    ranks = torch.arange(ranked.shape[1], device=ranked.device)
    in_nucleus = (ranked.cumsum(1) - ranked <= top_ps[:, None]) | (top_ps[:, None] >= 1)
    return (ranks < top_ks[:, None]) & in_nucleus


def restrict(probs: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor) -> Tensor:
    """Zeroes what the filters exclude from probs [rows, vocabulary]. Equal values fare alike."""
    size = probs.shape[1]
    limited = (top_ks < size) | (top_ps < 1)
    for width in (*_LIKELY_NUCLEI, size):
        ranked = probs.topk(min(width, size)).values
        keep = _kept(ranked, top_ks, top_ps)
        if width >= size or not (keep[:, -1] & limited).any():
            break
    least = ranked.masked_fill(~keep, torch.inf).amin(1) * limited
    least = torch.maximum(least, ranked[:, 0] * min_ps)
    return probs.masked_fill(probs < least[:, None], 0)


@fused(lambda probs, *_: probs.new_empty(len(probs), dtype=torch.int64))
def draw(
    probs: Tensor, seeds: Tensor, positions: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    """One token for each row of probs [rows, vocabulary]. The other arguments are [rows].

    A position is the index, in the whole text, of the token to draw. A top-k of 1 is greedy.
    """
    weights = restrict(probs, top_ks, top_ps, min_ps).float().numpy(force=True)
    streams = noise.streams(seeds.numpy(force=True), positions.numpy(force=True))
    drawn, sampled = weights.argmax(1), np.flatnonzero(top_ks.numpy(force=True) > 1)
    step = _AT_ONCE // weights.shape[1] + 1
    for rows in (sampled[start : start + step] for start in range(0, len(sampled), step)):
        scores = weights[rows].astype(np.float64)
        row, token = np.divmod(survivors := np.flatnonzero(scores > 0), scores.shape[1])
        scores.ravel()[survivors] /= noise.exponential(streams[rows[row]], token)
        drawn[rows] = scores.argmax(1)
    return torch.from_numpy(drawn).to(probs.device)


def draw_any(probs: Tensor) -> Tensor:
    """With the filters that are usual for chat: to compile the kernel, or to time it."""
    rows = torch.arange(len(probs), device=probs.device)
    top_ks, top_ps = torch.full_like(rows, 20, dtype=torch.int32), probs.new_full(rows.shape, 0.95)
    return draw(probs, rows, rows, top_ks, top_ps, torch.zeros_like(top_ps))

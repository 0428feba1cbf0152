"""From a draft model's logits to the tokens that the target is likely to pick."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_spec.verify import sampling

COUNT = 4
# A target's best token is the drafter's best more often than the drafter's own softmax says.
SHARPNESS = 1.5
_POOL = 16  # tokens that share a row's confidence
# Noise may lift a token from further down, which is worth a look while rows are few.
_SAMPLED_POOL, _FEW_ROWS = 64, 128
_BLOCK = 64


class Draws(NamedTuple):
    """How the target will draw each row's next token. Each is [rows]."""

    seeds: Tensor
    positions: Tensor  # of that token, in the target's text
    temperatures: Tensor  # 0 for a greedy row
    top_ks: Tensor  # 0 for no limit
    top_ps: Tensor
    min_ps: Tensor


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


def propose(
    logits: Tensor, draws: Draws | None = None, vocabulary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] to tokens and confidences [rows, COUNT], likeliest first.

    `vocabulary` is the token of each column, if not all have one.
    """
    scores, tokens = _best(logits, _SAMPLED_POOL if draws and len(logits) <= _FEW_ROWS else _POOL)
    if vocabulary is not None:
        tokens = vocabulary[tokens]
    if draws is None:
        return tokens[:, :COUNT], (scores * SHARPNESS).softmax(1)[:, :COUNT]
    confidences, places = (_with_noise(scores, tokens, draws) * SHARPNESS).softmax(1).topk(COUNT)
    return tokens.gather(1, places), confidences


def _with_noise(scores: Tensor, tokens: Tensor, draws: Draws) -> Tensor:
    """With the target's noise added to the logits, sampling is a greedy choice again."""
    temperatures = draws.temperatures[:, None]
    probs = (scores / temperatures.clamp(min=1e-6)).softmax(1)
    top_ks = torch.where(draws.top_ks > 0, draws.top_ks, scores.shape[1])
    allowed = sampling.kept(probs, top_ks, draws.top_ps)
    allowed &= probs >= probs[:, :1] * draws.min_ps[:, None]
    noise = sampling.noise(draws.seeds, draws.positions, tokens).log().float()
    # The target filters by its own probabilities, so a token that we would exclude may yet win.
    return scores - temperatures * noise - 2.0 * ~allowed * (temperatures > 0)

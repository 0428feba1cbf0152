"""From a draft model's logits to the tokens that the target is likely to pick."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.policy.drafter.passes import CANDIDATES
from sglang_spec.protocol.arrays import Array
from sglang_spec.verify import noise
from sglang_spec.verify.aliases import Aliases
from sglang_spec.verify.device import upload
from sglang_spec.verify.operators import fused

# A target's best token is the drafter's best more often than the drafter's own softmax says.
SHARPNESS = 1.5
POOL = 16  # tokens that share a row's confidence
# Noise may lift a token from further down, which is worth a look while rows are few.
_SAMPLED_POOL, _FEW_ROWS = 64, 128
_EXCLUDED = 2.0  # off a token's logit. The target filters by its own, so that token may yet win.
_BLOCK = 64


class Draws(NamedTuple):
    """How the target will draw each row's next token."""

    keys: Tensor  # [rows, 2]: the seed and the position
    settings: Tensor  # [rows, 4]: temperature (0 if greedy), top-k (0 if none), top-p and min-p

    @classmethod
    def of(
        cls,
        seeds: Array,
        positions: Array,
        settings: Array,
        device: torch.device | str,
        sizes: Array | None = None,
    ) -> list["Draws"]:
        """For steps of these `sizes`, or for one."""
        keys = np.column_stack((seeds, positions))
        tensors = *upload((keys,), device), *upload((settings,), device, np.float32)
        steps = [len(seeds)] if sizes is None else sizes.tolist()
        return list(map(cls, *(tensor.split_with_sizes(steps) for tensor in tensors)))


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
    logits: Tensor,
    draws: Draws | None = None,
    vocabulary: Tensor | None = None,
    aliases: Aliases | None = None,
) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] to scores and tokens [rows, POOL], the likeliest first.

    `vocabulary` is the token of each column, if not all have one.
    """
    scores, tokens = _best(logits, _SAMPLED_POOL if draws and len(logits) <= _FEW_ROWS else POOL)
    if vocabulary is not None:
        tokens = vocabulary[tokens]
    if draws is None:
        return scores, tokens
    if aliases:
        scores, tokens = aliases.attach(scores, tokens)
    scores, tokens = rerank(scores, tokens, *draws, min(POOL, logits.shape[1]), _EXCLUDED)
    return scores, aliases.detach(tokens) if aliases else tokens


def best_few(scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """From what `rank` gives to tokens and confidences [rows, CANDIDATES]."""
    return tokens[:, :CANDIDATES], (scores * SHARPNESS).softmax(1)[:, :CANDIDATES]


def propose(
    logits: Tensor, draws: Draws | None = None, vocabulary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return best_few(*rank(logits, draws, vocabulary))


@fused(lambda scores, tokens, *rest: (scores[:, : rest[2]].clone(), tokens[:, : rest[2]].clone()))
def rerank(
    scores: Tensor, tokens: Tensor, keys: Tensor, settings: Tensor, count: int, handicap: float
) -> tuple[Tensor, Tensor]:
    """The best `count` once the target's noise is added, which makes sampling a greedy choice.

    scores, tokens: [rows, n], the likeliest first. One that the filters exclude loses `handicap`.
    """
    logits, ids = scores.numpy(force=True), tokens.numpy(force=True)
    temperatures, top_ks, top_ps, min_ps = settings.numpy(force=True).T[:, :, None]
    with np.errstate(all="ignore"):  # a model may yield NaN
        weights = np.exp((logits - logits[:, :1]) / np.maximum(temperatures, 1e-6))
        totals = weights.cumsum(1)
        excluded = (totals - weights > top_ps * totals[:, -1:]) | (weights < min_ps)
    excluded |= (np.arange(ids.shape[1]) >= top_ks) & (top_ks > 0)
    streams = noise.streams(*keys.numpy(force=True).T)[:, None]
    drawn = noise.exponential(streams, ids % 2**noise.ID_BITS)
    logits = logits - temperatures * np.log(drawn, dtype=np.float32)
    logits[excluded & (temperatures > 0)] -= handicap
    best = np.arange(len(ids))[:, None], (-logits).argsort(1)[:, :count]
    return torch.from_numpy(logits[best]).to(scores), torch.from_numpy(ids[best]).to(tokens)


def warm_up(device: torch.device | str) -> None:
    """A kernel that is compiled at its first use would stall the requests of that moment."""
    [draws] = Draws.of(np.zeros(1), np.zeros(1), np.ones((1, 4)), device)
    rank(torch.zeros(1, POOL, device=device), draws)

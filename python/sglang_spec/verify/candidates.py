"""From a draft model's logits to the tokens that the target is likely to pick."""

from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import FloatTable, IntTable, array_of, compiled
from sglang_spec.protocol.messages import CANDIDATES, POOL, SHARPNESS
from sglang_spec.verify import noise
from sglang_spec.verify.device import upload
from sglang_spec.verify.operators import fused

# Noise may lift a token from further down, which is worth a look while rows are few.
_SAMPLED_POOL, _FEW_ROWS = 64, 128
_EXCLUDED = 2.0  # off a token's logit. The target filters by its own, so that token may yet win.
_Logits = Annotated[Array, array_of(np.float32, 2)]


class Draws(NamedTuple):
    """How the target will draw each row's next token."""

    keys: Tensor  # [rows, 2]: the seed and the position
    settings: Tensor  # [rows, 4]: temperature (0 if greedy), top-k (0 if none), top-p and min-p

    @classmethod
    def of(
        cls, seeds: Array, positions: Array, settings: Array, device: torch.device | str
    ) -> "Draws":
        keys = np.column_stack((seeds, positions))
        return cls(*upload((keys,), device), *upload((settings,), device, np.float32))


class Aliases(NamedTuple):
    """For targets with other tokenizers, whose noise belongs to their own token ids.

    With those ids the drafter tends to draw what the target will, where both split a text alike.
    """

    table: Tensor  # [vocabularies, our tokens]; below 0 for a token that the target lacks
    numbers: Tensor  # [rows, 1], of their vocabularies


def _top_shapes(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    shape = len(logits), count
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


@fused(_top_shapes)
def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which on a CPU takes several times as long."""
    scores, tokens = _top(logits.float().contiguous().numpy(force=True), count)
    return torch.from_numpy(scores), torch.from_numpy(tokens)


@compiled
def _top(logits: _Logits, count: int) -> tuple[Array, Array]:
    scores = np.full((len(logits), count), -np.inf, np.float32)
    tokens = np.zeros((len(logits), count), np.int64)
    for row in range(len(logits)):
        least = scores[row, count - 1]
        for token, logit in enumerate(logits[row]):
            if logit > least:
                place = count - 1
                while place and scores[row, place - 1] < logit:
                    scores[row, place], tokens[row, place] = (
                        scores[row, place - 1],
                        tokens[row, place - 1],
                    )
                    place -= 1
                scores[row, place], tokens[row, place] = logit, token
                least = scores[row, count - 1]
    return scores, tokens


def rank(
    logits: Tensor,
    draws: Draws | None = None,
    vocabulary: Tensor | None = None,
    aliases: Aliases | None = None,
) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] to scores and tokens [rows, POOL], the likeliest first.

    `vocabulary` is the token of each column, if not all have one.
    """
    count = _SAMPLED_POOL if draws and len(logits) <= _FEW_ROWS else POOL
    scores, tokens = top(logits, min(count, logits.shape[1]))
    if vocabulary is not None:
        tokens = vocabulary[tokens]
    if draws is None:
        return scores, tokens
    if aliases:  # each token goes above the bits that noise reads, and its alias in those
        theirs = aliases.table[aliases.numbers, tokens]
        scores, order = scores.masked_fill(theirs < 0, -torch.inf).sort(descending=True)
        tokens = (tokens << noise.ID_BITS | theirs.clamp(min=0)).gather(1, order)
    scores, tokens = rerank(scores, tokens, *draws, min(POOL, logits.shape[1]), _EXCLUDED)
    return scores, tokens >> noise.ID_BITS if aliases else tokens


def propose(
    logits: Tensor, draws: Draws | None = None, vocabulary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Tokens and confidences [rows, CANDIDATES]."""
    scores, tokens = rank(logits, draws, vocabulary)
    return tokens[:, :CANDIDATES], (scores * SHARPNESS).softmax(1)[:, :CANDIDATES]


@fused(lambda scores, tokens, *rest: (scores[:, : rest[2]].clone(), tokens[:, : rest[2]].clone()))
def rerank(
    scores: Tensor, tokens: Tensor, keys: Tensor, settings: Tensor, count: int, handicap: float
) -> tuple[Tensor, Tensor]:
    """The best `count` once the target's noise is added, which makes sampling a greedy choice.

    scores, tokens: [rows, n], the likeliest first. One that the filters exclude loses `handicap`.
    """
    parts = scores, tokens, keys, settings
    logits, ids, seeds, terms = (np.ascontiguousarray(part.numpy(force=True)) for part in parts)
    drawn = noise.exponential(noise.streams(*seeds.T)[:, None], ids % 2**noise.ID_BITS)
    logits, ids = _rerank(logits, ids, drawn, terms, count, handicap)
    return torch.from_numpy(logits), torch.from_numpy(ids)


@compiled
def _rerank(
    logits: _Logits, ids: IntTable, drawn: FloatTable, settings: _Logits, count: int, less: float
) -> tuple[Array, Array]:
    scores, tokens = logits[:, :count].copy(), ids[:, :count].copy()
    weights, noisy = np.empty(logits.shape[1]), np.empty(logits.shape[1])
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings):
        if temperature == 0:
            continue
        for rank, logit in enumerate(logits[row]):
            weights[rank] = np.exp((logit - logits[row, 0]) / temperature)
        nucleus, above = top_p * weights.sum(), 0.0
        for rank, logit in enumerate(logits[row]):
            is_excluded = above > nucleus or weights[rank] < min_p or 0 < top_k <= rank
            noisy[rank] = logit - temperature * np.log(drawn[row, rank]) - less * is_excluded
            above += weights[rank]
        for place, best in enumerate(np.argsort(-noisy, kind="mergesort")[:count]):
            scores[row, place], tokens[row, place] = noisy[best], ids[row, best]
    return scores, tokens


def warm_up(device: torch.device | str) -> None:
    """A kernel that is compiled at its first use would stall the requests of that moment."""
    draws = Draws.of(np.zeros(1), np.zeros(1), np.ones((1, 4)), device)
    rank(torch.zeros(1, POOL, device=device), draws)

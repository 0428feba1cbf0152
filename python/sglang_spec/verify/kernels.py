"""The sampling operators for a GPU, in Triton. A program handles one row.

No argument is specialised on, so one launch at start-up compiles all that serving needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_spec.verify import noise

_GAMMA, _FIRST, _SECOND = map(tl.constexpr, (noise.GAMMA, noise.FIRST, noise.SECOND))
DRAW_BLOCK, DRAW_WARPS = 4096, 16
MOST_CANDIDATES = 64
TOP_COLUMNS, TOP_WARPS = 1024, 8
_TOP_LINES, _TOP_TILE = tl.constexpr(512), tl.constexpr(16)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * tl.full((), _FIRST, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), _SECOND, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _bits(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    gamma = tl.full((), _GAMMA, tl.uint64)
    stream = _mix(_mix(seed.to(tl.uint64)) + position.to(tl.uint64) * gamma) + gamma
    return _mix(stream + tokens.to(tl.uint64) * gamma) >> 12


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    return -tl.log((bits.to(tl.float64) + 0.5) * tl.full((), 2.0**-52, tl.float64))


@triton.jit(do_not_specialize=range(8))
def draw_kernel(
    probs: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    drawn: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """It needs no sort. Whether the filters keep a token follows from the likelier ones' count and
    mass. If they do not, the winner is among those, and the same pass has found the best of them.
    Most rows take two passes.
    """
    row = tl.program_id(0).to(tl.int64)
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
    winner, least, searching = tl.zeros((), tl.int32), tl.zeros((), tl.float32), row >= 0
    while searching:
        count, rival = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        mass, most = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        best = tl.zeros((), tl.float64)
        for start in range(0, size, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            p = tl.load(probs + row * size + tokens, tokens < size, 0.0)
            p = tl.where(p > least, p, 0.0)  # and so a NaN cannot win
            top = tl.max(p)
            if top > 0:
                count += tl.sum((p > 0).to(tl.int32))
                mass += tl.sum(p)
                most = tl.maximum(most, top)
                # Most GPUs are slow in 64 bits. As -log(u) > 1 - u, few blocks can hold a winner.
                bits = _bits(seed, position, tokens)
                least_noise = (2**24 - 1 - (bits >> 28).to(tl.int32)).to(tl.float32) * 2.0**-24
                if tl.max(p - 0.99 * best.to(tl.float32) * least_noise) > 0:
                    scores = p / tl.where(top_k > 1, _exponential(bits), 1.0)
                    score, place = tl.max(scores, 0, return_indices=True)
                    rival = tl.where(score > best, start + place, rival)
                    best = tl.maximum(best, score)
        in_nucleus = (mass <= top_p) | (top_p >= 1)
        is_kept = (least > 0) & (count < top_k) & in_nucleus & (least >= most * min_p)
        searching = (count > 0) & (is_kept == 0)
        winner = tl.where(searching, rival, winner)
        least = tl.load(probs + row * size + winner)
    tl.store(drawn + row, winner)


def draw(probs: Tensor, *by_row: Tensor) -> Tensor:
    (rows, size), drawn = probs.shape, probs.new_empty(len(probs), dtype=torch.int64)
    inputs = (tensor.contiguous() for tensor in (probs, *by_row))
    draw_kernel[rows,](*inputs, drawn, size, DRAW_BLOCK, num_warps=DRAW_WARPS)
    return drawn


@triton.jit(do_not_specialize=range(9))
def rerank_kernel(
    logits: tl.tensor,
    candidates: tl.tensor,
    keys: tl.tensor,
    settings: tl.tensor,
    new_scores: tl.tensor,
    new_tokens: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    handicap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * size + places, places < size, float("-inf"))
    tokens = tl.load(candidates + row * size + places, places < size, 0)
    temperature, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    weights = tl.exp((scores - tl.max(scores)) / tl.maximum(temperature, 1e-6))
    before = (tl.cumsum(weights, 0) - weights) / tl.sum(weights)
    top_k, top_p = tl.where(top_k > 0, top_k, BLOCK), tl.where(top_p < 1, top_p, 2.0)
    excluded = (places >= top_k) | (before > top_p) | (weights < min_p)
    ids = tokens.to(tl.int32)  # the low `noise.ID_BITS`
    drawn = _exponential(_bits(tl.load(keys + 2 * row), tl.load(keys + 2 * row + 1), ids))
    scores -= temperature * tl.log(drawn.to(tl.float32))
    scores -= tl.where(excluded, tl.where(temperature > 0, handicap, 0.0), 0.0)
    # Every rank must be some token's, even if the model yields NaN.
    scores = tl.where(scores == scores, scores, float("-inf"))
    ours, theirs = scores[:, None], scores[None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (places[None, :] < places[:, None]))
    ranks = tl.sum(ahead.to(tl.int32), 1)
    tl.store(new_scores + row * count + ranks, scores, ranks < count)
    tl.store(new_tokens + row * count + ranks, tokens, ranks < count)


def rerank(
    scores: Tensor, tokens: Tensor, keys: Tensor, settings: Tensor, count: int, handicap: float
) -> tuple[Tensor, Tensor]:
    rows, size = scores.shape
    outputs = scores.new_empty(rows, count), tokens.new_empty(rows, count)
    inputs = (tensor.contiguous() for tensor in (scores, tokens, keys, settings))
    rerank_kernel[rows,](*inputs, *outputs, size, count, handicap, MOST_CANDIDATES)
    return outputs


@triton.jit
def _logits_at(logits: tl.tensor, tokens: tl.tensor, size: tl.tensor) -> tl.tensor:
    own = tl.load(logits + tokens, tokens < size, float("-inf")).to(tl.float32)
    return tl.where(own == own, own, float("-inf"))


@triton.jit(do_not_specialize=range(5))
def top_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """It reads the row once, as lines of BLOCK columns, and keeps each column's best. Each pick
    then reads only its own column again. Equal logits go by column, and then by line."""
    row, columns, lines = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK),
        tl.arange(0, _TOP_LINES),
    )
    logits, tile = logits + row * size, tl.arange(0, _TOP_TILE)[:, None] * BLOCK + columns
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, size, _TOP_TILE * BLOCK):
        best = tl.maximum(best, tl.max(_logits_at(logits, start + tile, size), 0))
    last_score, last_token = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)
    for rank in range(count):
        score, column = tl.max(best, 0, return_indices=True)
        own = lines * BLOCK + column
        values = _logits_at(logits, own, size)
        is_tie = (score == last_score) & (column == last_token % BLOCK)
        is_left = (values == score) & (own > tl.where(is_tie, last_token, -1))
        last_score, last_token = score, tl.min(tl.where(is_left, own, size))
        is_left = (values < score) | (is_left & (own > last_token))
        best = tl.where(columns == column, tl.max(tl.where(is_left, values, float("-inf"))), best)
        tl.store(scores + row * count + rank, score)
        tl.store(tokens + row * count + rank, tl.where(score > float("-inf"), last_token, 0))


def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, in one launch."""
    rows, size = logits.shape
    if size > _TOP_LINES.value * TOP_COLUMNS:
        scores, tokens = logits.topk(count)
        return scores.float(), tokens
    scores = logits.new_empty(rows, count, dtype=torch.float32)
    tokens = logits.new_empty(rows, count, dtype=torch.int64)
    inputs = logits.contiguous(), scores, tokens, size, count, TOP_COLUMNS
    top_kernel[rows,](*inputs, num_warps=TOP_WARPS)
    return scores, tokens

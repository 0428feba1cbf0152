"""Sampling whose result depends only on the distribution, the seed and the position.

Each token id gets its own exponential noise E, and the token with the largest p / E wins, which
is an exact draw from p (the Gumbel-max trick). A drafter that knows the seed knows the noise, and
so tends to draw the same token; yet nothing that it sends can change the target's draw.
"""

import torch

from sglang_spec.verify.device import is_asynchronous

# The constants of SplitMix64, as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64
# Nearly every nucleus is smaller than this, and a full sort costs a CPU ten times as much.
_LIKELY_NUCLEUS = 256
_NOISE_AT_ONCE = 2**24


def _shift(x: torch.Tensor, bits: int) -> torch.Tensor:
    """An unsigned right shift."""
    return (x >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def _mix_high_bits(x: torch.Tensor) -> torch.Tensor:
    """The highest 31 are those of `_mix`."""
    x = _shift(x, 30).bitwise_xor_(x).mul_(_FIRST)
    return _shift(x, 27).bitwise_xor_(x).mul_(_SECOND)


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = _mix_high_bits(x)
    return _shift(x, 31).bitwise_xor_(x)


def streams(seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """[rows, 1]: what each row's noise starts from.

    seeds, positions: [rows]. A position is the index, in the whole text, of the token to draw.
    """
    return (_mix(_mix(seeds) + positions.long() * _GAMMA) + _GAMMA)[:, None]


def noise(stream: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Exponential noise [rows, n], in fp64, for the int64 `tokens` [rows, n] or [n]."""
    bits = _shift(_mix(stream.add(tokens, alpha=_GAMMA)), 12)
    return bits.double().add_(0.5).mul_(2.0**-52).log_().neg_()


def rough_noise(stream: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`noise` in fp32 and in fewer operators, for a drafter."""
    share = _mix_high_bits(stream.add(tokens, alpha=_GAMMA)).mul(2.0**-64).remainder_(1)
    return share.log_().neg_()


def kept(ranked: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor) -> torch.Tensor:
    """Which of the falling probabilities `ranked` [rows, n] pass top-k and top-p."""
    ranks = torch.arange(ranked.shape[1], device=ranked.device)
    in_nucleus = (ranked.cumsum(1) - ranked <= top_ps[:, None]) | (top_ps[:, None] >= 1)
    return (ranks < top_ks[:, None]) & in_nucleus


def restrict(
    probs: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor, min_ps: torch.Tensor
) -> torch.Tensor:
    """Zeroes what the filters exclude from probs [rows, vocabulary]. Equal values fare alike."""
    size, looks = probs.shape[1], not is_asynchronous(probs.device)
    limited = (top_ks < size) | (top_ps < 1)
    for width in (min(_LIKELY_NUCLEUS, size), size) if looks else (size,):
        ranked = probs.topk(width).values
        keep = kept(ranked, top_ks, top_ps)
        if width == size or not (keep[:, -1] & limited).any():
            break
    least = ranked.masked_fill(~keep, torch.inf).amin(1) * limited
    least = torch.maximum(least, ranked[:, 0] * min_ps)
    return probs.masked_fill(probs < least[:, None], 0)


def draw(weights: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """One token for each row of weights [rows, vocabulary], which need not sum to 1."""
    tokens = torch.arange(weights.shape[1], device=weights.device)
    # On a CPU a row's noise fits the cache; on a GPU this bounds the memory.
    step = _NOISE_AT_ONCE // len(tokens) + 1 if is_asynchronous(weights.device) else 1
    parts = zip(weights.split(step), streams(seeds, positions).split(step), strict=True)
    return torch.cat([(part / noise(stream, tokens)).argmax(1) for part, stream in parts])

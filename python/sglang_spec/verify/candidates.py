"""On the drafter: from logits to the tokens that the target is likely to pick."""

from collections.abc import Sequence

import torch

from sglang_spec.protocol.guesses import Candidates
from sglang_spec.protocol.messages import Sampling
from sglang_spec.verify import sampling

COUNT = 5
MIN_CONFIDENCE = 0.008
# A target's best token is the drafter's best more often than the drafter's own softmax says.
SHARPNESS = 1.5
_POOL = 64  # tokens that take part in a draw; noise seldom lifts one from further down
_GREEDY_POOL = 16
_BLOCK = 64


def _best(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, which is slow on a CPU, over only the blocks that can hold the answer."""
    rows, size = logits.shape
    if not logits.is_cpu or size % _BLOCK or size < 4 * count * _BLOCK:
        best = logits.topk(min(count, size))
        return best.values, best.indices
    blocks = logits.view(rows, -1, _BLOCK).amax(2).topk(count, sorted=False).indices
    tokens = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).view(rows, -1)
    best = logits.gather(1, tokens).topk(count)
    return best.values, tokens.gather(1, best.indices)


def propose(
    logits: torch.Tensor,
    samplings: Sequence[Sampling | None],
    positions: Sequence[int],
    vocabulary: torch.Tensor | None = None,
) -> list[Candidates]:
    """logits: [rows, vocabulary]. A position is the guessed token's, in the target's text.

    `vocabulary` is the token of each column, if not all have one.
    """
    sampled = [(row, s) for row, s in enumerate(samplings) if s is not None]
    scores, tokens = _best(logits, _POOL if sampled else _GREEDY_POOL)
    scores, tokens = scores.cpu(), (tokens if vocabulary is None else vocabulary[tokens]).cpu()
    if sampled:
        rows = [row for row, _ in sampled]
        where = torch.tensor(positions)[rows]
        scores[rows] = _with_noise(scores[rows], tokens[rows], [s for _, s in sampled], where)
    best = (scores * SHARPNESS).softmax(1).nan_to_num_(0).topk(min(COUNT, scores.shape[1]))
    return [
        [(token, min(p, 1.0)) for token, p in zip(row, chances, strict=True) if p >= MIN_CONFIDENCE]
        for row, chances in zip(
            tokens.gather(1, best.indices).tolist(), best.values.tolist(), strict=True
        )
    ]


def _with_noise(
    scores: torch.Tensor, tokens: torch.Tensor, samplings: list[Sampling], positions: torch.Tensor
) -> torch.Tensor:
    """With the target's noise added to the logits, sampling is a greedy choice again."""
    settings = torch.tensor(
        [(s.temperature, s.top_k or _POOL, s.top_p, s.min_p) for s in samplings]
    )
    temperatures, top_ks, top_ps, min_ps = settings.T
    probs = (scores / temperatures[:, None]).softmax(1)
    allowed = sampling.kept(probs, top_ks, top_ps) & (probs >= probs[:, :1] * min_ps[:, None])
    noise = sampling.noise(torch.tensor([s.seed for s in samplings]), positions, tokens)
    # The target filters by its own probabilities, so a token that we would exclude may yet win.
    return scores.sub(temperatures[:, None] * noise.log().float() + 2.0 * ~allowed)

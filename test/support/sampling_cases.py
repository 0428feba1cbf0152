"""Seeded arguments for the sampling operators, with every kind of filter among the rows."""

import numpy as np
import torch

from sglang_spec.verify import candidates


def draws(rows, size):
    """Probabilities are multiples of 2**-20, so many are equal and sums are exact in any order."""
    rng = np.random.default_rng(0)
    weights = rng.random((rows, size)) ** rng.choice((1, 30, 1000), (rows, 1))
    probs = np.floor(weights / weights.sum(1, keepdims=True) * 2**20) / 2**20
    return (
        torch.tensor(probs, dtype=torch.float32),
        torch.tensor(rng.integers(0, 2**63, rows)),
        torch.tensor(rng.integers(0, 10**6, rows)),
        torch.tensor(rng.choice((1, 2, 20, 400, 2**30, 2**30), rows), dtype=torch.int32),
        torch.tensor(rng.choice((0.01, 0.5, 0.95, 1, 1), rows), dtype=torch.float32),
        torch.tensor(rng.choice((0, 0, 0.125), rows), dtype=torch.float32),
    )


def reranks(rows, size):
    rng = np.random.default_rng(1)
    scores = -np.sort(rng.normal(0, 3, (rows, size)))
    tokens = [rng.choice(150_000, size, replace=False) for _ in range(rows)]
    choices = (0, 0.6, 1.5), (0, 3, 20), (0.5, 0.95, 1), (0, 0.1)
    return (
        torch.tensor(scores, dtype=torch.float32),
        torch.tensor(np.array(tokens) + (rng.integers(0, 2, (rows, 1)) << 40)),  # as with aliases
        torch.tensor(rng.integers(0, 2**63, (rows, 2))),
        torch.tensor(np.column_stack([rng.choice(c, rows) for c in choices]), dtype=torch.float32),
        16,
        2.0,
    )


def tops(size):
    """Logits that all differ, that tie often, that all tie, that peak in one of the kernel's
    columns, that are mostly masked, and that are NaN."""
    logits = torch.randn(6, size, generator=torch.Generator().manual_seed(size))
    logits[1], logits[2], logits[4, 3:], logits[5] = logits[1].round(), 1, -torch.inf, torch.nan
    logits[3, 5::1024] = (10 + logits[3, 5::1024]).round()
    return logits


def assert_top(logits, scores, tokens):
    assert torch.equal(scores, candidates.top(logits, scores.shape[1])[0])
    assert not tokens[~(is_real := scores > -torch.inf)].any()
    assert torch.equal(logits.float().gather(1, tokens)[is_real], scores[is_real])
    assert all(
        len(own[real].unique()) == real.sum() for own, real in zip(tokens, is_real, strict=True)
    )

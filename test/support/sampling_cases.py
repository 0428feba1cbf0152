"""Seeded arguments for the sampling operators, with every kind of filter among the rows."""

import numpy as np
import torch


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

"""Compares two arms that took turns on each request."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import bootstrap

Counts = Sequence[tuple[float, float]]  # for each request, such as its tokens and its seconds


def rate(counts: Counts) -> float:
    return float(np.divide(*np.sum(counts, axis=0)))


def gain(ours: Counts, theirs: Counts) -> str:
    """Our rate over theirs, with its 95% interval."""

    def ratio(*columns: np.ndarray, axis: int = -1) -> np.ndarray:
        sums = [column.sum(axis) for column in columns]
        return sums[0] / sums[1] / (sums[2] / sums[3])

    columns = np.hstack([ours, theirs]).T
    interval = bootstrap(columns, ratio, paired=True, method="percentile", rng=0)
    low, high = interval.confidence_interval
    return f"{ratio(*columns):.2f}x ({low:.2f}-{high:.2f})"

"""Finds how this CPU best streams weights, for each number of rows.

How far ahead to fetch, and in how many streams, differs between CPUs, and between row counts on one
CPU. Some stream faster with a few spare rows of work, which pace the fetches. No choice here can
change a result.
"""

import itertools
import statistics
import time
from collections.abc import Sequence

import torch

from sglang_spec.cpu.native import Order, library
from sglang_spec.cpu.ops import Weight, linear

LEADS = (512, 2048, 6144, 12288)  # bytes
READS = (
    *((lead, Order.ONE_STREAM) for lead in LEADS),
    (0, Order.SCATTERED),
    (1024, Order.IN_TURNS),
)
REPEATS = 15
SAMPLE_BYTES = 16 * 2**20


def tune(weights: Sequence[Weight]) -> None:
    """Takes about a second. Goes through the model's own matrices, so that they come from RAM."""
    kernels = library()
    target = min(SAMPLE_BYTES, statistics.median_high(w.tensor.nbytes for w in weights))
    shape = min(weights, key=lambda w: abs(w.tensor.nbytes - target)).tensor.shape
    samples = itertools.cycle([weight for weight in weights if weight.tensor.shape == shape])
    heights = range(1, kernels.tile_rows + 1)
    x = torch.ones(kernels.tile_rows, shape[1], dtype=next(samples).tensor.dtype)
    times: dict[tuple[int, tuple[int, Order]], list[float]]
    times = {choice: [] for choice in itertools.product(heights, READS)}
    for _, (rows, read) in itertools.product(range(REPEATS), times):
        kernels.tune(rows, 0, *read)
        start = time.perf_counter()
        linear(x[:rows], next(samples))
        times[rows, read].append(time.perf_counter() - start)
    for rows in heights:
        # Spare rows must win by more than noise does.
        _, height, read = min(
            (statistics.median(spent) * (1.03 if height > rows else 1), height, read)
            for (height, read), spent in times.items()
            if height >= rows
        )
        kernels.tune(rows, height - rows, *read)

"""What this machine allows at best."""

import ctypes
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from huggingface_hub import hf_hub_download

from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.summary import decoding, summarize
from sglang_spec.cli.terminal import say
from sglang_spec.cpu.machine import lazy_zeros

BYTES, PASSES = 2**31, 5


def bandwidth(cores: Sequence[int]) -> float:
    """Bytes a second that those cores read: the best pass of three ways to read.

    Comparing reads two streams at once, which some CPUs do faster than one.
    """
    search, compare = ctypes.CDLL(None).memchr, ctypes.CDLL(None).memcmp
    compare.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    search.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)
    parts = lazy_zeros(BYTES).fill_(1).chunk(len(cores))

    def seconds(read) -> float:
        def on_core(core: int, part: torch.Tensor) -> None:
            os.sched_setaffinity(0, {core})
            torch.set_num_threads(1)
            read(part)

        start = time.perf_counter()
        with ThreadPoolExecutor(len(cores)) as threads:
            list(threads.map(on_core, cores, parts))
        return time.perf_counter() - start

    reads = (
        lambda part: search(part.data_ptr(), 0, len(part)),
        lambda part: compare(part.data_ptr(), part.data_ptr() + len(part) // 2, len(part) // 2),
        lambda part: part.view(torch.float32).sum(),
    )
    return BYTES / min(map(seconds, reads * PASSES))


def show(results: Results, model: str, cores: Sequence[int]) -> None:
    """For a baseline and one variant, at one request."""
    plain, ours = summarize(results)[:2]
    speed = bandwidth(cores)
    limit = speed / os.path.getsize(hf_hub_download(model, "model.safetensors"))
    rate = plain.spread(decoding).median
    say(f"{speed / 1e9:.1f} GB/s allow {limit:.2f} steps/s. Plain decoding has {rate / limit:.0%}.")
    seconds = sum(run.target.counters["round_seconds.verify"] for run in ours.runs)
    verifies = sum(timing.verify_ct for timing in ours.timings)
    length = sum(timing.output_tokens - 1 for timing in ours.timings) / verifies
    cost = seconds / verifies * rate
    say(f"{length:.2f} tokens for a verify of {cost:.2f} plain steps allow {length / cost:.2f}x.")

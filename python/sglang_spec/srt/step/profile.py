"""Measures what steps cost on this server, or reads that from the last launch."""

import hashlib
import itertools
import logging
import os
import time
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
from sglang.srt.runtime_context import get_parallel

from sglang_spec import __version__
from sglang_spec.config.folders import user_cache
from sglang_spec.policy.cost import FORMAT_VERSION, MAX_ROWS, Profile, read_profile
from sglang_spec.srt.cpu.platform import ATTENTION_BACKEND, describe_hardware
from sglang_spec.srt.cpu.pool import CpuKvPool
from sglang_spec.srt.options import options_of
from sglang_spec.srt.releases import version
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.verify import candidates, sampling
from sglang_spec.verify.device import is_asynchronous
from sglang_spec.verify.layout import Layout

logger = logging.getLogger(__name__)

SMALL_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24)
REPEATS, TRIES = 3, 3  # of a step, and of the whole profile
QUICK_S = 0.005
LONG_CONTEXT, LOADED = 1024, 32  # tokens, and requests
Shape = tuple[tuple[int, ...], int]  # rows of each request, and the context of each


class StepRunner(Protocol):
    model_runner: Any
    width: int  # the most rows of a request
    widths: tuple[int, ...]  # that it pads requests to, if it does
    usual_width: int  # the widest whose attention is that of a large batch's steps

    def trial(self, layout: Layout, rows: torch.Tensor) -> torch.Tensor: ...


def load_or_measure(
    steps: StepRunner, ranks: Ranks, file: str | None, most_rows: int = MAX_ROWS
) -> Profile:
    key = _key(steps)
    path = Path(file) if file else _default_path(key)
    profile = ranks.share(_load(path, key) if ranks.is_leader else None)
    profiler = _Profiler(steps, ranks, most_rows)
    for _ in range(TRIES):
        if profile and not profile.is_disturbed:
            break
        logger.info("sglang-spec: measuring the cost of a step")
        with torch.no_grad():
            profile = profiler.measure(key)
        if ranks.is_leader and not profile.is_disturbed:
            _store(path, profile)
    assert profile
    if profile.is_disturbed:
        logger.warning("sglang-spec: the machine is too busy to measure on, which may cost speed.")
        if ranks.is_leader and file:  # commands read that file, but no launch will use it
            _store(path, profile)
    return profile


def _key(steps: StepRunner) -> dict[str, str]:
    runner = steps.model_runner
    key = {
        "model": runner.model_config.model_path,
        "parameters": sum(p.numel() for p in runner.model.parameters()),
        "precision": (runner.dtype, runner.model_config.quantization, runner.kv_cache_dtype),
        "hardware": describe_hardware(),
        "tp_size": get_parallel().tp_size,
        "attention": runner.prefill_attention_backend_str,
        "graphs": getattr(runner.decode_cuda_graph_runner, "capture_bs", None),
        "width": steps.width,
        "software": f"sglang {version.installed()}, sglang-spec {__version__}",
    }
    # A key that says nothing of this is of steps that are unpadded, or all have the full width.
    if len(steps.widths) > 1:
        key["padding"] = f"each request to one of {steps.widths} rows"
    elif not steps.widths and runner.prefill_attention_backend_str != ATTENTION_BACKEND:
        key["padding"] = "the whole step to a graph's rows"
    if runner.spec_algorithm.is_none():
        key["role"] = f"draft rows, from {options_of(runner.server_args).draft_weights} weights"
    return {name: str(value) for name, value in key.items()}


def _default_path(key: dict[str, str]) -> Path:
    digest = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]
    return user_cache() / f"cost-{digest}.json"


def _set_up(key: dict[str, str]) -> dict[str, str]:
    """A file that the operator has named outlasts our own releases."""
    set_up = key | {"software": key.get("software", "").partition(",")[0]}
    if key.get("attention") == ATTENTION_BACKEND:
        set_up.pop("width", None)  # there a step costs by its rows alone
    return set_up


def _load(path: Path, key: dict[str, str]) -> Profile | None:
    if not os.path.exists(path):
        return None
    try:
        profile = read_profile(path.read_bytes())
    except (OSError, ValueError) as error:
        logger.warning("sglang-spec: cannot use the cost profile %s: %s", path, error)
        return None
    if _set_up(profile.key) != _set_up(key):
        logger.info("sglang-spec: %s was measured on another set-up", path)
        return None
    logger.info("sglang-spec: step costs are from %s", path)
    return profile


def _store(path: Path, profile: Profile) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(profile)))
        if path.is_file():
            path.replace(path.with_name(f"{path.name}.old"))
        partial.replace(path)
        logger.info("sglang-spec: step costs are in %s", path)
    except OSError as error:
        logger.warning("sglang-spec: cannot keep the cost profile: %s", error)


def _key_slopes(
    widths: list[int], key_s: list[float], may_leap: bool
) -> tuple[float, float, float]:
    """From what a cached token costs at each width to a profile's last three fields."""
    first = int(may_leap and len(widths) > 2)
    per_pair = max(0.0, key_s[-1] - key_s[first]) / max(1, widths[-1] - widths[first])
    leap = max(0.0, key_s[first] - key_s[0] - per_pair * (widths[first] - 1))
    return max(0.0, key_s[0] - per_pair), per_pair, leap


class _Profiler:
    """Runs before any request, so it may use any row of the table and any slot of the pool."""

    def __init__(self, steps: StepRunner, ranks: Ranks, most_rows: int) -> None:
        self._runner, self._step, self._ranks = steps.model_runner, steps, ranks
        table = self._runner.req_to_token_pool.req_to_token
        self._most_requests = min(self._runner.req_to_token_pool.size, 512)
        self._most_rows = min(most_rows, steps.usual_width * self._most_requests)
        self._slots = self._runner.max_total_num_tokens
        limit = min(table.shape[1], self._runner.model_config.context_len, self._slots)
        self._long = max(1, min(LONG_CONTEXT, limit - self._step.width - 1))
        self._is_asynchronous = is_asynchronous(self._runner.device)
        self._random = torch.Generator().manual_seed(0)
        self._least: dict[Shape, float] = {}  # over all tries
        self._many = 0

    def measure(self, key: dict[str, str]) -> Profile:
        width, widths = self._step.width, self._step.widths
        pool = self._runner.token_to_kv_pool
        for buffer in (*pool.k_buffer, *pool.v_buffer) if isinstance(pool, CpuKvPool) else ():
            buffer[: self._long + width + 1] = 0  # memory that was never written reads too fast
        self._time(self._spread(2))  # the first pass is slow
        # Where steps are quick, what a request adds shows above the noise only for many.
        is_quick = self._time(self._spread(1)) < QUICK_S
        many = self._many = self._many or min(64 if is_quick else 8, self._most_requests)
        # A backend that pads has no use for other sizes than it pads to.
        sizes = (1, *widths, *range(width, 9 * width, width)) if widths else SMALL_ROWS
        # The time leaps where a step outgrows a graph.
        graphs = getattr(self._runner.decode_cuda_graph_runner, "capture_bs", ()) if widths else ()
        edges = {(size + more) * width for size in graphs for more in (0, 1)}
        rows = sorted(n for n in {*sizes, *edges} if n <= self._most_rows)
        # Attention shows in a batch of long texts. A CPU's is the same for a single one.
        most = min(LOADED, self._most_requests, self._most_rows // min(8, width))
        loaded = most if self._is_asynchronous else 1
        loads = sorted({1, min(widths[1:2] or (2,)), min(8, width)} if width > 1 else {1})
        probes = [((own,) * loaded, context) for own in loads for context in (1, self._long)]
        shapes = [*map(self._spread, rows), self._spread(many), ((1,) * many, 1), *probes]
        is_retry, times = len(self._least) > 2, self._least
        for shape in [] if is_retry else [*dict.fromkeys(shapes)] * REPEATS:
            self._time(shape)
        # Once the step is bound by compute, the curve goes on as a straight line.
        while 2 * rows[-1] <= self._most_rows:
            if (larger := self._spread(2 * rows[-1])) not in times:
                if times[self._spread(rows[-1])] >= 4 * times[self._spread(1)]:
                    break
                self._time(larger)
                self._time(larger)
            rows.append(2 * rows[-1])
        seconds = [times[self._spread(n)] for n in rows]
        # Noise may have hit every sample of a step that is slower than a larger one, or that costs
        # more for each row than a smaller one. The second may also be a kernel's tile.
        for _, i in itertools.product(range(REPEATS), range(len(rows))):
            is_dearer = i > 0 and seconds[i] / rows[i] > 1.1 * seconds[i - 1] / rows[i - 1]
            if is_dearer or seconds[i] > 1.1 * min(seconds[i:]):
                seconds[i] = self._time(self._spread(rows[i]))
        per_request = max(0.0, times[(1,) * many, 1] - times[self._spread(many)]) / max(1, many - 1)
        per_request *= min(widths, default=1) == 1  # else those requests had a whole width each
        keys = [(times[(n,) * loaded, self._long] - times[(n,) * loaded, 1]) for n in loads]
        slopes = _key_slopes(
            loads, [time / loaded / self._long for time in keys], self._is_asynchronous
        )
        return Profile(FORMAT_VERSION, key, rows, seconds, per_request, *slopes)

    def _spread(self, rows: int) -> Shape:
        """So many rows, in as few requests as will hold them."""
        whole, rest = divmod(rows, self._step.usual_width)
        return (self._step.usual_width,) * whole + (rest,) * bool(rest), 1

    def _pick(self, logits: torch.Tensor) -> torch.Tensor:
        """What a served step does with its logits. Over a large vocabulary that counts."""
        if self._runner.spec_algorithm.is_none():
            return candidates.rank(logits)[1][:, 0]
        if is_asynchronous(logits.device):  # it draws for every row, and a CPU only for a few
            return sampling.draw_any(logits.copy_(logits.div_(0.7).softmax(1)))
        return logits.argmax(1)

    def _time(self, shape: Shape) -> float:
        """The least yet, for noise only ever adds time. Live steps correct the level."""
        seconds = self._run(shape)
        self._least[shape] = min(seconds, self._least.get(shape, seconds))
        return self._least[shape]

    def _run(self, shape: Shape) -> float:
        (counts, context), runner = shape, self._runner
        # Unlike equal tokens, random ones wake as many experts as real ones do.
        tokens = torch.randint(
            runner.model_config.vocab_size, (sum(counts),), generator=self._random
        )
        chains = [(t.tolist(), [0, *range(len(t) - 1)]) for t in tokens.split(counts)]
        layout = Layout.of(chains, [context] * len(counts))
        length = context + self._step.width
        slots = torch.arange(len(counts) * length).view(-1, length) % self._slots + 1
        runner.req_to_token_pool.req_to_token[1 : len(counts) + 1, :length] = slots.to(
            runner.device
        )
        start = time.perf_counter()
        rows = torch.arange(1, len(counts) + 1, device=runner.device)
        self._pick(self._step.trial(layout, rows)).tolist()
        runner.shared_read_done_event = None  # or SGLang takes it for that of its first step
        return self._ranks.share(time.perf_counter() - start)

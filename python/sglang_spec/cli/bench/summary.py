"""Puts repeats together, and each arm beside its baselines."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Callable, Iterable

from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.metrics import Percentiles, Timing, ratio
from sglang_spec.cli.bench.results import Kind, Results, Run, ServerRun
from sglang_spec.cli.load import Load

Figure = Callable[[Run], float | None]


@dataclasses.dataclass(frozen=True)
class Spread:
    """Over repeats."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(statistics.median(known), min(known), max(known)) if known else None


def decoding(run: Run) -> float | None:
    return run.metrics.decode_tokens_per_s


def per_user(run: Run) -> float | None:
    return run.metrics.user_tokens_per_s


def end_to_end(run: Run) -> float | None:
    return run.metrics.tokens_per_s


def of_task(task: str) -> Figure:
    return lambda run: metrics.user_speed([t for t in run.requests if t.task == task])


@dataclasses.dataclass(frozen=True)
class Row:
    """One arm under one load."""

    arm: str
    kind: Kind
    load: Load
    runs: list[Run]
    baselines: list[Run]  # of every kind and repeat, under the same load

    @property
    def timings(self) -> list[Timing]:
        return [timing for run in self.runs for timing in run.requests]

    def spread(self, figure: Figure) -> Spread | None:
        return Spread.of(map(figure, self.runs))

    def speedup(self, figure: Figure = decoding, over: Kind = "baseline") -> Spread | None:
        return Spread.of(self.ratios(figure, over))

    def ratios(self, figure: Figure, over: Kind = "baseline") -> list[float | None]:
        """Compares within a repeat, whose runs are close in time, so that drift cancels."""
        return [ratio(figure(run), figure(base)) for run, base in self._pairs(over)]

    def repeats(self) -> "list[Row]":
        return [dataclasses.replace(self, runs=[run]) for run in self.runs]

    @property
    def targets(self) -> list[ServerRun]:
        return [run.target for run in self.runs if run.target]

    def tenant_latency(
        self, latency: Callable[[list[Timing]], Percentiles | None]
    ) -> tuple[Percentiles, Percentiles] | None:
        """With drafting and without, over the requests that both runs of a repeat got to."""
        ours: list[Timing] = []
        theirs: list[Timing] = []
        for run, base in self._pairs("baseline"):
            if run.tenants and base.tenants:
                alone = {timing.name: timing for timing in base.tenants.requests}
                shared = [timing for timing in run.tenants.requests if timing.name in alone]
                ours += shared
                theirs += [alone[timing.name] for timing in shared]
        drafting, idle = latency(ours), latency(theirs)
        return (drafting, idle) if drafting and idle else None

    def _pairs(self, kind: Kind) -> list[tuple[Run, Run]]:
        bases = {run.repeat: run for run in self.baselines if run.kind == kind}
        return [(run, bases[run.repeat]) for run in self.runs if run.repeat in bases]


def summed(servers: Iterable[ServerRun]) -> dict[str, float]:
    """Their counters."""
    totals: Counter[str] = Counter()
    for server in servers:
        totals.update(server.counters)
    return dict(totals)


def summarize(results: Results) -> list[Row]:
    groups: dict[Load, dict[str, list[Run]]] = {}
    for run in results.runs:
        groups.setdefault(run.load, {}).setdefault(run.arm, []).append(run)
    rows = []
    for load, arms in groups.items():
        baselines = [run for runs in arms.values() for run in runs if run.kind != "variant"]
        rows += [Row(arm, runs[0].kind, load, runs, baselines) for arm, runs in arms.items()]
    return rows

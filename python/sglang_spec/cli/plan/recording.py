"""What a result file of `bench` tells about the models, the drafter and the network."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from sglang_spec.cli.bench.results import Results, ServerRun
from sglang_spec.cli.bench.summary import Row, Spread, decoding, summarize
from sglang_spec.cli.errors import CommandError
from sglang_spec.config.live import LIVE
from sglang_spec.policy.cost import FORMAT_VERSION, Profile
from sglang_spec.policy.simulation.scenario import MAX_LENGTH, MAX_ROUND_TRIP_S, MAX_USERS, Workload

_TELLING_SPREAD = 1.5  # of the rows in a step, between runs, to tell a row's cost from a step's


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One arm under one load, over its repeats."""

    arm: str
    workload: Workload
    settings: Mapping[str, object]
    drafters: int
    round_trip_s: float
    speedup: float | None
    accept_length: float | None
    plain_tokens_per_s: float | None
    counters: Mapping[str, float]  # the target's and the drafters', whose names differ

    def total(self, prefix: str) -> float:
        return sum(n for name, n in self.counters.items() if f"{name}.".startswith(f"{prefix}."))

    @property
    def drafted_rounds(self) -> float:
        return self.total("request_rounds") - self.total("fallbacks")

    @property
    def accepted_per_draft(self) -> float:
        return self.total("draft_tokens.accepted") / self.drafted_rounds

    @property
    def lookup_share(self) -> float:
        looked_up = sum(self.total(f"source_tokens.{s}.accepted") for s in ("lookup", "both"))
        return min(1.0, looked_up / max(1.0, self.total("draft_tokens.accepted")))


def read_measurements(path: Path) -> list[Measurement]:
    """Those that can be simulated, the lightest load first."""
    results = Results.read(path)
    warm = bool(results.settings.get("warm_cache"))
    try:
        found = [_measurement(row, warm) for row in summarize(results) if _is_modelled(row)]
    except ValueError as error:
        raise CommandError(f"{path} is damaged: {error}.") from None
    if not found:
        raise CommandError(
            f"{path} has no run to learn from: measure a speculating target with --concurrency, "
            "and without --tenants."
        )
    return sorted(found, key=lambda measurement: measurement.workload.users)


def _is_modelled(row: Row) -> bool:
    run = row.runs[0]
    if row.kind != "variant" or row.load.rate or row.load.tenants or run.target is None:
        return False
    return all(server.settings.get("state", "on") == "on" for server in (run.target, *run.drafters))


def _measurement(row: Row, warm: bool) -> Measurement:
    targets = [run.target for run in row.runs if run.target]
    lengths = tuple((t.prompt_tokens, t.output_tokens) for t in row.runs[0].requests)
    if not lengths or not all(0 < n <= MAX_LENGTH for pair in lengths for n in pair):
        raise ValueError(f"a run needs prompts and answers of 1 to {MAX_LENGTH} tokens")
    if not 0 < row.load.concurrency <= MAX_USERS:
        raise ValueError(f"a concurrency must be from 1 to {MAX_USERS}")
    round_trips = (
        value
        for target in targets
        for name, value in target.estimates.items()
        if name.startswith("round_trip_seconds.")
    )
    speedup = row.speedup()
    return Measurement(
        arm=row.arm,
        workload=Workload(row.load.concurrency, lengths, endless=False, warm_cache=warm),
        settings={k: v for k, v in targets[0].settings.items() if k in LIVE["target"]},
        drafters=min(max(1, targets[0].drafters_up), row.load.concurrency),
        round_trip_s=min(_median(round_trips) or 0.0, MAX_ROUND_TRIP_S),
        speedup=speedup.median if speedup else None,
        accept_length=_median(run.metrics.accept_length for run in row.runs),
        plain_tokens_per_s=_median(decoding(r) for r in row.baselines if r.kind == "baseline"),
        counters=_summed([*targets, *(drafter for run in row.runs for drafter in run.drafters)]),
    )


def _median(values: Iterable[float | None]) -> float | None:
    spread = Spread.of(value for value in values if value and 0 < value < math.inf)
    return spread.median if spread else None


def _summed(servers: list[ServerRun]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for server in servers:
        for name, count in server.counters.items():
            if not 0 <= count < 1e18:
                raise ValueError(f"the counter {name[:40]} is {count}")
            totals[name] += count
    return totals


def drafter_profile(measurements: list[Measurement]) -> Profile | None:
    """Fits a step's time to a constant, a cost for each row, and one for each request."""
    drafting, reading = [], []  # the mean step of a run: 1, rows, requests, seconds
    for m in measurements:
        read = m.total("drafter_prefill_tokens")
        if m.total("drafter_steps.prefill") and not read:  # an earlier release prefilled them all
            read = m.total("prompt_tokens.sent")
        if (steps := m.total("drafter_steps.alone")) and m.total("drafter_seconds.alone"):
            rows = max(1.0, (m.total("drafted_rows") - read) / steps)
            requests = min(rows, m.workload.users / m.drafters)
            drafting.append((1.0, rows, requests, m.total("drafter_seconds.alone") / steps))
        if (steps := m.total("drafter_steps.prefill")) and m.total("drafter_seconds.prefill"):
            reading.append((1.0, read / steps, 1.0, m.total("drafter_seconds.prefill") / steps))
    if not drafting:
        return None
    steps_seen, sizes = np.array(drafting + reading), [rows for _, rows, _, _ in drafting]
    most = 1 + bool(reading) + (max(sizes) >= _TELLING_SPREAD * min(sizes))
    for terms in range(most, 1, -1):
        relative = steps_seen[:, :terms] / steps_seen[:, 3:]
        costs = np.linalg.lstsq(relative, np.ones(len(relative)), rcond=None)[0]
        if costs.min() > 0:
            return _profile(*costs.tolist())
    return _profile(statistics.median(seconds for *_, seconds in drafting))


def _profile(step_s: float, row_s: float = 0.0, request_s: float = 0.0) -> Profile | None:
    try:
        seconds = [step_s + row_s, step_s + 2 * row_s]
        return Profile(FORMAT_VERSION, {}, [1, 2], seconds, request_s, 0.0, 0.0)
    except ValueError:
        return None

"""What a result file of `bench` tells about the models, the drafter and the network."""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.summary import Row, decoding, summarize, summed
from sglang_spec.cli.errors import CommandError
from sglang_spec.config.live import LIVE
from sglang_spec.policy.cost import Profile
from sglang_spec.policy.estimate.predict import plain_batch
from sglang_spec.policy.estimate.profiles import fitted
from sglang_spec.policy.estimate.rounds import Lengths

MAX_USERS, MAX_LENGTH, MAX_ROUND_TRIP_S = 1024, 2**18, 1.0
_OF_A_ROUND = {*LIVE["target"]} - {"drafters", "remote"}  # those two say where prompts may go


class Measurement(NamedTuple):
    """One arm under one load, over its repeats."""

    arm: str
    users: int
    plain_batch: float  # the mean one, which is smaller because a batch dwindles as a run ends
    lengths: Lengths
    settings: Mapping[str, object]
    drafters: int
    round_trip_s: float
    interference: float  # by which the drafter's work slowed a verify
    speedup: float | None
    standalone_speedup: float | None  # of `bench --rival`
    accept_length: float | None
    plain_tokens_per_s: float | None
    counters: Mapping[str, float]  # the target's and the drafters', whose names differ

    def total(self, prefix: str) -> float:
        return sum(n for name, n in self.counters.items() if f"{name}.".startswith(f"{prefix}."))

    @property
    def fill(self) -> float:
        """Our mean batch over plain decoding's. With drafts, equal answers do not end together."""
        batch = self.total("request_rounds") / max(1, self.total("rounds")) or self.plain_batch
        return min(max(1, batch), self.users) / self.plain_batch

    @property
    def lookup_share(self) -> float:
        looked_up = sum(self.total(f"source_tokens.{s}.accepted") for s in ("lookup", "both"))
        return min(1.0, looked_up / max(1.0, self.total("draft_tokens.accepted")))


def read_measurements(path: Path) -> list[Measurement]:
    """Those that the formula covers, the lightest load first."""
    try:
        rows = summarize(Results.read(path))
        rivals = [row for row in rows if row.kind == "rival" and "standalone" in row.arm.lower()]
        found = [_measurement(row, rivals) for row in rows if _is_covered(row)]
    except ValueError as error:
        raise CommandError(f"{path} is damaged: {error}.") from None
    if not found:
        raise CommandError(
            f"{path} has no run to learn from: measure a speculating target with --concurrency, "
            "and without --tenants."
        )
    return sorted(found, key=lambda measurement: measurement.users)


def _is_covered(row: Row) -> bool:
    run = row.runs[0]
    if row.kind != "variant" or row.load.rate or row.load.tenants or run.target is None:
        return False
    return all(server.settings.get("state", "on") == "on" for server in (run.target, *run.drafters))


def _measurement(row: Row, rivals: list[Row]) -> Measurement:
    targets, lengths = row.targets, [(t.prompt_tokens, t.output_tokens) for t in row.timings]
    if not row.runs[0].requests or not all(0 < n <= MAX_LENGTH for pair in lengths for n in pair):
        raise ValueError(f"a run needs prompts and answers of 1 to {MAX_LENGTH} tokens")
    if not 0 < (users := row.load.concurrency) <= MAX_USERS:
        raise ValueError(f"a concurrency must be from 1 to {MAX_USERS}")
    counters = summed([*targets, *(drafter for run in row.runs for drafter in run.drafters)])
    if not all(0 <= count < 1e18 for count in counters.values()):
        raise ValueError("a counter is out of range")
    gauges = (gauge for target in targets for gauge in target.estimates.items())
    round_trip_s = _median(s for name, s in gauges if name.startswith("round_trip_seconds."))
    theirs = (_median(rival.ratios(decoding)) for rival in rivals if rival.load == row.load)
    return Measurement(
        arm=row.arm,
        users=users,
        plain_batch=plain_batch([t.output_tokens for t in row.runs[0].requests], users),
        lengths=Lengths(*map(statistics.fmean, zip(*lengths, strict=True))),
        settings={k: v for k, v in targets[0].settings.items() if k in _OF_A_ROUND},
        drafters=min(max(1, targets[0].drafters_up), users),
        round_trip_s=min(round_trip_s or 0.0, MAX_ROUND_TRIP_S),
        interference=_median(target.estimates.get("interference") for target in targets) or 0.0,
        speedup=_median(row.ratios(decoding)),
        standalone_speedup=max(filter(None, theirs), default=None),
        accept_length=_median(run.metrics.accept_length for run in row.runs),
        plain_tokens_per_s=_median(decoding(r) for r in row.baselines if r.kind == "baseline"),
        counters=counters,
    )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value and 0 < value < 1e18]
    return statistics.median(known) if known else None


def drafter_profile(measurements: list[Measurement]) -> Profile | None:
    """From each run's mean step of drafting, and of prefill."""
    steps = []  # rows and seconds
    for m in measurements:
        prefilled = m.total("drafter_steps.prefill") and m.total("prompt_tokens.sent")
        read = m.total("drafter_prefill_tokens") or prefilled  # which an earlier release lacks
        for kind, rows in (("alone", m.total("drafted_rows") - read), ("prefill", read)):
            count, seconds = m.total(f"drafter_steps.{kind}"), m.total(f"drafter_seconds.{kind}")
            if count and 0 < seconds / count < 100:
                steps.append((max(1.0, rows / count), seconds / count))
    return fitted(steps) if steps else None

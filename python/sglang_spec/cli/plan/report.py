"""A plan, as tables and as a file. A change that an older reader would misread needs a VERSION."""

from pathlib import Path

import msgspec

from sglang_spec.cli.bench.table import cell
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.policy.simulation.predict import Predicted

FORMAT = "sglang-spec-plan"
VERSION = 1


class Assumptions(msgspec.Struct):
    target: dict[str, str]  # the profile's key, without paths
    backend: str
    profile_scale: float  # to match the recorded plain decoding
    plain_step_s: float  # of one request with no context
    draft_step_s: float  # likewise
    hit_rates: dict[str, float]  # by the setting of lookup
    lookup_share: float
    host_s: float
    tenants: int = 0  # steady users of each drafter, in the cases that were not measured
    tenant_slowdown_limit: float | None = None


class Measured(msgspec.Struct):
    speedup: float | None
    accept_length: float | None
    fitted: bool  # the hit rate was fitted to this run


class Case(msgspec.Struct):
    variant: str
    concurrency: int
    round_trip_s: float
    drafters: int
    predicted: Predicted
    measured: Measured | None = None


class PlanFile(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    note: str = "Predictions from a simulation. Only `measured` holds measurements."
    assumptions: Assumptions
    cases: list[Case]

    def write(self, path: Path) -> None:
        try:
            path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror}.") from None


def show(plan: PlanFile) -> None:
    given = plan.assumptions
    names = (given.target.get(name) for name in ("model", "hardware"))
    say(f"Target: {', '.join(filter(None, names)) or 'unnamed'}; {given.backend} verify")
    if note := given.target.get("projection"):
        say(f"PROJECTION: {note}", "bold")
    scale = f" (the profile's x {given.profile_scale:.2f})" if given.profile_scale != 1 else ""
    say(f"Plain step: {given.plain_step_s * 1e3:.1f} ms{scale}")
    say(f"Draft step: {given.draft_step_s * 1e3:.1f} ms")
    rates = (f"{rate:.0%} with lookup {lookup}" for lookup, rate in given.hit_rates.items())
    say(f"Hit rate: {', '.join(rates)}")
    if given.tenants:
        limit = cell(given.tenant_slowdown_limit, ".0%")
        say(f"Users of each drafter: {given.tenants}, who may be slowed by {limit}")
    if compared := [(case, case.measured) for case in plan.cases if case.measured]:
        header = ["Arm", "Requests", "Measured", "Predicted", "Error", "Bound", "Measured/bound"]
        header += ["Accept length", "Predicted"]
        title = "Speedup of decoding: measured, and predicted by simulation"
        show_table(title, header, (_comparison(*pair) for pair in compared))
        if any(measured.fitted for _, measured in compared):
            say("* The hit rate was fitted to this run.")
    if steady := [case for case in plan.cases if not case.measured]:
        header = ["Variant", "Requests", "Round trip", "Plain tok/s", "Speedup", "Bound"]
        header += ["Accept length", "Waiting", "Drafter busy", "Drafters needed"]
        header += ["Its users slowed"] * bool(given.tenants)
        title = f"Decoding, predicted by simulation (drafters: {steady[0].drafters})"
        show_table(title, header, (_prediction(case)[: len(header)] for case in steady))
    say("Bound: the best speedup that the cost curve and acceptance allow, with free drafts.")


def _comparison(case: Case, measured: Measured) -> list[str]:
    predicted, speedup = case.predicted, measured.speedup or None
    return [
        case.variant + " *" * measured.fitted,
        str(case.concurrency),
        cell(speedup, ".2f", "x"),
        cell(predicted.speedup, ".2f", "x"),
        cell(speedup and predicted.speedup / speedup - 1, "+.0%"),
        cell(predicted.bound, ".2f", "x"),
        cell(speedup and speedup / predicted.bound, ".0%"),
        cell(measured.accept_length, ".2f"),
        cell(predicted.accept_length, ".2f"),
    ]


def _prediction(case: Case) -> list[str]:
    p = case.predicted
    needed = f"{p.drafters_needed} ({cell(p.speedup_with_needed, '.2f', 'x')})"
    return [
        case.variant,
        str(case.concurrency),
        cell(round(case.round_trip_s * 1e3, 2), "g", " ms"),
        cell(p.plain_tokens_per_s, ".1f"),
        cell(p.speedup, ".2f", "x"),
        cell(p.bound, ".2f", "x"),
        cell(p.accept_length, ".2f"),
        cell(p.waiting_share, ".0%"),
        cell(p.drafter_busy_share, ".0%"),
        "-" if p.drafters_needed is None else needed,
        cell(p.tenant_slowdown, ".1%"),
    ]

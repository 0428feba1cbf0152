"""A plan, as tables and as a file. A change that an older reader would misread needs a VERSION."""

import msgspec

from sglang_spec.cli.bench.table import cell
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.policy.estimate.predict import Predicted, better_buy

FORMAT = "sglang-spec-plan"
VERSION = 1


class Assumptions(msgspec.Struct):
    target: dict[str, str]  # the profile's key, without paths. One from names has `bits`.
    backend: str
    profile_scale: float  # to match the recorded plain decoding
    plain_step_s: float  # of one request with no context
    draft_step_s: float  # likewise
    hit_rates: dict[str, float]  # by the setting of lookup
    lookup_share: float
    host_s: float
    tenants: int = 0  # steady users of each drafter, in the cases that were not measured
    tenant_slowdown_limit: float | None = None
    lengths: tuple[float, float] = (0, 0)  # of a prompt and an answer, in those cases too
    target_gpus: int = 1


class Measured(msgspec.Struct):
    speedup: float | None
    accept_length: float | None
    fitted: bool  # the hit rate was fitted to this run
    standalone_speedup: float | None = None
    plain_tokens_per_s: float | None = None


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
    note: str = "Estimates by a formula. Only `measured` holds measurements."
    assumptions: Assumptions
    cases: list[Case]


def show(plan: PlanFile) -> None:
    given, key = plan.assumptions, plan.assumptions.target
    name = ", ".join(filter(None, map(key.get, ("model", "hardware")))) or "unnamed"
    say(f"Target: {name}; --tp-size {given.target_gpus}; {given.backend} verify")
    source = f"estimated for {key['bits']}-bit weights" if "bits" in key else "from the profile"
    scale = f", x {given.profile_scale:.2f} as recorded" if given.profile_scale != 1 else ""
    say(f"Plain step: {given.plain_step_s * 1e3:.1f} ms, {source}{scale}")
    say(f"Draft step: {given.draft_step_s * 1e3:.1f} ms")
    is_fitted = any(case.measured and case.measured.fitted for case in plan.cases)
    rates = ", ".join(f"{rate:.0%} with lookup {on}" for on, rate in given.hit_rates.items())
    say(f"Hit rate: {rates}; {'fitted to the run with a *' if is_fitted else 'assumed'}")
    say("Tokens: {:.0f} of a prompt, {:.0f} of an answer".format(*given.lengths))
    unit = "CPU" if given.backend == "cpu" else "GPU"
    header = ["Variant", "Requests", "Round trip", "Plain", "STANDALONE", "Remote"]
    header += [f"Remote, all {unit}s", "Better buy"]
    title = f"Decoding, in tokens/s for each target {unit}. Figures with a ~ are estimates."
    show_table(title, header, (_names(c) + _speeds(c, given.target_gpus) for c in plan.cases))
    say("STANDALONE is stock SGLang's local drafter, and Remote is this plugin.")
    say(f"'All {unit}s' counts one for each drafter too. 'N fit': the other requests wait for KV.")
    header = [*header[:3], "Speedup", "Error", "Bound", "Accept length", "Waiting", "Drafter busy"]
    header += ["Drafters needed", *["Its users slowed"] * bool(given.tenants)]
    rows = ((_names(case) + _details(case))[: len(header)] for case in plan.cases)
    show_table("Estimates for the remote drafter", header, rows)


def _names(case: Case) -> list[str]:
    name = case.variant + " *" * bool(case.measured and case.measured.fitted)
    return [name, str(case.concurrency), cell(round(case.round_trip_s * 1e3, 2), "g", " ms")]


def _speeds(case: Case, gpus: int) -> list[str]:
    p, real = case.predicted, case.measured or Measured(None, None, False)
    plain = (real.plain_tokens_per_s or p.plain_tokens_per_s) / gpus
    local, remote = real.standalone_speedup or p.standalone_speedup or 0, real.speedup or p.speedup
    overall = remote * gpus / (gpus + case.drafters)

    def speed(speedup: float, measured: float | None, running: int | None = None) -> str:
        fit = f", {running} fit" * (running not in (None, case.concurrency))
        return f"{'' if measured else '~'}{speedup * plain:.1f} ({speedup:.2f}x{fit})"

    return [
        speed(1, real.plain_tokens_per_s, p.running),
        speed(local, real.standalone_speedup, p.standalone_running),
        speed(remote, real.speedup),
        speed(overall, real.speedup),
        better_buy(local, remote, overall),
    ]


def _details(case: Case) -> list[str]:
    p, real = case.predicted, case.measured and case.measured.speedup
    needed = f"{p.drafters_needed} ({cell(p.speedup_with_needed, '.2f', 'x')})"
    return [
        cell(p.speedup, ".2f", "x"),
        cell(p.speedup / real - 1 if real else None, "+.0%"),
        cell(p.bound, ".2f", "x"),
        cell(p.accept_length, ".2f"),
        cell(p.waiting_share, ".0%"),
        cell(p.drafter_busy_share, ".0%"),
        "-" if p.drafters_needed is None else needed,
        cell(p.tenant_slowdown, ".1%"),
    ]

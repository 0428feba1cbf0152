"""Estimates the gain over plain decoding and over stock STANDALONE, and the drafters needed."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from sglang_spec.cli import files
from sglang_spec.cli.arguments import checked, listed
from sglang_spec.cli.bench.results import shareable
from sglang_spec.cli.bench.variants import Variant
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.plan import report
from sglang_spec.cli.plan.inputs import Inputs
from sglang_spec.cli.plan.recording import MAX_LENGTH, MAX_ROUND_TRIP_S, MAX_USERS
from sglang_spec.cli.plan.report import Assumptions, Case, Measured, PlanFile
from sglang_spec.config.declare import number
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.estimate.architecture import BITS
from sglang_spec.policy.estimate.predict import HIT_RATES, predict
from sglang_spec.policy.estimate.roofline import GPUS
from sglang_spec.policy.estimate.rounds import HIT_RATE, Backend

DEFAULT_CONCURRENCY = (1, 2, 4, 8, 16, 32)
DEFAULT_ROUND_TRIP_S = 0.0005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def bounded(flag: str, kind: type, low: float, high: float, text: str, **more: float) -> None:
        metavar = "N" if kind is int else "X"
        text += " (default %(default)s)." if more else "."
        parse = checked(number(kind, low, high))
        add(flag, type=parse, default=more.get("default"), metavar=metavar, help=text)

    add = parser.add_argument_group("names").add_argument
    add("--model", help="The large model: a name on the Hub, or a folder with its config.json.")
    add("--draft-model", metavar="MODEL", help="The small model, likewise.")
    add("--gpu", type=str.upper, choices=GPUS, help="The kind that both run on.")
    bounded("--tp-size", int, 1, 64, "The target's GPUs (default: the fewest that hold it)")
    add("--quantization", choices=BITS, help="Of the target (default: as it is stored).")

    add = parser.add_argument_group("what is known, which takes the place of names").add_argument
    add("--profile", type=Path, metavar="FILE", help="The target's cost profile. Its log names it.")
    text = "A result file of `bench`, for acceptance, the drafter's speed and a comparison."
    add("--results", type=Path, metavar="FILE", help=text)
    text = f"How often the drafter's first choice is right (default: recorded, or {HIT_RATE})"
    bounded("--hit-rate", float, HIT_RATES[0], HIT_RATES[-1], text)
    bounded("--lookup-share", float, 0, 1, "Share of those tokens that lookup proposes too")
    bounded("--draft-step-ms", float, 0.001, 1e5, "The drafter's time for a step of one token")
    bounded("--draft-row-ms", float, 0, 1e5, "What each further token adds to that step")
    add("--draft-profile", type=Path, metavar="FILE", help="A cost profile in place of those two.")
    text = "The drafters' --spectre-max-batch-size"
    bounded("--draft-batch-size", int, 1, 4096, text, default=Options().max_batch_size)
    text = "How the target verifies (default: by the profile)."
    add("--backend", choices=get_args(Backend), help=text)
    text = "Microseconds that speculation adds to the target's round, for each request"
    bounded("--host-us", float, 0, 1e6, text, default=0)

    add = parser.add_argument_group("what to estimate").add_argument
    text = "Requests at a time (default 1,2,4,8,16,32)."
    add("--concurrency", type=listed(number(int, 1, MAX_USERS)), metavar="N[,N]", help=text)
    milliseconds = listed(number(float, 0, MAX_ROUND_TRIP_S * 1e3))
    text = "To the drafters and back (default: as recorded, or 0.5)."
    add("--round-trip-ms", type=milliseconds, metavar="X[,X]", help=text)
    text = "The target's settings, as for `bench`; may be repeated (default: auto)."
    variant, spelling = checked(Variant.parse), "NAME[:KEY=VALUE,...]"
    add("--variant", type=variant, action="append", metavar=spelling, help=text)
    bounded("--prompt-tokens", int, 1, MAX_LENGTH, "Of each request (default: recorded, or 256)")
    bounded("--answer-tokens", int, 2, MAX_LENGTH, "Of each request (default: recorded, or 128)")
    bounded("--drafters", int, 0, 256, "How many the target has", default=1)
    bounded("--draft-users", int, 0, MAX_USERS, "Each drafter's own steady users", default=0)
    text, allowance = "How much drafting may slow those users", Options().tenant_slowdown
    bounded("--spectre-tenant-slowdown", float, 0, 100, text, default=allowance)
    text = "Most drafters to try, in finding how many are needed; 0 skips that"
    bounded("--max-drafters", int, 0, 256, text, default=8)
    add("--tokens", "--seed", type=int, help=argparse.SUPPRESS)  # a formula has no use for them
    add("--output", type=Path, metavar="FILE", help="Also write the plan as JSON.")


def run(args: argparse.Namespace) -> int:
    if args.draft_profile and args.draft_step_ms is not None:
        raise CommandError("Give --draft-profile or --draft-step-ms, not both.")
    if args.draft_row_ms is not None and args.draft_step_ms is None:
        raise CommandError("--draft-row-ms needs --draft-step-ms.")
    for source in (args.profile, args.results, args.draft_profile) if args.output else ():
        files.check_writable(args.output, beside=source)
    inputs = Inputs(args)
    cases = [*_replays(inputs), *_steady_states(args, inputs)]
    plan = PlanFile(assumptions=_assumptions(args, inputs), cases=cases)
    report.show(plan)
    if args.output:
        files.write_json(args.output, plan)
    return 0


def _replays(inputs: Inputs) -> Iterator[Case]:
    for m in inputs.measurements:
        predicted = predict(inputs.replay(m), fill=m.fill)
        rivals = m.standalone_speedup, m.plain_tokens_per_s
        measured = Measured(m.speedup, m.accept_length, m in inputs.fitted_on, *rivals)
        yield Case(m.arm, m.users, m.round_trip_s, m.drafters, predicted, measured)


def _steady_states(args: argparse.Namespace, inputs: Inputs) -> Iterator[Case]:
    recorded = inputs.measurements
    asked = (args.concurrency, args.round_trip_ms, args.variant, args.prompt_tokens)
    if recorded and not any((*asked, args.answer_tokens, args.draft_users, args.drafters != 1)):
        return
    usual = [recorded[0].round_trip_s if recorded else DEFAULT_ROUND_TRIP_S]
    round_trips = [ms / 1e3 for ms in args.round_trip_ms or ()] or usual
    for variant, round_trip_s, users in itertools.product(
        args.variant or [Variant("auto")], round_trips, args.concurrency or DEFAULT_CONCURRENCY
    ):
        if variant.drafter or variant.target.keys() & {"state", "memory"}:
            raise CommandError(f"--variant {variant.name}: cannot plan state, memory or drafter.*.")
        predicted = predict(inputs.steady(variant.target, users, round_trip_s), args.max_drafters)
        yield Case(variant.name, users, round_trip_s, args.drafters, predicted)


def _assumptions(args: argparse.Namespace, inputs: Inputs) -> Assumptions:
    return Assumptions(
        target=shareable(inputs.target.key),
        backend=inputs.backend,
        profile_scale=inputs.drift,
        plain_step_s=CostModel(inputs.target).time([0], [0]),
        draft_step_s=CostModel(inputs.drafter).time([0], [0]),
        hit_rates={lookup: hit_rate for lookup, (hit_rate, _) in inputs.acceptance.items()},
        lookup_share=max(share for _, share in inputs.acceptance.values()),
        host_s=args.host_us / 1e6,
        tenants=args.draft_users,
        tenant_slowdown_limit=args.spectre_tenant_slowdown if args.draft_users else None,
        lengths=inputs.lengths,
        target_gpus=inputs.gpus,
    )

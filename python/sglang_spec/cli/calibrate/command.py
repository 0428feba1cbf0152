"""Pick PARSE's threshold from your own prompts and answers."""

import argparse
import contextlib
import dataclasses
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from sglang_spec.cli import launch, models, plots
from sglang_spec.cli.arguments import checked, count, token_count
from sglang_spec.cli.calibrate import choice, report, statistics
from sglang_spec.cli.calibrate.choice import Point, Tally
from sglang_spec.cli.calibrate.journal import Entry, Journal
from sglang_spec.cli.calibrate.marking import MATCHES
from sglang_spec.cli.calibrate.pace import Pace
from sglang_spec.cli.calibrate.trial import Setting, Trial
from sglang_spec.cli.client import Client, parse_url
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.files import check_writable, write_json
from sglang_spec.cli.generate import Request
from sglang_spec.cli.prompts import Prompt, read_shareable
from sglang_spec.cli.terminal import say
from sglang_spec.config.declare import number
from sglang_spec.config.parse import FIELD, FORMAT_VERSIONS, SCORES, Calibration, Judging, Yield

MIN_EXAMPLES = 4
TIMED = 8  # examples that are run one at a time, and as many of the held-out ones


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", choices=["parse"], help="What to calibrate.")
    text = 'JSONL, such as {"prompt": "...", "answer": "..."}, or conversations with their replies.'
    add("--examples", type=Path, required=True, metavar="FILE", help=text)
    add("--column", metavar="NAME", help="The column or field that holds the prompts.")
    text = "For --spectre-parse-calibration (default parse.json)."
    add("--output", type=Path, default=Path("parse.json"), metavar="FILE", help=text)
    for flag, low, high, default, text in (
        ("--max-loss", 1e-4, 1, 0.02, "Most accuracy to lose (default 0.02: two points)."),
        ("--confidence", 0.5, 0.9999, 0.95, "How sure to be of that (default 0.95)."),
        ("--held-out", 0.01, 0.9, 0.25, "Share that only checks the choice (default 0.25)."),
    ):
        share = checked(number(float, low, high))
        add(flag, type=share, default=default, metavar="SHARE", help=text)
    text = "How to mark an answer (default auto: by its last number if one is expected)."
    add("--match", choices=list(MATCHES), default="auto", help=text)
    add("--num-examples", type=count, metavar="N", help="Use only so many, drawn at random.")
    add("--max-new-tokens", type=token_count, default=512, metavar="N", help="Default 512.")
    text = "Thresholds for each score (default 5)."
    add("--levels", type=count, default=5, metavar="N", help=text)
    text = "Let the drafter go on once the target has rewritten a failed segment (default on)."
    add("--resume", action=argparse.BooleanOptionalAction, default=True, help=text)
    add("--concurrency", type=count, default=8, metavar="N", help="Requests at once (default 8).")
    add("--seed", type=int, default=0, metavar="N", help="Of the draw and the split (default 0).")
    text = "Accuracy against speed (default: the output's name with .png)."
    add("--plot", type=Path, metavar="FILE", help=text)
    text = "Use this running target, which has --spectre-parse on, and launch nothing."
    add("--target-url", type=checked(parse_url), metavar="URL", help=text)
    launch.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plots.check(args.plot)
    check_writable(args.output, beside=args.examples)
    tuning, held_out = _split(args)
    needed = statistics.examples_needed(args.max_loss, choice.level_of_each(args.confidence))
    if len(tuning) < needed:
        say(
            f"Even with no answer lost, this bound takes {needed} examples besides the held-out "
            f"ones, and there are {len(tuning)}. The curve will be drawn, but expect no threshold.",
            stderr=True,
        )
    with _target(args) as client:
        calibration = _Calibrator(args, client).calibrate(tuning, held_out)
    write_json(args.output, calibration)
    if calibration.judging is None:
        say(
            f"No threshold is both safe and faster: leave PARSE off. The curve is in {args.output}."
        )
        return 1
    say(f"Launch the target with --spectre-parse all --spectre-parse-calibration {args.output}")
    return 0


def _split(args: argparse.Namespace) -> tuple[list[Prompt], list[Prompt]]:
    prompts = read_shareable(args.examples, args.column)
    if bare := next((prompt for prompt in prompts if not prompt.answer), None):
        raise CommandError(f'{bare.name} has no "answer", and no reply to its question.')
    # A prompt that came twice would count as two pieces of evidence.
    prompts = list({repr((p.messages, p.input_ids)): p for p in prompts}.values())
    random.Random(args.seed).shuffle(prompts)
    if len(prompts := prompts[: args.num_examples]) < MIN_EXAMPLES:
        raise CommandError(f"A calibration takes {MIN_EXAMPLES} different examples at the least.")
    cut = min(len(prompts) - 1, max(1, round(len(prompts) * (1 - args.held_out))))
    return prompts[:cut], prompts[cut:]


@contextlib.contextmanager
def _target(args: argparse.Namespace) -> Iterator[Client]:
    if args.target_url:
        yield Client(args.target_url)
        return
    args.target_flags = ["--spectre-parse", "request", *(args.target_flags or ())]
    args.drafter_flags = ["--spectre-draft-kv-share", "0.9", *(args.drafter_flags or ())]
    with launch.from_arguments(args) as setup:
        setup.download()
        with launch.supervising(servers := [setup.drafter(), setup.target()]):
            launch.bring_up(servers)
            yield Client(servers[1].url)


class _Calibrator:
    def __init__(self, args: argparse.Namespace, client: Client) -> None:
        if client.require("target").parse is None:
            raise CommandError(f"{client.url} was launched without --spectre-parse request.")
        client.wait_for_drafter()
        status, self._args = client.require("target"), args
        self._judging = msgspec.convert(status.parse, Judging)
        self._model = str(client.model_info()["model_path"])
        authors = [str(link.model) for link in status.drafters if link.up and not link.translated]
        if not authors:
            raise CommandError("PARSE needs a drafter that has the target's tokenizer.")
        self._draft_model = authors[0]
        self._tokenizer = models.Tokenizer(args.model or self._model)
        self._references: dict[str, str] = {}
        asking = msgspec.structs.asdict(self._judging) | {"score": SCORES[0], "threshold": None}
        del asking["resume"]  # like the other two, it is in each request
        path = args.output.with_name(f"{args.output.name}.progress")
        journal = Journal(path, (self._model, self._draft_model, asking))
        self._trial = Trial(client, journal, args.concurrency)

    def calibrate(self, tuning: Sequence[Prompt], held_out: Sequence[Prompt]) -> Calibration:
        args, trial = self._args, self._trial
        requests, checks = list(map(self._request, tuning)), list(map(self._request, held_out))
        timed = trial.audit(requests[:TIMED], timed=True)
        unchecked = list(map(Setting("likelihood", 0).applied_to, requests[:TIMED]))
        streamed = trial.ask("Timing the judging", unchecked, timed=True)
        pace = Pace.of([audit.entry for audit in timed], streamed)
        audits = timed + trial.audit(requests[TIMED:])
        settings = [
            setting
            for score in SCORES
            for setting in choice.settings_for(audits, score, args.levels, args.resume)
        ]
        points = choice.curve(trial, audits, settings, self._is_right, pace, args.confidence)
        marks = [self._is_right(audit.request, audit.entry.tokens) for audit in audits]
        own = Tally.of(marks, marks, args.confidence, args.confidence)
        report.show(own, points, args.plot or Path(f"{args.output.with_suffix('')}.png"))
        evidence = {"max_loss": args.max_loss, "confidence": args.confidence, "match": args.match}
        evidence |= {"exact": own, "points": points, "pace": pace}
        judging = mean_yield = None
        if (best := choice.choose(points, args.max_loss)) is None:
            safe = len(choice.safe(points, args.max_loss))
            say(f"Thresholds shown to be within the bound: {safe}. None of them is faster.")
        else:
            own_entries, judged = self._serve(best.setting, checks)
            evidence["held_out"] = check = self._check(best, checks, own_entries, judged)
            evidence["served_speedup"] = served = _rate(judged[:TIMED]) / _rate(own_entries[:TIMED])
            say(f"Its speed was estimated at {best.speedup:.2f}x, and served at {served:.2f}x.")
            if check.loss <= args.max_loss:
                judging = msgspec.structs.replace(self._judging, **dataclasses.asdict(best.setting))
                mean_yield = _mean_yield(judged[:TIMED])
        version = FORMAT_VERSIONS[bool(judging and judging.resume)]
        return Calibration(version, self._model, self._draft_model, judging, evidence, mean_yield)

    def _request(self, prompt: Prompt) -> Request:
        self._references[prompt.name] = prompt.answer
        ids = dataclasses.replace(prompt, options={}).tokens(self._tokenizer.encode)
        return Request(prompt.name, ids, self._args.max_new_tokens, custom_params={FIELD: False})

    def _is_right(self, request: Request, tokens: list[int]) -> bool:
        return MATCHES[self._args.match](
            self._tokenizer.decode(tokens), self._references[request.name]
        )

    def _serve(self, setting: Setting, requests: Sequence[Request]) -> Iterator[list[Entry]]:
        """The exact answers, and then PARSE's."""
        judged = list(map(setting.applied_to, requests))
        for label, part in (("Held out, exact", requests), ("Held out, with PARSE", judged)):
            timed = self._trial.ask(f"{label}, timed", part[:TIMED], timed=True)
            yield timed + self._trial.ask(label, part[TIMED:])

    def _check(self, best: Point, requests: Sequence[Request], *arms: list[Entry]) -> Tally:
        """With real PARSE requests, on examples that had no part in the choice."""
        own, new = (list(map(self._is_right, requests, (e.tokens for e in arm))) for arm in arms)
        tally = Tally.of(own, new, self._args.confidence, self._args.confidence)
        verdict = "within" if tally.loss <= self._args.max_loss else "beyond"
        say(
            f"Chosen: {best.setting.score} at {best.setting.threshold:g}. Of {tally.count} "
            f"held-out answers it loses {tally.lost} and gains {tally.gained}: {verdict} the bound."
        )
        return tally


def _rate(entries: Sequence[Entry]) -> float:
    tokens = sum(len(entry.tokens) - 1 for entry in entries)
    return max(1, tokens) / max(1e-9, sum(entry.decode_s for entry in entries))


def _mean_yield(entries: Sequence[Entry]) -> Yield:
    def mean(name: str) -> float:
        return sum(float(entry.report.get(name, 0)) for entry in entries) / len(entries)

    return Yield(mean("judged_tokens"), mean("draft_seconds") + mean("judge_seconds"))

"""PARSE on unseen questions: accuracy and speed, for five ways of answering.

    python benchmark/parse.py TEST.jsonl CALIBRATION.json [--match verbatim] [--timed 4]

The calibration comes from `sglang-spec calibrate parse`, on other questions. Answers are kept
beside it, so a run can be interrupted.
"""

import argparse
import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from sglang_spec.cli import launch, models, prompts
from sglang_spec.cli.calibrate.choice import Tally
from sglang_spec.cli.calibrate.journal import Journal
from sglang_spec.cli.calibrate.marking import MATCHES
from sglang_spec.cli.calibrate.report import accuracy
from sglang_spec.cli.calibrate.trial import Setting, Trial
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import ask, prefill
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.config.parse import Calibration, read_calibration

NO_DRAFTS = {"spectre": False}


def setting_of(calibration: Calibration) -> Setting:
    """The chosen one. Where there is none, the fastest that lost at most two points on average."""
    if judging := calibration.judging:
        return Setting(judging.score, judging.threshold, judging.resume)
    points = calibration.evidence["points"]
    near = [
        p for p in points if p["tally"]["lost"] - p["tally"]["gained"] <= 0.02 * p["tally"]["count"]
    ]
    return Setting(**max(near or points[:1], key=lambda point: point["speedup"])["setting"])


def with_fields(request: Request, fields: dict[str, object]) -> Request:
    return dataclasses.replace(request, custom_params={**(request.custom_params or {}), **fields})


def show_accuracy(args, target, drafter, requests, setting, is_right) -> None:
    def answers(client: Client, name: str, asked: Sequence[Request]):
        journal = Journal(args.calibration.with_suffix(".answers"), name)
        return Trial(client, journal, args.concurrency).ask(name, asked)

    judged = answers(target, "PARSE", list(map(setting.applied_to, requests)))
    # Where nothing passed, the answer came by the exact path, and is the target's own.
    outcomes = [entry.report["outcome"] for entry in judged]
    changed = [r for r, o in zip(requests, outcomes, strict=True) if o in ("whole", "part")]
    own = dict(zip((r.name for r in changed), answers(target, "target", changed), strict=True))
    arms = {
        "target, with or without speculation": [
            own.get(r.name, e) for r, e in zip(requests, judged, strict=True)
        ],
        "drafter": answers(drafter, "drafter", requests),
        "PARSE, with or without speculation": judged,
    }
    marks = {name: list(map(is_right, requests, entries)) for name, entries in arms.items()}
    rows = []
    for name, new in marks.items():
        tally = Tally.of(next(iter(marks.values())), new, 0.95, 0.95)
        rows.append(
            (name, accuracy(tally), str(tally.lost), str(tally.gained), f"{tally.loss_bound:.1%}")
        )
    header = ("Answered by", "Accuracy (95%)", "Lost", "Gained", "Loss at most")
    show_table(f"{len(requests)} questions, {setting}", header, rows)
    say(f"Drafts that passed: {dict(collections.Counter(outcomes))}")


def show_speed(
    target: Client, drafter: Client, requests: Sequence[Request], setting: Setting
) -> None:
    """One request at a time, with the arms taking turns on each."""
    arms = {
        "target": (target, lambda r: with_fields(r, NO_DRAFTS)),
        "drafter": (drafter, lambda r: r),
        "exact speculation": (target, lambda r: r),
        "PARSE": (target, lambda r: with_fields(setting.applied_to(r), NO_DRAFTS)),
        "PARSE with speculation": (target, setting.applied_to),
    }
    tokens, seconds = dict.fromkeys(arms, 0), dict.fromkeys(arms, 0.0)
    for request in requests:
        prefill(target, [request])
        ids = {}
        for name, (client, shape) in arms.items():
            (answer,) = ask(client, [shape(request)])
            ids[name] = answer.output_ids
            tokens[name] += answer.decode_tokens
            seconds[name] += answer.last - answer.first
        if (
            ids["target"] != ids["exact speculation"]
            or ids["PARSE"] != ids["PARSE with speculation"]
        ):
            raise SystemExit(f"Speculation changed the answer to {request.name}.")
    rates = {name: tokens[name] / seconds[name] for name in arms}
    rows = [
        (n, str(tokens[n]), f"{r:.1f}", f"{r / rates['target']:.2f}x") for n, r in rates.items()
    ]
    show_table(f"Decoding, {len(requests)} questions", ("Arm", "Tokens", "Tokens/s", "Speed"), rows)


@contextlib.contextmanager
def pair(args: argparse.Namespace, *flags: str) -> Iterator[tuple[Client, Client]]:
    if args.urls:
        yield Client(args.urls[0]), Client(args.urls[1])
        return
    args.target_flags = ["--spectre-parse", "request", *flags, *(args.target_flags or ())]
    args.drafter_flags = ["--spectre-draft-kv-share", "0.9"]
    with launch.from_arguments(args) as setup:
        servers = [setup.target(), setup.drafter()]
        with launch.supervising(servers):
            launch.bring_up(servers)
            Client(servers[0].url).wait_for_drafter()
            yield Client(servers[0].url), Client(servers[1].url)


def add_servers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--urls", nargs=2, metavar=("TARGET", "DRAFTER"), help="Launch nothing.")
    launch.add_arguments(parser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--count", type=int, default=100, help="Questions to mark.")
    parser.add_argument("--timed", type=int, default=4, help="Questions to time.")
    parser.add_argument("--match", choices=list(MATCHES), default="auto")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--concurrency", type=int, default=16)
    add_servers(parser)
    args = parser.parse_args()
    calibration = read_calibration(args.calibration)
    tokenizer, setting = models.Tokenizer(calibration.model), setting_of(calibration)
    questions = {
        p.name: p for p in prompts.read_prompts(args.questions)[: max(args.count, args.timed)]
    }
    requests = [
        Request(p.name, tokenizer.encode(p.messages), args.max_new_tokens)
        for p in questions.values()
    ]

    def is_right(request, entry) -> bool:
        return MATCHES[args.match](tokenizer.decode(entry.tokens), questions[request.name].answer)

    with pair(args) as (target, drafter):
        if args.count:
            show_accuracy(args, target, drafter, requests[: args.count], setting, is_right)
        if args.timed:
            show_speed(target, drafter, requests[: args.timed], setting)


if __name__ == "__main__":
    main()

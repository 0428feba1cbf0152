"""PARSE against exact speculation, as served: accuracy, speed, and the wait for the first text.

    python benchmark/parse.py QUESTIONS.jsonl --thresholds 0.5 0.3 0 [--count 50]

The arms take turns on each question, one request at a time, with the prompt cached. A threshold of
0 passes every draft, so it shows the drafter's accuracy and the most that judging can gain. The arm
`all` leaves the choice to the server, at the threshold that it was launched with.
"""

import argparse
import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import paired

from sglang_spec.cli import launch, models, prompts
from sglang_spec.cli.calibrate.choice import Tally
from sglang_spec.cli.calibrate.marking import MATCHES
from sglang_spec.cli.calibrate.report import accuracy
from sglang_spec.cli.calibrate.trial import Setting
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request
from sglang_spec.cli.load import ask, prefill
from sglang_spec.cli.terminal import progress, say, show_table
from sglang_spec.config.parse import FIELD, JUDGED_TOKENS

HEADER = ("Arm", "Accuracy", "Lost", "Gained", "Loss at most", "Judged", "Tokens/s", "Speed")


def arms_of(args: argparse.Namespace) -> dict[str, Callable[[Request], Request]]:
    arms = {"exact": lambda request: dataclasses.replace(request, custom_params={FIELD: False})}
    for threshold in args.thresholds:
        arms[f"{threshold:g}"] = Setting("likelihood", threshold, args.resume).applied_to
    return arms | ({"all": lambda request: request} if args.all else {})


def speed(answers: Sequence[Answer], exact: Sequence[Answer]) -> tuple[str, str]:
    """Tokens a second, and that over the exact path's."""
    ours, theirs = ([(a.decode_tokens, a.last - a.first) for a in own] for own in (answers, exact))
    return f"{paired.rate(ours):.1f}", paired.gain(ours, theirs)


def show(answers: dict[str, list[Answer]], is_right: Callable[[Answer], bool]) -> None:
    exact, rows = answers["exact"], []
    for name, own in answers.items():
        tally = Tally.of([*map(is_right, exact)], [*map(is_right, own)], 0.95, 0.95)
        judged = sum(a.meta_info.get(JUDGED_TOKENS, 0) for a in own)
        share = judged / sum(a.decode_tokens for a in own)
        losses = str(tally.lost), str(tally.gained), f"{tally.loss_bound:.1%}"
        rows.append((name, accuracy(tally), *losses, f"{share:.0%}", *speed(own, exact)))
        if passed := [a for a in own if a.meta_info.get(JUDGED_TOKENS) and a.decode_tokens]:
            say(f"{name}: {costs(passed)}")
    show_table(f"{len(exact)} questions", HEADER, rows)


def costs(answers: Sequence[Answer]) -> str:
    def total(name: str) -> float:
        return sum(answer.meta_info[FIELD].get(name, 0) for answer in answers)

    firsts = [(a.arrivals[1][0] - a.first, a.arrivals[1][1]) for a in answers]
    first_s, tokens = map(statistics.median, zip(*firsts, strict=True))
    judge_ms, wait_ms = (
        1000 * total(name) / max(1, total("judged_rows"))
        for name in ("judge_seconds", "draft_seconds")
    )
    return (
        f"the first text came after {first_s:.2f} s and had {tokens:g} tokens (medians). "
        f"A judged row took {judge_ms:.0f} ms, and {wait_ms:.0f} ms of waiting for the drafter."
    )


@contextlib.contextmanager
def pair(args: argparse.Namespace) -> Iterator[Client]:
    args.target_flags = ["--spectre-parse", "all", *(args.target_flags or ())]
    args.drafter_flags = ["--spectre-draft-kv-share", "0.9"]
    with launch.from_arguments(args) as setup:
        servers = [setup.target(), setup.drafter()]
        with launch.supervising(servers):
            launch.bring_up(servers)
            Client(servers[0].url).wait_for_drafter()
            yield Client(servers[0].url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--thresholds", type=float, nargs="*", default=[])
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--match", choices=list(MATCHES), default="auto")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    launch.add_arguments(parser)
    args = parser.parse_args()
    questions = {p.name: p for p in prompts.read_prompts(args.questions)[: args.count]}
    arms = arms_of(args)
    answers: dict[str, list[Answer]] = {name: [] for name in arms}
    with pair(args) as target:
        tokenizer = models.Tokenizer(str(target.model_info()["model_path"]))
        with progress("Asking", lambda: f"{len(answers['exact'])} of {len(questions)}"):
            for name, question in questions.items():
                request = Request(name, tokenizer.encode(question.messages), args.max_new_tokens)
                prefill(target, [request])
                for arm, shape in arms.items():
                    answers[arm] += ask(target, [shape(request)])
    show(answers, lambda a: MATCHES[args.match](a.text, questions[a.request.name].answer))


if __name__ == "__main__":
    main()

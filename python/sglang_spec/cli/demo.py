"""Answer a few prompts with a drafter and without, and compare the answers and the speed."""

import argparse
from collections.abc import Callable, Sequence

from sglang_spec.cli import launch, load, models, samples
from sglang_spec.cli.arguments import checked, token_count
from sglang_spec.cli.bench import caveats, metrics
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.stage import Stage
from sglang_spec.cli.bench.table import cell
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request
from sglang_spec.cli.prompts import Prompt
from sglang_spec.cli.terminal import progress, say, show_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "A prompt of your own; may be repeated (default: three short ones)."
    add("--prompt", action="append", type=checked(_prompt), metavar="TEXT", help=text)
    text = "Longest answer (default 80)."
    add("--max-new-tokens", type=token_count, default=80, metavar="N", help=text)
    launch.add_arguments(parser)


def _prompt(text: str) -> str:
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text.encode(errors="surrogateescape").decode(errors="replace")


def run(args: argparse.Namespace) -> int:
    prompts = args.prompt or samples.PROMPTS[:3]
    with launch.from_arguments(args) as setup:
        say(f"{setup.draft_model} drafts for {setup.model}.", "bold")
        setup.download()
        requests = _requests(setup.model, prompts, args.max_new_tokens)
        drafter = Endpoint.of("drafter", setup.drafter())
        ours = Arm("spectre", "variant", Endpoint.of("target", setup.target()), [drafter])
        baseline = Arm("plain", "baseline", Endpoint.of("plain", setup.plain()))
        stage = Stage([ours, baseline], low_memory=True, idle_s=0)
        with stage.open():
            stage.prepare(ours, requests[0])
            drafted, counters = _stream(ours.endpoint.client, prompts, requests)
            stage.after_run(ours)
            say("\nNow the same without a drafter, on the target's cores.", "bold")
            stage.prepare(baseline, requests[0])
            with progress("Answering"):
                plain = load.ask(baseline.endpoint.client, requests)
    return _report(drafted, plain, counters)


def _requests(model: str, prompts: Sequence[str], max_new_tokens: int) -> list[Request]:
    encode = models.Tokenizer(model).encode
    asked = [
        Prompt(f"prompt {number}", "all", [{"role": "user", "content": text}])
        for number, text in enumerate(prompts, 1)
    ]
    return [Request(prompt.name, prompt.tokens(encode), max_new_tokens) for prompt in asked]


def _stream(
    target: Client, prompts: Sequence[str], requests: Sequence[Request]
) -> tuple[list[Answer], caveats.Counters]:
    answers, before = [], target.require("target")
    for prompt, request in zip(prompts, requests, strict=True):
        say(f"\n> {prompt}", "bold cyan")
        answers += load.ask(target, [request], on_chunk=_printer())
        cut_short = answers[-1].meta_info["finish_reason"].get("type") == "length"
        say(" [...]" if cut_short else "", "dim")
    return answers, target.require("target").counted_since(before)


def _printer() -> Callable[[Answer], None]:
    shown = 0

    def show(answer: Answer) -> None:
        nonlocal shown
        say(answer.text[shown:], end="")
        shown = max(shown, len(answer.text))

    return show


def _report(drafted: Sequence[Answer], plain: Sequence[Answer], counters: caveats.Counters) -> int:
    pairs = list(zip(drafted, plain, strict=True))
    rows = [_row(ours.request.name, [ours], [theirs]) for ours, theirs in pairs]
    header = ["", "tokens", "plain\ntok/s", "drafted\ntok/s", "decoding\nspeedup"]
    header += ["end-to-end\nspeedup", "accept\nlength", "same\nanswer"]
    total = _row("all", drafted, plain)
    show_table("One pass, same target hardware", header, [*rows, total])
    say()
    differing = [(a, b, at) for a, b in pairs if (at := a.differs_at(b)) is not None]
    for _, theirs, position in differing:
        name = theirs.request.name
        say(f"The answers to {name} differ after {position} tokens. Plain decoding says:", "red")
        say(theirs.text)
    if differing:
        return 1
    say("The answers are identical, token for token.", "bold green")
    if caveats.speculated(counters):
        say(f"Speedup: {total[4]} in decoding, {total[5]} end to end.", "bold")
        say("One pass is too few to tell a ratio from noise: `sglang-spec bench` repeats it.")
    else:
        why = caveats.why_plain(counters)
        say(f"Nothing was speculated ({why}), so these ratios are no gain from it.", "yellow")
    return 0


def _row(name: str, drafted: Sequence[Answer], plain: Sequence[Answer]) -> list[str]:
    ours, theirs = metrics.measure(drafted), metrics.measure(plain)
    waits = [sum(a.last - a.sent for a in answers) for answers in (plain, drafted)]
    same = all(a.differs_at(b) is None for a, b in zip(drafted, plain, strict=True))
    return [
        name,
        str(ours.output_tokens),
        cell(theirs.user_tokens_per_s, ".1f"),
        cell(ours.user_tokens_per_s, ".1f"),
        cell(metrics.ratio(ours.user_tokens_per_s, theirs.user_tokens_per_s), ".2f", "x"),
        cell(metrics.ratio(*waits), ".2f", "x"),
        cell(ours.accept_length, ".2f"),
        "yes" if same else "NO",
    ]

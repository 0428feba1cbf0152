"""The command line of `sglang-spec bench`."""

import argparse
import shlex
from pathlib import Path

from sglang_spec.cli import launch
from sglang_spec.cli.arguments import checked, count, listed, token_count
from sglang_spec.cli.bench.variants import DEFAULT_VARIANTS, Rival, Variant
from sglang_spec.cli.client import parse_url
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.load import SATURATED
from sglang_spec.config.declare import number

_LAUNCH_ONLY = (
    *("transport", "target_cores", "drafter_cores", "log_dir", "low_memory", "rival"),
    *("model_flags", "target_flags", "drafter_flags", "baseline_flags", "total_baseline_flags"),
)
_RUNNING_ONLY = ("drafter_url", "baseline_url", "total_baseline_url")
_BASELINE_NAMES = ("plain", "plain-total", "paused")
_SERVER_NAMES = ("target", "drafter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_prompts(parser)
    _add_loads(parser)
    _add_comparison(parser)
    launch.add_arguments(parser)
    _add_running(parser)
    _add_results(parser)


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    text = "SGLang's log, requests, a data set, CSV or text, also as .gz (default: 12 of our own)."
    add("--prompts", type=Path, metavar="FILE", help=text)
    add("--column", metavar="NAME", help="The column or field that holds the prompts.")
    text = "Size of the sample, drawn evenly from the tasks (default 6, or all if there are fewer)."
    add("--num-prompts", type=count, metavar="N", help=text)
    add("--in-order", action="store_true", help="Take the file's first ones instead, in its order.")
    add("--max-turns", type=count, metavar="N", help="Of each conversation (default: all).")
    add("--tasks", type=listed(str), metavar="TASK[,TASK]", help="Only these tasks.")
    add("--min-prompt-tokens", type=count, default=1, metavar="N", help="Skip shorter prompts.")
    add("--max-prompt-tokens", type=count, metavar="N", help="Skip longer prompts.")
    add("--raw", action="store_true", help="Do not apply the model's chat template.")
    text = "Longest answer (default: the request's max_tokens, or 64)."
    add("--max-new-tokens", type=token_count, metavar="N", help=text)
    add("--ignore-eos", action="store_true", help="Make every answer that long.")
    text = "Sample, with a seed for each request (default: the request's own, or 0: greedy)."
    add("--temperature", type=checked(number(float, 0, 100)), metavar="T", help=text)
    text = "Of the sample, the requests' seeds and all arrival times (default 0)."
    add("--seed", type=int, default=0, metavar="N", help=text)


def _add_loads(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    text = "Closed loops with so many users (default 1, unless another load is given)."
    add("--concurrency", type=listed(count), metavar="N[,N]", help=text)
    text = "Take more prompts where a user would have fewer than this (default 1)."
    add("--requests-per-user", type=count, default=1, metavar="N", help=text)
    text = "Poisson arrivals, in requests a second."
    add("--rate", type=listed(number(float, 1e-4, 1e5)), metavar="R[,R]", help=text)
    text = "Arrivals at the file's own times, or so many times as fast. Takes the whole file."
    speeds = listed(number(float, 1e-3, 1e6))
    add("--log-times", type=speeds, nargs="?", const=[1.0], metavar="SPEED[,SPEED]", help=text)
    text = "The drafter's own users: none, a busy share in bursts, such as 0.3, or saturate."
    add("--tenants", type=listed(_tenant_share), default=[0.0], metavar="SHARE[,SHARE]", help=text)
    text = "Their requests in a burst, or their number when they saturate (default 2)."
    add("--tenant-burst", type=count, default=2, metavar="N", help=text)
    text = "The length of their answers (default 32)."
    add("--tenant-tokens", type=token_count, default=32, metavar="N", help=text)


def _tenant_share(text: str) -> float:
    words = {"none": 0.0, "saturate": SATURATED}
    try:
        return words[text] if text in words else number(float, 0, 1)(text)
    except ValueError:
        raise ValueError(f"expected none, saturate or a share from 0 to 1, got {text!r}") from None


def _add_comparison(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("comparison").add_argument
    text = "Settings to measure; may be repeated (default: as launched, and lookup=off)."
    variant = checked(Variant.parse)
    add("--variant", type=variant, action="append", metavar="NAME[:KEY=VALUE,...]", help=text)
    text = (
        "A stock server to measure too, such as '--speculative-algorithm NGRAM'; may be repeated."
    )
    add("--rival", type=checked(Rival.parse), action="append", metavar="[NAME:]FLAGS", help=text)
    add("--repeats", type=count, default=3, metavar="N", help="Runs of each (default 3).")
    text = "Prefill each prompt once, and time decoding only."
    add("--warm-cache", action="store_true", help=text)
    text = "Leave out the baseline on the same total hardware."
    add("--no-total-baseline", action="store_true", help=text)
    text = "More flags for that baseline, such as --total-baseline-flags='--tp-size 2'."
    add("--total-baseline-flags", type=checked(shlex.split), metavar="FLAGS", help=text)
    text = "Keep one large server alive at a time, and launch it again for each repeat."
    add("--low-memory", action="store_true", help=text)
    text = "Exit with 0 even if outputs differ, as they may on a GPU."
    add("--allow-mismatch", action="store_true", help=text)


def _add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("or running servers, whose caches are flushed").add_argument
    url = checked(parse_url)
    add("--target-url", type=url, metavar="URL", help="The target.")
    text = "Its drafter; may be repeated. The first gets the --tenants."
    add("--drafter-url", type=url, action="append", metavar="URL", help=text)
    text = "A plain server on the same target hardware (default: the target, paused)."
    add("--baseline-url", type=url, metavar="URL", help=text)
    text = "A plain server on the same total hardware."
    add("--total-baseline-url", type=url, metavar="URL", help=text)


def _add_results(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, metavar="FILE", help="The JSON file (default bench-<time>.json).")
    text = "Plot throughput against speed per user: a .png, .svg or .pdf."
    add("--plot", type=Path, metavar="FILE", help=text)
    add("--counters", action="store_true", help="Also print the servers' counters and estimates.")
    add("--show", type=Path, metavar="FILE", help="Measure nothing; show an earlier result file.")


def check(args: argparse.Namespace) -> None:
    """Refuses options that contradict each other, or that would be ignored."""
    for name in _LAUNCH_ONLY if args.target_url else _RUNNING_ONLY:
        if getattr(args, name):
            verb = "cannot be used with" if args.target_url else "needs"
            raise CommandError(f"--{name.replace('_', '-')} {verb} --target-url.")
    variants, rivals = args.variant or DEFAULT_VARIANTS, [x.name for x in args.rival or ()]
    names = [*_BASELINE_NAMES, *(variant.name for variant in variants), *rivals]
    if taken := [x for x in names if names.count(x) > 1 or (x in rivals and x in _SERVER_NAMES)]:
        raise CommandError(f"The name {taken[0]!r} is taken: put another first, as in 'NAME:...'.")
    if (args.column or args.log_times) and not args.prompts:
        raise CommandError("--column and --log-times need --prompts.")
    uses_drafter = any(args.tenants) or any(variant.drafter for variant in variants)
    if args.target_url and uses_drafter and not args.drafter_url:
        raise CommandError("--tenants and drafter.* settings need --drafter-url.")
    if args.min_prompt_tokens > (args.max_prompt_tokens or args.min_prompt_tokens):
        raise CommandError("--min-prompt-tokens is above --max-prompt-tokens.")

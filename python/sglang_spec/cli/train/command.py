"""Train a drafter's adapter or a DSpark head for your model, from your own prompts."""

import argparse
import importlib.util
import shlex
from collections.abc import Callable
from pathlib import Path

from sglang_spec.cli.arguments import checked, count, listed, token_count
from sglang_spec.cli.client import parse_url
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.train.sizes import SIZES
from sglang_spec.config.declare import number
from sglang_spec.config.options import MAX_NUM_STEPS, parse_layers

# Each field of a size: its range, and what it means.
_SIZE_OPTIONS = {
    "layers": (number(int, 1, 64), "Layers of the backbone"),
    "block_size": (number(int, 1, MAX_NUM_STEPS), "Tokens drafted in one pass"),
    "intermediate_size": (number(int, 0, 2**20), "Width of its MLPs, or 0 for the target's"),
    "heads": (number(int, 0, 1024), "Its attention heads, or 0 for the target's"),
    "markov_rank": (number(int, 0, 4096), "Rank of the Markov head, or 0 for none"),
    "vocabulary": (number(int, 2, 2**22), "It drafts only so many of the commonest tokens"),
    "anchors": (number(int, 1, 4096), "Blocks taken from an answer in a step"),
    "batch_size": (number(int, 1, 4096), "Answers in a step, for each process"),
    "epochs": (number(float, 1e-3, 1e4), "Passes over the answers"),
    "learning_rate": (number(float, 1e-8, 1), "The peak rate"),
}
_RANK, _MODULES = 32, "o_proj,down_proj"
_ALL_MODULES = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="what", required=True)
    text = "Train a LoRA adapter with which a drafter guesses more like your model."
    _add_drafter(kinds.add_parser("drafter", help=text, description=text))
    text = "Train a DSpark head, which drafts inside your model's server."
    _add_dspark(kinds.add_parser("dspark", help=text, description=text))


def _add_shared(parser: argparse.ArgumentParser, about_answers: str) -> Callable[..., object]:
    """Returns what adds an option about the target's answers."""
    add = parser.add_argument
    add("--model", required=True, help="The target: a name or a folder.")
    text = f"Any file of prompts or logs that `bench` reads. {about_answers}"
    add("--prompts", type=Path, required=True, metavar="FILE", help=text)
    add("--column", metavar="NAME", help="The field that holds the prompts, if it is not found.")
    text = "The folder to write. The same command again goes on where it was stopped."
    add("--output", type=Path, required=True, metavar="DIR", help=text)
    seed = checked(number(int, -(2**63), 2**64 - 1))  # as torch takes them
    add("--seed", type=seed, default=0, metavar="N", help="Default 0.")
    text = "Most work that a kill can lose (default 60)."
    add("--save-every", type=checked(number(float, 0, 1e6)), default=60.0, metavar="S", help=text)
    add = parser.add_argument_group("the target's answers").add_argument
    add("--num-prompts", type=count, metavar="N", help="Use only the first so many.")
    add("--max-new-tokens", type=token_count, default=512, metavar="N", help="Default 512.")
    text = "As you will serve (default 0: greedy)."
    add("--temperature", type=checked(number(float, 0, 100)), default=0.0, metavar="T", help=text)
    text = "Where they are kept (default: cache in the output's folder)."
    add("--cache", type=Path, metavar="DIR", help=text)
    text = "Its bound. Prompts for which it has no room are left out (default 20)."
    add("--cache-gb", type=checked(number(float, 1e-4, 1e6)), default=20.0, metavar="N", help=text)
    add("--concurrency", type=count, default=48, metavar="N", help="Requests at once (default 48).")
    text = "More flags for the server that answers, as in --model-flags='--tp-size 8'."
    add("--model-flags", type=checked(shlex.split), default=[], metavar="FLAGS", help=text)
    return add


def _module(name: str) -> str:
    if name not in _ALL_MODULES:
        raise ValueError(f"expected some of {', '.join(_ALL_MODULES)}, got {name!r}")
    return name


def _identity(name: str) -> str:
    if "," in name:
        raise ValueError("expected one target's name, with no comma")
    return name.strip()


def _add_drafter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--draft-model", required=True, help="The drafter: a name or a folder.")
    add = _add_shared(parser, "A reply that a record holds is taken to be the target's.")
    text = "Have the target answer every prompt, because the file's replies are not its own."
    add("--ask", action="store_true", help=text)
    text = "A running server of the target to ask (default: one is launched, if it is needed)."
    add("--target-url", type=checked(parse_url), metavar="URL", help=text)

    add = parser.add_argument_group("the adapter").add_argument
    text = f"Of a new adapter (default {_RANK})."
    add("--rank", type=checked(number(int, 1, 1024)), default=_RANK, metavar="N", help=text)
    text = f"The layers that it changes, of {', '.join(_ALL_MODULES)} (default {_MODULES})."
    add("--modules", type=listed(_module), default=_MODULES, metavar="A[,B]", help=text)
    for name, default in (("epochs", 1.0), ("learning_rate", 5e-4)):
        parse, meaning = _SIZE_OPTIONS[name]
        flag, text = "--" + name.replace("_", "-"), f"{meaning} (default {default:g})."
        add(flag, type=checked(parse), default=default, metavar="N", help=text)
    text = (
        "Go on from this adapter. With no DIR, from the one that the drafter uses, if it has one."
    )
    add("--go-on", type=Path, nargs="?", const=True, metavar="DIR", help=text)

    add = parser.add_argument_group("running drafters").add_argument
    text = "Switch them to the new adapter if it beats their present one. They must see --output."
    add("--drafter-url", type=listed(parse_url), default=[], metavar="URL[,URL]", help=text)
    text = "Switch only for the target that has this identity on the drafter (default: for all)."
    add("--identity", type=checked(_identity), default="", metavar="NAME", help=text)


def _add_dspark(parser: argparse.ArgumentParser) -> None:
    add = _add_shared(parser, "Their answers are not used.")
    text = "Whose hidden states the head reads, from 0 (default: five, evenly spread)."
    add("--target-layers", type=checked(parse_layers), metavar="N[,N]", help=text)
    add = parser.add_argument_group("the head").add_argument
    text = "Defaults of the options below (default: paper on a GPU, small on a CPU)."
    add("--size", choices=list(SIZES), help=text)
    for name, (parse, meaning) in _SIZE_OPTIONS.items():
        values = ", ".join(f"{size} {getattr(fields, name)}" for size, fields in SIZES.items())
        flag = "--" + name.replace("_", "-")
        add(flag, type=checked(parse), metavar="N", help=f"{meaning} ({values}).")


def run(args: argparse.Namespace) -> int:
    # These import torch, which is slow to load.
    if args.what == "dspark":
        from sglang_spec.cli.train import head

        return head.train(args)
    if importlib.util.find_spec("peft") is None:
        raise CommandError("Training an adapter needs PEFT: pip install 'sglang-spec[train]'.")
    from sglang_spec.cli.train import drafter

    return drafter.train(args)

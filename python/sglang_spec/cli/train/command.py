"""Train a DSpark head for your model, from your own prompts."""

import argparse
import shlex
from pathlib import Path

from sglang_spec.cli.arguments import checked, count, token_count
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", choices=["dspark"], help="What to train.")
    add("--model", required=True, help="The target: a name or a folder.")
    text = "JSONL of prompts or conversations (OpenAI, ShareGPT). Their answers are not used."
    add("--prompts", type=Path, required=True, metavar="FILE", help=text)
    text = "The head's folder. The same command again goes on where it was stopped."
    add("--output", type=Path, required=True, metavar="DIR", help=text)
    add("--seed", type=int, default=0, metavar="N", help="Default 0.")
    text = "Most work that a kill can lose (default 60)."
    add("--save-every", type=checked(number(float, 0, 1e6)), default=60.0, metavar="S", help=text)
    _add_data(parser)
    add = parser.add_argument_group("the head").add_argument
    text = "Defaults of the options below (default: paper on a GPU, small on a CPU)."
    add("--size", choices=list(SIZES), help=text)
    for name, (parse, meaning) in _SIZE_OPTIONS.items():
        values = ", ".join(f"{size} {getattr(fields, name)}" for size, fields in SIZES.items())
        flag = "--" + name.replace("_", "-")
        add(flag, type=checked(parse), metavar="N", help=f"{meaning} ({values}).")


def _add_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the target's answers").add_argument
    add("--num-prompts", type=count, metavar="N", help="Use only the first so many.")
    add("--max-new-tokens", type=token_count, default=512, metavar="N", help="Default 512.")
    text = "As you will serve (default 0: greedy)."
    add("--temperature", type=checked(number(float, 0, 100)), default=0.0, metavar="T", help=text)
    text = "Whose hidden states the head reads, from 0 (default: five, evenly spread)."
    add("--target-layers", type=checked(parse_layers), metavar="N[,N]", help=text)
    text = "For the answers and their hidden states (default: cache in the head's folder)."
    add("--cache", type=Path, metavar="DIR", help=text)
    text = "Its bound. Prompts for which it has no room are left out (default 20)."
    add("--cache-gb", type=checked(number(float, 1e-4, 1e6)), default=20.0, metavar="N", help=text)
    add("--concurrency", type=count, default=48, metavar="N", help="Requests at once (default 48).")
    text = "More flags for the server that answers, as in --model-flags='--tp-size 8'."
    add("--model-flags", type=checked(shlex.split), default=[], metavar="FLAGS", help=text)


def run(args: argparse.Namespace) -> int:
    from sglang_spec.cli.train.run import train  # it imports torch, which is slow to load

    train(args)
    return 0

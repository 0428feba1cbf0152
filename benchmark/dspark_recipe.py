"""What limits a DSpark head: its data, its size or its steps. Trains one head for each variant.

    python benchmark/dspark_recipe.py CACHE answers=400,steps=600 layers=2 markov_rank=0

CACHE is that of `sglang-spec train dspark`. A variant changes `answers`, `steps` or fields of the
`small` size. All are scored on the same held-out answers, and on some that they were trained on.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import msgspec
import torch

from sglang_spec.cli.terminal import say
from sglang_spec.cli.train import answers, sizes
from sglang_spec.cli.train.target import TargetModel
from sglang_spec.dspark import evaluation, start
from sglang_spec.dspark.features import SUFFIX
from sglang_spec.dspark.training import Schedule, Trainer

HELD_OUT, SEEN, STEPS = 80, 24, 400


def train(target: TargetModel, layers: tuple[int, ...], files: list[Path], changes: dict) -> str:
    testing, training = files[:HELD_OUT], files[HELD_OUT:][: changes.pop("answers", None)]
    steps = changes.pop("steps", STEPS)
    size = dataclasses.replace(sizes.SIZES["small"], **changes)
    torch.manual_seed(0)
    config = sizes.head_config(size, target.config, layers)
    vocabulary = start.common_tokens(training, config.vocab_size, size.vocabulary)
    objective = start.new_objective(config, vocabulary, *target.tables(), training)
    schedule = Schedule(steps, size.batch_size, size.anchors, size.learning_rate, 0)
    started_at = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        Trainer(objective, training, schedule).run(Path(folder, "state"), float("inf"))
    seconds = time.process_time() - started_at
    unseen, seen = (evaluation.replay(objective, part) for part in (testing, training[:SEEN]))
    positions = ", ".join(f"{share:.0%}" for share in unseen.by_position())
    return (
        f"{len(training)} answers, {steps} steps, {seconds:.0f} s: accepted length "
        f"{unseen.accept_length():.3f} ({positions}), and {seen.accept_length():.2f} if trained on"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cache", type=Path)
    parser.add_argument("variants", nargs="+")
    args = parser.parse_args()
    recipe = msgspec.json.decode((args.cache / "recipe.json").read_bytes(), type=answers.Recipe)
    target, files = TargetModel.fetch(recipe.model), sorted(args.cache.glob(f"*{SUFFIX}"))
    for variant in args.variants:
        pairs = (part.split("=") for part in variant.split(","))
        changes = {name: json.loads(value) for name, value in pairs}
        say(f"{variant}: {train(target, recipe.layers, files, changes)}")


if __name__ == "__main__":
    main()

"""From prompts to a calibrated head."""

import argparse
import dataclasses
import math
from pathlib import Path

import msgspec
import torch

from sglang_spec.cli import models
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.prompts import read_shareable
from sglang_spec.cli.terminal import progress, say
from sglang_spec.cli.train import answers, report, run, sizes
from sglang_spec.cli.train.target import TargetModel
from sglang_spec.dspark import checkpoint, evaluation, start
from sglang_spec.dspark.config import WEIGHTS_FILE, Notes
from sglang_spec.dspark.training import Trainer
from sglang_spec.training.loop import Schedule, rank_and_count

HELD_OUT = 0.05  # of the answers, once to calibrate on and once to report on


def train(args: argparse.Namespace) -> int:
    prompts = read_shareable(args.prompts, args.column)[: args.num_prompts]
    output = run.Output(args.output)
    output.refuse_finished(WEIGHTS_FILE)
    target = TargetModel.fetch(args.model)
    size = sizes.SIZES[args.size or ("paper" if torch.cuda.is_available() else "small")]
    size, count = size.changed_by(args), target.config.num_hidden_layers
    layers = args.target_layers or sizes.spread_layers(count)
    if not 0 <= min(layers) <= max(layers) <= count - 2:
        raise CommandError(f"--target-layers must be from 0 to {count - 2} for this model.")
    token_bytes = 2 * (len(layers) + 1) * target.config.hidden_size
    cache = answers.Cache.of(args, layers, token_bytes)
    encode = models.Tokenizer(args.model).encode
    requests = [
        cache.request(prompt.name, dataclasses.replace(prompt, options={}).tokens(encode))
        for prompt in prompts
    ]
    requests = answers.askable(requests, target.config.max_position_embeddings)
    run.require_enough(len(requests), "different prompts")
    with output.writing():
        # Their names are hashes, so this is as good as shuffling.
        files = sorted(answers.collect(cache, requests, args.model_flags, args.concurrency))
        run.require_enough(len(files), "answers")
        with run.process_group() as device:
            _learn(args, target, size, cache, files, device)
    return 0


def _learn(
    args: argparse.Namespace,
    target: TargetModel,
    size: sizes.Size,
    cache: answers.Cache,
    files: list[Path],
    device: torch.device,
) -> None:
    held = max(1, min(run.MOST_HELD_OUT, round(HELD_OUT * len(files))))
    tuning, testing, training = files[:held], files[held : 2 * held], files[2 * held :]
    output, plan = run.Output(args.output), dataclasses.asdict(size) | {"seed": args.seed}
    plan["answers"] = run.digest(" ".join(file.name for file in training).encode())
    output.keep_to_plan(plan | {"target": msgspec.json.encode(cache.recipe).decode()})

    torch.manual_seed(args.seed)
    config = sizes.head_config(size, target.config, cache.recipe.layers)
    vocabulary = start.common_tokens(training, config.vocab_size, size.vocabulary)
    objective = start.new_objective(config, vocabulary, target.embedding, target.output, training)
    objective.to(device)
    untrained = evaluation.replay(objective, testing[:8]).accept_length()
    steps = math.ceil(size.epochs * len(training) / size.batch_size / rank_and_count()[1])
    schedule = Schedule(steps, size.batch_size, size.learning_rate, args.seed)
    output.train(Trainer(objective, training, schedule, size.anchors), args.save_every)
    if not run.leads():
        return

    with progress("Calibrating"):
        weights = evaluation.calibrate(evaluation.replay(objective, tuning))
        rounds = evaluation.replay(objective, testing)
    notes = Notes(target=args.model, calibration=weights, vocabulary=tuple(vocabulary.tolist()))
    checkpoint.save(output.folder, objective.weights(), objective.head, target.output, notes)
    counts = {"training": len(training), "testing": len(testing)}
    report.publish(output, rounds, untrained, counts, cache.profile, device)
    output.mark_finished()
    say(f"Serve it with --spectre-role target --spectre-dspark-path {output.folder}")

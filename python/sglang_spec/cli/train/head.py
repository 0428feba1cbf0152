"""From prompts to a calibrated head."""

import argparse
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from sglang_spec.cli import models
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.prompts import Prompt
from sglang_spec.cli.terminal import progress, say
from sglang_spec.cli.train import answers, report, run, sizes
from sglang_spec.cli.train.target import TargetModel
from sglang_spec.dspark import checkpoint, evaluation, start
from sglang_spec.dspark.config import WEIGHTS_FILE, Notes
from sglang_spec.dspark.objective import Objective
from sglang_spec.dspark.training import Trainer
from sglang_spec.training.loop import Schedule, rank_and_count

HELD_OUT = 0.05  # of the answers, once to calibrate on and once to report on


def train(args: argparse.Namespace) -> int:
    prompts, output = run.usable_prompts(args), run.Output(args.output)
    output.refuse_finished(WEIGHTS_FILE)
    target = TargetModel.fetch(args.model)
    size = sizes.SIZES[args.size or ("paper" if torch.cuda.is_available() else "small")]
    size, count = size.changed_by(args), target.config.num_hidden_layers
    layers = args.target_layers or sizes.spread_layers(count)
    if not 0 <= min(layers) <= max(layers) <= count - 2:
        raise CommandError(f"--target-layers must be from 0 to {count - 2} for this model.")
    token_bytes = 2 * (len(layers) + 1) * target.config.hidden_size
    cache = answers.Cache.of(args, layers, token_bytes)
    requests = _requests(prompts, target, cache)
    with output.writing():
        files = answers.collect(cache, requests, args.model_flags, args.concurrency)
        run.require_enough(len(files), "answers")
        with run.process_group() as device:
            _TrainingRun(args, target, size, cache, sorted(files), device).complete()
    return 0


def _requests(
    prompts: Sequence[Prompt], target: TargetModel, cache: answers.Cache
) -> list[Request]:
    tokenizer, requests = models.Tokenizer(target.name), []
    for prompt in prompts:
        tokens = dataclasses.replace(prompt, options={}).tokens(tokenizer.encode)
        requests.append(cache.request(prompt.name, tokens))
    requests = answers.askable(requests, target.config.max_position_embeddings)
    run.require_enough(len(requests), "different prompts")
    return requests


class _TrainingRun:
    def __init__(
        self,
        args: argparse.Namespace,
        target: TargetModel,
        size: sizes.Size,
        cache: answers.Cache,
        files: list[Path],
        device: torch.device,
    ) -> None:
        """`files` are in the order of their names, which are hashes, and so as good as shuffled."""
        self._args, self._target, self._size, self._cache = args, target, size, cache
        self._output, self._device = run.Output(args.output), device
        held = max(1, min(run.MOST_HELD_OUT, round(HELD_OUT * len(files))))
        self._tuning, self._testing = files[:held], files[held : 2 * held]
        self._training = files[2 * held :]

    def complete(self) -> None:
        size, target = self._size, self._target
        self._output.keep_to_plan(self._plan())
        torch.manual_seed(self._args.seed)
        config = sizes.head_config(size, target.config, self._cache.recipe.layers)
        vocabulary = start.common_tokens(self._training, config.vocab_size, size.vocabulary)
        embedding, output = target.tables()
        objective = start.new_objective(config, vocabulary, embedding, output, self._training)
        objective.to(self._device)
        before = evaluation.replay(objective, self._testing[:8]).accept_length()
        steps = math.ceil(size.epochs * len(self._training) / size.batch_size / rank_and_count()[1])
        schedule = Schedule(steps, size.batch_size, size.learning_rate, self._args.seed)
        trainer = Trainer(objective, self._training, schedule, size.anchors)
        self._output.train(trainer, self._args.save_every)
        if run.leads():
            self._finish(objective, output, before)

    def _plan(self) -> dict[str, object]:
        return {
            **dataclasses.asdict(self._size),
            "seed": self._args.seed,
            "answers": run.digest([" ".join(file.name for file in self._training).encode()]),
            "target": msgspec.json.encode(self._cache.recipe).decode(),
        }

    def _finish(self, objective: Objective, output: torch.Tensor, untrained: float) -> None:
        with progress("Calibrating"):
            weights = evaluation.calibrate(evaluation.replay(objective, self._tuning))
            rounds = evaluation.replay(objective, self._testing)
        head = objective.head
        notes = Notes(
            target=self._target.name,
            calibration=weights,
            vocabulary=tuple(head.vocabulary.tolist()),
        )
        checkpoint.save(self._output.folder, objective.weights(), head, output, notes)
        counts = {"training": len(self._training), "testing": len(self._testing)}
        report.publish(self._output, rounds, untrained, counts, self._cache.profile, self._device)
        self._output.mark_finished()
        say(f"Serve it with --spectre-role target --spectre-dspark-path {self._output.folder}")

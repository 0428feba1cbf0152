"""From prompts to a calibrated head. Under torchrun every process runs this."""

import argparse
import contextlib
import dataclasses
import datetime
import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch
from filelock import FileLock
from torch import distributed

from sglang_spec.cli import models
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.prompts import Prompt, read_prompts
from sglang_spec.cli.terminal import progress, say
from sglang_spec.cli.train import answers, report, sizes
from sglang_spec.cli.train.target import TargetModel
from sglang_spec.dspark import checkpoint, evaluation, start
from sglang_spec.dspark.config import WEIGHTS_FILE, Notes
from sglang_spec.dspark.objective import Objective
from sglang_spec.dspark.training import Schedule, Trainer

STATE_FILE, PLAN_FILE = "unfinished.safetensors", "unfinished.json"
FORMAT_VERSION = 1
MIN_ANSWERS = 8
HELD_OUT, MOST_HELD_OUT = 0.05, 200  # answers, once to calibrate on and once to report on
MOST_PROMPT_TOKENS = 4096


def train(args: argparse.Namespace) -> None:
    prompts = read_prompts(args.prompts, uses_options=False)[: args.num_prompts]
    if (args.output / WEIGHTS_FILE).exists() and not (args.output / PLAN_FILE).exists():
        raise CommandError(f"{args.output} holds a finished model: give another --output.")
    target, folder = TargetModel.fetch(args.model), args.cache or args.output / "cache"
    size = sizes.SIZES[args.size or ("paper" if torch.cuda.is_available() else "small")]
    size, count = size.changed_by(args), target.config.num_hidden_layers
    layers = args.target_layers or sizes.spread_layers(count)
    if not 0 <= min(layers) <= max(layers) <= count - 2:
        raise CommandError(f"--target-layers must be from 0 to {count - 2} for this model.")
    recipe = answers.Recipe(
        answers.FORMAT_VERSION, args.model, layers, args.max_new_tokens, args.temperature
    )
    token_bytes = 2 * (len(layers) + 1) * target.config.hidden_size
    cache = answers.Cache(folder, recipe, int(args.cache_gb * 1e9), token_bytes)
    requests = _requests(prompts, target, cache)
    try:
        for path in (args.output, folder):
            path.mkdir(parents=True, exist_ok=True)
        # Of several processes, the first has the target answer, and the others find it done.
        with FileLock(folder / "lock"):
            files = answers.collect(cache, requests, args.model_flags, args.concurrency)
        if len(files) < MIN_ANSWERS:
            raise CommandError(f"Training takes {MIN_ANSWERS} answers, and there are {len(files)}.")
        with _process_group() as device:
            _TrainingRun(args, target, size, cache, sorted(files), device).complete()
    except OSError as error:
        raise CommandError(
            f"Cannot write {error.filename or args.output}: {error.strerror}."
        ) from None


def _requests(
    prompts: Sequence[Prompt], target: TargetModel, cache: answers.Cache
) -> list[Request]:
    tokenizer, requests = models.Tokenizer(target.name), {}
    window = target.config.max_position_embeddings - cache.recipe.max_new_tokens - 1
    if window < 1:
        raise CommandError("--max-new-tokens leaves no room for a prompt in this model's window.")
    longest, skipped = min(MOST_PROMPT_TOKENS, window), []
    for prompt in prompts:
        try:
            request = cache.request(prompt.name, tokenizer.encode(prompt.messages))
        except ValueError as error:
            raise CommandError(f"{prompt.name}: {error}.") from None
        if len(request.input_ids) > longest:
            skipped.append(prompt.name)
        else:
            requests[request.rid] = request
    if skipped:
        say(
            f"Left out, being over {longest} tokens: {len(skipped)}, first {skipped[0]}.",
            stderr=True,
        )
    if len(requests) < MIN_ANSWERS:
        raise CommandError(
            f"Training takes {MIN_ANSWERS} different prompts, and there are {len(requests)}."
        )
    return list(requests.values())


@contextlib.contextmanager
def _process_group() -> Iterator[torch.device]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=datetime.timedelta(hours=1))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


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
        self._output: Path = args.output
        self._device = device
        held = max(1, min(MOST_HELD_OUT, round(HELD_OUT * len(files))))
        self._tuning, self._testing = files[:held], files[held : 2 * held]
        self._training = files[2 * held :]
        joined = distributed.is_initialized()
        self._ranks = distributed.get_world_size() if joined else 1
        self._leads = not joined or distributed.get_rank() == 0

    def complete(self) -> None:
        size, target = self._size, self._target
        self._keep_to_plan()
        torch.manual_seed(self._args.seed)
        config = sizes.head_config(size, target.config, self._cache.recipe.layers)
        vocabulary = start.common_tokens(self._training, config.vocab_size, size.vocabulary)
        embedding, output = target.tables()
        objective = start.new_objective(config, vocabulary, embedding, output, self._training)
        objective.to(self._device)
        before = evaluation.replay(objective, self._testing[:8]).accept_length()
        steps = math.ceil(size.epochs * len(self._training) / size.batch_size / self._ranks)
        schedule = Schedule(
            steps, size.batch_size, size.anchors, size.learning_rate, self._args.seed
        )
        trainer = Trainer(objective, self._training, schedule)
        if trainer.restore(self._output / STATE_FILE) and self._leads:
            say(f"Going on from step {trainer.step}.", stderr=True)
        shown = progress(
            "Training", lambda: f"step {trainer.step} of {steps}, loss {trainer.loss:.3f}"
        )
        with shown if self._leads else contextlib.nullcontext():
            trainer.run(self._output / STATE_FILE, self._args.save_every)
        if self._leads:
            self._finish(objective, output, before)

    def _keep_to_plan(self) -> None:
        """A run goes on only with the settings that it began with."""
        names = " ".join(file.name for file in self._training)
        plan = {"version": FORMAT_VERSION, **dataclasses.asdict(self._size)}
        plan |= {"seed": self._args.seed, "processes": self._ranks}
        plan |= {"answers": hashlib.sha256(names.encode()).hexdigest()[:8]}
        plan |= {"target": msgspec.json.encode(self._cache.recipe).decode()}
        if (self._output / STATE_FILE).exists():
            try:
                earlier = dict(json.loads((self._output / PLAN_FILE).read_bytes()))
            except (OSError, ValueError, TypeError):
                earlier = {}
            if changed := [name for name in plan if earlier.get(name) != plan[name]]:
                raise CommandError(
                    f"The unfinished run in {self._output} had other {changed[0]}: "
                    f"{earlier.get(changed[0])}. Repeat its command, or give another --output."
                )
        elif self._leads:
            (self._output / PLAN_FILE).write_text(json.dumps(plan))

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
        checkpoint.save(self._output, objective.weights(), head, output, notes)
        counts = {"training": len(self._training), "testing": len(self._testing)}
        report.publish(self._output, rounds, untrained, counts, self._cache.profile, self._device)
        for name in (STATE_FILE, PLAN_FILE):
            (self._output / name).unlink()
        say(f"Serve it with --spectre-role target --spectre-dspark-path {self._output}")

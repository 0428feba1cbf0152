"""From prompts or logs to an adapter for a drafter."""

import argparse
import dataclasses
import functools
import math
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from sglang_spec.cli import models
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.prompts import Prompt, read_shareable
from sglang_spec.cli.terminal import progress, say, show_table
from sglang_spec.cli.train import answers, live, run
from sglang_spec.dspark.features import Sample
from sglang_spec.training import adapter
from sglang_spec.training.examples import Example, Examples
from sglang_spec.training.loop import Schedule, rank_and_count

HELD_OUT, LEAST_HELD_OUT = 0.1, 4
_NO_ADAPTER, _NEW = "none", "new"
_STATE_FILE = "unfinished.state"  # SGLang takes every .safetensors file for part of the adapter


def train(args: argparse.Namespace) -> int:
    prompts = read_shareable(args.prompts, args.column)[: args.num_prompts]
    output = run.Output(args.output, _STATE_FILE)
    output.refuse_finished(adapter.WEIGHTS_FILE)
    drafters = [live.RunningDrafter(url, args.identity) for url in args.drafter_url]
    if not drafters and (args.identity or args.go_on is True):
        raise CommandError("--identity, and --go-on with no folder, need --drafter-url.")
    for drafter in drafters:
        live.require_model(drafter, args.draft_model, "--draft-model")
    present = _readable([drafter.present() for drafter in drafters])
    [start] = present[:1] if args.go_on is True else _readable([args.go_on])
    models.download(args.draft_model)
    with output.writing(), run.process_group() as device:
        torch.manual_seed(args.seed)
        student = _load(args, start, device)
        for drafter in drafters:
            drafter.require_room(student.config.r, student.config.target_modules)
        training, testing = split(examples_from(prompts, args))
        names = ("model", "draft_model", "rank", "modules", "epochs", "learning_rate", "seed")
        plan = {name: getattr(args, name) for name in names} | {"go_on": str(args.go_on)}
        plan["answers"] = run.digest(b"".join(example.tokens.tobytes() for example in training))
        output.keep_to_plan(plan)
        steps = math.ceil(args.epochs * len(training) / rank_and_count()[1])
        schedule = Schedule(steps, 1, args.learning_rate, args.seed)
        output.train(adapter.AdapterTrainer(student, training, schedule), args.save_every)
        if not run.leads():
            return 0
        student.save(output.folder)
        rivals = _readable([start, *(drafter.present() for drafter in drafters)])
        is_better = _report(output, student, rivals, len(training), testing)
        for drafter in drafters if is_better else ():
            drafter.switch_to(output.folder)
        output.mark_finished()
        if not args.cache:  # it holds the prompts, and the folder is now the drafter's to read
            _cache(args).discard()
    if not is_better:
        say("The new adapter is no better, so do not serve it. More answers may help.")
    elif not drafters:
        flags = f"--lora-paths draft-1={output.folder.absolute()} --spectre-draft-adapter draft-1"
        say(f"Serve it with {flags} --admin-api-key KEY")
    return 0 if is_better else 1


def _readable(folders: list[Path | None]) -> list[Path | None]:
    """PEFT would take a folder that lacks its files for a name on the Hub."""
    for folder in filter(None, folders):
        for name in (adapter.CONFIG_FILE, adapter.WEIGHTS_FILE):
            if not (folder / name).is_file():
                raise CommandError(f"Cannot read the adapter in {folder}: it has no {name} here.")
    return folders


def _load(
    args: argparse.Namespace, start: Path | None, device: torch.device
) -> adapter.AdaptedModel:
    disable_progress_bar()  # type: ignore[no-untyped-call]
    with progress(f"Loading {args.draft_model}"):
        try:
            model = adapter.load_model(args.draft_model, device)
            if start:
                return adapter.AdaptedModel.with_adapter_from(model, start)
            return adapter.AdaptedModel.with_new_adapter(model, args.rank, args.modules)
        except (OSError, ValueError) as error:
            raise CommandError(f"Cannot adapt {args.draft_model}: {error}.") from None


def split(examples: Sequence[Example]) -> tuple[Sequence[Example], Sequence[Example]]:
    """Those to train on, and those to hold out."""
    run.require_enough(len(examples), "answers to different prompts")
    held = max(LEAST_HELD_OUT, min(run.MOST_HELD_OUT, round(HELD_OUT * len(examples))))
    return examples[held:], examples[:held]


def examples_from(prompts: Sequence[Prompt], args: argparse.Namespace) -> list[Example]:
    """In the order of their prompts' hashes, so that runs on logs that overlap hold out alike."""
    tokenizer = models.Tokenizer(args.model)
    config: Any = AutoConfig.from_pretrained(args.draft_model).get_text_config()
    try:
        maker = Examples(tokenizer.loaded, models.Tokenizer(args.draft_model).loaded, config)
    except ValueError as error:
        raise CommandError(f"{args.draft_model} cannot draft for {args.model}: {error}.") from None
    cache = _cache(args)
    made: dict[str | None, Example | None] = {}  # by the prompt's hash
    encode_reply = functools.partial(tokenizer.loaded.encode, add_special_tokens=False)
    unanswered = []
    for prompt in prompts:
        logged = None if args.ask else prompt.logged
        tokens = prompt.tokens(tokenizer.encode, logged.messages if logged else None)
        request = cache.request(prompt.name, tokens)
        if logged:
            made[request.rid] = maker.make(tokens, logged.output_ids or encode_reply(logged.text))
        else:
            unanswered.append(request)
    if made:
        say(f"Answers in the file, taken to be the target's own: {len(made)}.", stderr=True)
    unanswered = [request for request in unanswered if request.rid not in made]
    # Every log has a few aborted requests, and the target may not even fit on this machine.
    if unanswered and len(made) >= run.MIN_ANSWERS and not args.target_url:
        say(f"Left out, having no answer: {len(unanswered)}. See --target-url.", stderr=True)
        unanswered = []
    for file in _ask(cache, unanswered, args):
        sample = Sample.load(file)
        both, cut = sample.tokens.tolist(), int(sample.prompt_length)
        made[file.stem] = maker.make(both[:cut], both[cut:])
    if unusable := sum(example is None for example in made.values()):
        say(f"Left out, being empty or in another model's tokens: {unusable}.", stderr=True)
    return [example for key in sorted(made, key=str) if (example := made[key])]


def _cache(args: argparse.Namespace) -> answers.Cache:
    return answers.Cache.of(args, layers=(), token_bytes=0)


def _ask(cache: answers.Cache, requests: list[Request], args: argparse.Namespace) -> list[Path]:
    if not requests:
        return []
    running = None
    if args.target_url:
        live.require_model(running := Client(args.target_url), args.model, "--model")
        # Without a salt, its other users could find these prompts in its caches.
        salted = {"cache_salt": secrets.token_hex()}
        requests = [dataclasses.replace(request, native=salted) for request in requests]
    requests = answers.askable(requests, models.context_length(args.model))
    return answers.collect(cache, requests, args.model_flags, args.concurrency, running)


def _report(
    output: run.Output,
    student: adapter.AdaptedModel,
    rivals: Sequence[Path | None],
    trained_on: int,
    testing: Sequence[Example],
) -> bool:
    """Whether the new adapter beats having none, and each of its rivals."""
    # After a kill, one drafter of several may have been switched already.
    others = {folder.resolve() for folder in rivals if folder} - {output.folder.resolve()}
    with progress("Comparing"):
        before = {_NO_ADAPTER: student.hit_rate_with(None, testing)}
        try:
            for other in sorted(others):
                before[str(other)] = student.hit_rate_with(other, testing)
        except ValueError as error:
            raise CommandError(f"Cannot compare: {error}.") from None
        after = student.hit_rate(testing)
    tokens = sum(example.answer_length for example in testing)
    show_table(
        f"The drafter's first choice, for {tokens} tokens of {len(testing)} held-out answers",
        ("Adapter", "Hit rate"),
        [(name, f"{rate:.1%}") for name, rate in (*before.items(), (_NEW, after))],
    )
    counts = {"training": trained_on, "testing": len(testing)}
    output.write_report({"answers": counts, "hit_rate": after, "earlier_hit_rates": before})
    return after > max(before.values())

"""Measure speculative against plain decoding, on your models and prompts."""

import argparse
import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli import launch, models, plots, prompts
from sglang_spec.cli.bench import options, plot, table, tenants
from sglang_spec.cli.bench.arms import Arm, Endpoint, standard_arms
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, only_tasks, sample
from sglang_spec.cli.bench.variants import DEFAULT_VARIANTS
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.terminal import say

add_arguments = options.add_arguments

_DEFAULT_PROMPTS = 6
_NOTED = ("tasks", "raw", "tenant_burst", "tenant_tokens", "low_memory")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plots.check(args.plot)
        _check_writable(args.plot)
    results = Results.read(args.show) if args.show else _measure(args)
    table.show(results, counters=args.counters)
    if args.plot and results.runs:
        plot.draw(results, args.plot)
    return 0 if results.outputs_equal or args.allow_mismatch else 1


def _measure(args: argparse.Namespace) -> Results:
    options.check(args)
    output = args.output or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    _check_writable(output)
    if args.prompts and output.resolve() == args.prompts.resolve():
        raise CommandError("--output would overwrite --prompts.")
    pool = prompts.read_prompts(args.prompts) if args.prompts else prompts.built_in()
    if args.tasks:
        pool = only_tasks(pool, args.tasks)
    _check_enough(args, len(pool))
    if args.target_url:
        arms = _running_arms(args)
        return _benchmark(args, arms, pool, output).run()
    with launch.from_arguments(args) as setup:
        benchmark = _benchmark(args, _launched_arms(args, setup), pool, output)
        models.download(setup.draft_model)
        models.download(setup.model)
        _check_context(setup, benchmark.requests)
        if setup.cores.shared:
            say("The target and the drafter share cores, so the target has less.", stderr=True)
        return benchmark.run()


def _launched_arms(args: argparse.Namespace, setup: launch.Launch) -> list[Arm]:
    flags = args.total_baseline_flags or ()
    differs = flags or setup.cores.total != setup.cores.target
    wanted = differs and not args.no_total_baseline and not all(args.tenants)
    return standard_arms(
        args.variant or DEFAULT_VARIANTS,
        Endpoint.of("target", setup.target()),
        [Endpoint.of("drafter", setup.drafter())],
        Endpoint.of("plain", setup.plain()),
        Endpoint.of("plain-total", setup.plain_total(flags)) if wanted else None,
    )


def _running_arms(args: argparse.Namespace) -> list[Arm]:
    target = Endpoint.of("target", args.target_url)
    target.client.require("target")
    drafters = []
    for number, url in enumerate(args.drafter_url or (), 1):
        drafters.append(Endpoint.of("drafter" if number == 1 else f"drafter-{number}", url))
        drafters[-1].client.require("draft")
    total_url = None if args.no_total_baseline else args.total_baseline_url
    baselines = (_plain("plain", args.baseline_url), _plain("plain-total", total_url))
    return standard_arms(args.variant or DEFAULT_VARIANTS, target, drafters, *baselines)


def _plain(name: str, url: str | None) -> Endpoint | None:
    if url is None:
        return None
    endpoint = Endpoint.of(name, url)
    status = endpoint.client.status()
    if status and status.role == "target" and status.settings.get("state") != "paused":
        raise CommandError(f"{url} is a speculative target, so it cannot be a baseline.")
    return endpoint


def _benchmark(
    args: argparse.Namespace, arms: Sequence[Arm], pool: Sequence[prompts.Prompt], output: Path
) -> Benchmark:
    target = next(arm.endpoint for arm in arms if arm.kind == "variant")
    sampling = SampleSettings(
        **{f.name: getattr(args, f.name) for f in dataclasses.fields(SampleSettings)}
    )
    encode = functools.partial(_tokenizer(args.model, target).encode, raw=args.raw)
    size = args.num_prompts or _DEFAULT_PROMPTS
    requests = sample(pool, max(size, _prompts_needed(args)), encode, sampling)
    _check_enough(args, len(requests))
    if absent := {prompt.task for prompt in pool} - {request.task for request in requests}:
        say(f"The sample has no prompt of: {', '.join(sorted(absent)[:10])}.", stderr=True)
    say(f"Results go to {output} after each run.", stderr=True)
    return Benchmark(
        arms,
        _loads(args, min(size, len(requests))),
        requests,
        repeats=args.repeats,
        warm_cache=args.warm_cache,
        low_memory=args.low_memory,
        tenants=_tenants(args, arms[0].drafters[0]) if any(args.tenants) else None,
        seed=args.seed,
        output=output,
        notes=_notes(args, sampling, requests),
    )


def _loads(args: argparse.Namespace, size: int) -> list[Load]:
    closed = args.concurrency or ([] if args.rate else [1])
    shapes = [(users, None, max(size, users * args.requests_per_user)) for users in closed]
    shapes += [(1, rate, size) for rate in args.rate or ()]
    return [Load(*shape, tenants=share) for shape in shapes for share in args.tenants]


def _tokenizer(model: str | None, endpoint: Endpoint) -> models.Tokenizer:
    if endpoint.server:
        return models.Tokenizer(endpoint.server.model)
    if model:
        return models.Tokenizer(model)
    info = endpoint.client.model_info()
    try:
        return models.Tokenizer(str(info.get("tokenizer_path") or info.get("model_path")))
    except CommandError as error:
        raise CommandError(f"{error} Name a local copy with --model or --draft-model.") from None


def _tenants(args: argparse.Namespace, drafter: Endpoint) -> tenants.Tenants:
    encode = _tokenizer(args.draft_model, drafter).encode
    requests = tenants.built_in_requests(encode, args.tenant_tokens)
    return tenants.Tenants(drafter.client, requests, args.tenant_burst, args.seed)


def _notes(
    args: argparse.Namespace, sampling: SampleSettings, requests: Sequence[Request]
) -> dict[str, Any]:
    digest = hashlib.sha256(repr([list(request.input_ids) for request in requests]).encode())
    return {
        "prompts": args.prompts.name if args.prompts else "built-in",
        "sample_sha256": digest.hexdigest(),
        **dataclasses.asdict(sampling),
        **{name: getattr(args, name) for name in _NOTED},
    }


def _prompts_needed(args: argparse.Namespace) -> int:
    users = max(args.concurrency or [0 if args.rate else 1])
    return int(max(1, args.num_prompts or 0, users * args.requests_per_user))


def _check_enough(args: argparse.Namespace, available: int) -> None:
    if available < (needed := _prompts_needed(args)):
        raise CommandError(
            f"{args.prompts or 'The built-in set'} has {available} distinct prompts of the tasks "
            f"and lengths asked for, and this needs {needed}. Give more with --prompts, widen the "
            "filters, or lower --num-prompts or --concurrency."
        )


def _check_context(setup: launch.Launch, requests: Sequence[Request]) -> None:
    if any(flag.startswith("--context-length") for flag in setup.model_flags):
        return
    limit = models.context_length(setup.model)
    for request in requests:
        if limit and len(request.input_ids) + request.max_new_tokens > limit:
            raise CommandError(
                f"{request.name} has {len(request.input_ids)} tokens, and with its answer does not "
                f"fit the model's {limit}. Lower --max-prompt-tokens or --max-new-tokens."
            )


def _check_writable(path: Path) -> None:
    special = path.exists() and not path.is_file()
    if special or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"Cannot write {path}: name a file in a folder that you can write to.")

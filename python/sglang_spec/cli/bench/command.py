"""Measure speculative against plain decoding, on your models and prompts."""

import argparse
import contextlib
import dataclasses
import datetime
import hashlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sglang_spec.cli import launch, models, plots, prompts
from sglang_spec.cli.bench import options, plot, table, tenants
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.bench.variants import DEFAULT_VARIANTS
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.files import check_writable
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.prompts import Prompt
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import say

add_arguments = options.add_arguments

_DEFAULT_PROMPTS = 6
_SPREADSHEET_DAYS = range(43_000, 55_000)  # from 2017 to 2050
_NOTED = ("tasks", "tenant_burst", "tenant_tokens", "low_memory")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plots.check(args.plot)
    results = Results.read(args.show) if args.show else _measure(args)
    table.show(results, counters=args.counters)
    if args.plot and results.runs:
        plot.draw(results, args.plot)
    return 0 if results.outputs_equal or args.allow_mismatch else 1


def _measure(args: argparse.Namespace) -> Results:
    options.check(args)
    output = args.output or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    check_writable(output, beside=args.prompts)
    pool = _pool(args)
    with contextlib.ExitStack() as stack:
        setup = None if args.target_url else stack.enter_context(launch.from_arguments(args))
        arms = _launched_arms(args, setup) if setup else _running_arms(args)
        benchmark = _benchmark(args, arms, pool, output)
        if setup:
            setup.download()
        say(f"Results go to {output} after each run.", stderr=True)
        return benchmark.run()


def _pool(args: argparse.Namespace) -> list[Prompt]:
    pool = (
        prompts.read_prompts(args.prompts, column=args.column)
        if args.prompts
        else prompts.built_in()
    )
    known = sorted({prompt.task for prompt in pool})
    if unknown := [task for task in args.tasks or () if task not in known]:
        raise CommandError(f"No prompt has the task {unknown[0]!r}. There are: {', '.join(known)}.")
    pool = [prompt for prompt in pool if not args.tasks or prompt.task in args.tasks]
    if kept := sum(prompt.kept_from_drafters for prompt in pool):
        say(f"Requests that were kept from drafters, and will be again: {kept}.", stderr=True)
    if args.log_times and (timeless := next((p for p in pool if p.arrived is None), None)):
        raise CommandError(
            f'--log-times: {timeless.name} has no "timestamp" in ISO 8601 or in seconds. '
            "SGLang exports one for every request if it has --enable-metrics."
        )
    # SGLang exports a request when it ends, and logs of several servers may have been joined.
    if (args.in_order or args.log_times) and all(p.arrived is not None for p in pool):
        pool.sort(key=lambda prompt: prompt.arrived or 0)
    if args.log_times and int(pool[0].arrived or 0) in _SPREADSHEET_DAYS:
        raise CommandError(
            f"--log-times: the time of {pool[0].name} could be seconds or a spreadsheet's days. "
            "Write it as in 2026-03-01 10:00:00."
        )
    return pool


def _launched_arms(args: argparse.Namespace, setup: launch.Launch) -> list[Arm]:
    flags = args.total_baseline_flags or ()
    differs = flags or setup.cores.total != setup.cores.target
    wanted = differs and not args.no_total_baseline and not all(args.tenants)
    total = setup.plain_total(flags) if wanted else None
    arms = _arms(args, setup.target(), [setup.drafter()], setup.plain(), total)
    for rival in args.rival or ():
        endpoint = Endpoint.of(rival.name, setup.stock(rival.name, rival.flags))
        arms.append(Arm(rival.name, "rival", endpoint, arms[0].drafters))
    return arms


def _running_arms(args: argparse.Namespace) -> list[Arm]:
    baselines = (args.baseline_url, None if args.no_total_baseline else args.total_baseline_url)
    arms = _arms(args, args.target_url, args.drafter_url or [], *baselines)
    arms[1].endpoint.client.require("target")
    for url in filter(None, baselines):
        status = Client(url).status()
        if status and status.role == "target" and status.settings.get("state") != "paused":
            raise CommandError(f"{url} is a speculative target, so it cannot be a baseline.")
    for drafter in arms[0].drafters:
        drafter.client.require("draft")
    return arms


def _arms(
    args: argparse.Namespace,
    target: Server | str,
    drafters: Sequence[Server | str],
    plain: Server | str | None,
    total: Server | str | None,
) -> list[Arm]:
    """With no plain server, the baseline is the target, paused.

    The baseline has the drafters too: while it runs they draft nothing, so their own users'
    traffic in that run is the reference for the others.
    """
    ours = Endpoint.of("target", target)
    pool = [
        Endpoint.of("drafter" if number == 1 else f"drafter-{number}", drafter)
        for number, drafter in enumerate(drafters, 1)
    ]
    if plain:
        arms = [Arm("plain", "baseline", Endpoint.of("plain", plain), pool)]
    else:
        arms = [Arm("paused", "baseline", ours, pool, {"state": "paused"})]
    for variant in args.variant or DEFAULT_VARIANTS:
        arms.append(Arm(variant.name, "variant", ours, pool, variant.target, variant.drafter))
    if total:
        arms.append(Arm("plain-total", "total-baseline", Endpoint.of("plain-total", total)))
    return arms


def _benchmark(
    args: argparse.Namespace, arms: Sequence[Arm], pool: Sequence[Prompt], output: Path
) -> Benchmark:
    tokenizer, context = _model(args.model, arms[1].endpoint)
    given = {**vars(args), "context": context, "in_order": args.in_order or bool(args.log_times)}
    settings = SampleSettings(**{f.name: given[f.name] for f in dataclasses.fields(SampleSettings)})
    closed = args.concurrency or ([] if args.rate or args.log_times else [1])
    needed = max(args.num_prompts or 1, *(users * args.requests_per_user for users in closed), 1)
    size = args.num_prompts or (len(pool) if args.log_times else _DEFAULT_PROMPTS)
    requests = sample(_for_model(pool, tokenizer), max(size, needed), tokenizer.encode, settings)
    if len(requests) < needed:
        raise CommandError(
            f"{args.prompts or 'The built-in set'} has {len(requests)} prompts of the "
            f"tasks and lengths asked for, and this needs {needed}. Give more with --prompts, "
            "widen the filters, or lower --num-prompts or --concurrency."
        )
    if context and not args.target_url:
        _check_context(requests, context)
    if absent := {prompt.task for prompt in pool} - {request.task for request in requests}:
        say(f"The sample has no prompt of: {', '.join(sorted(absent)[:10])}.", stderr=True)
    size = min(size, len(requests))
    loads = [Load(users, requests=max(size, users * args.requests_per_user)) for users in closed]
    loads += [Load(rate=rate, requests=size) for rate in args.rate or ()]
    loads += [_at_log_times(requests[:size], speed) for speed in args.log_times or ()]
    ids = [list(turn.input_ids) for request in requests for turn in request.turns]
    return Benchmark(
        arms,
        [replace(load, tenants=share) for load in loads for share in args.tenants],
        requests,
        repeats=args.repeats,
        warm_cache=args.warm_cache,
        low_memory=args.low_memory,
        tenants=_tenants(args, arms[0].drafters[0]) if any(args.tenants) else None,
        seed=args.seed,
        output=output,
        notes={
            "prompts": args.prompts.name if args.prompts else "built-in",
            "sample_sha256": hashlib.sha256(repr(ids).encode()).hexdigest(),
            **dataclasses.asdict(settings),
            **{name: getattr(args, name) for name in _NOTED},
        },
    )


def _at_log_times(requests: Sequence[Request], speed: float) -> Load:
    seconds = ((requests[-1].arrived or 0) - (requests[0].arrived or 0)) / speed
    if not seconds:
        raise CommandError("--log-times needs requests of at least two different times.")
    length = datetime.timedelta(seconds=math.ceil(seconds))
    say(f"At {speed:g}x, the {len(requests)} requests of a run come within {length}.", stderr=True)
    return Load(rate=len(requests) / seconds, requests=len(requests), log_speed=speed)


def _for_model(pool: Sequence[Prompt], tokenizer: models.Tokenizer) -> Sequence[Prompt]:
    """A log's token ids mean nothing to a model that has another tokenizer."""
    loaded, logged = tokenizer.loaded, [prompt for prompt in pool if prompt.input_ids]
    both = next((prompt for prompt in logged if prompt.messages[0]["content"]), None)
    if max((max(prompt.input_ids) for prompt in logged), default=0) < len(loaded) and (
        not both or loaded.decode(both.input_ids) == both.messages[0]["content"]
    ):
        return pool
    usable = [p for p in pool if not p.input_ids or p.messages[0]["content"]]
    lost = f"Records that have no text, and are skipped: {len(pool) - len(usable)}."
    say(f"The file's token ids are not this model's, so its text is used. {lost}", stderr=True)
    return [dataclasses.replace(prompt, input_ids=()) for prompt in usable]


def _model(model: str | None, endpoint: Endpoint) -> tuple[models.Tokenizer, int | None]:
    """Its tokenizer, and its context length where that is known."""
    if server := endpoint.server:
        changed = any(flag.startswith("--context-length") for flag in server.flags)
        tokenizer = models.Tokenizer(server.model)  # this also fetches its configuration
        return tokenizer, None if changed else models.context_length(server.model)
    info = {} if model else endpoint.client.model_info()
    model = model or str(info.get("tokenizer_path") or info.get("model_path"))
    try:
        return models.Tokenizer(model), models.context_length(model)
    except CommandError as error:
        raise CommandError(f"{error} Name a local copy with --model or --draft-model.") from None


def _tenants(args: argparse.Namespace, drafter: Endpoint) -> tenants.Tenants:
    tokenizer, _ = _model(args.draft_model, drafter)
    requests = tenants.built_in_requests(tokenizer.encode, args.tenant_tokens)
    return tenants.Tenants(drafter.client, requests, args.tenant_burst, args.seed)


def _check_context(requests: Sequence[Request], limit: int) -> None:
    for request in requests:
        if len(request.input_ids) + request.max_new_tokens > limit:
            raise CommandError(
                f"{request.name} has {len(request.input_ids)} tokens, and with its answer does not "
                f"fit the model's {limit}. Lower --max-prompt-tokens or --max-new-tokens."
            )

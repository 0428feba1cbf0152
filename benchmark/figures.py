"""The experiments behind docs/benchmarks.md: `python benchmark/figures.py --prompts FILE NAME...`.

FILE is Spec-Bench's `question.jsonl`. Each experiment writes result files of `sglang-spec bench`.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import limits
from rig import Rig, shortened

from sglang_spec.cli import models
from sglang_spec.cli.bench import tenants as own_users
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import SATURATED, Load
from sglang_spec.cli.terminal import show_table
from support.liar import Liar

# Answers get shorter as the load rises, so that every run takes about as long.
TOKENS_AT = {1: 32, 2: 32, 4: 28, 8: 20, 16: 14, 32: 10}
FIXED = {"verify_budget": "full", "lookup": "off"}


def one_per_task(rig: Rig, **sampling: object) -> list[Request]:
    return rig.requests(6, 48, **sampling)


def short_prompts(rig: Rig) -> list[Request]:
    return rig.requests(32, 32, max_prompt_tokens=80, ignore_eos=True)


def sweep(rig: Rig, name: str, arms: list[Arm], users: tuple[int, ...], **options: object) -> None:
    for n in users:
        requests = shortened(short_prompts(rig), TOKENS_AT[n])
        rig.run(f"{name}-{n}", arms, requests, [Load(n, requests=max(2, n))], **options)


def speed(rig: Rig) -> None:
    """With empty caches, against the same target hardware and the same total hardware."""
    total = Arm("plain-total", "total-baseline", Endpoint.of("total", rig.setup.plain_total()))
    arms = [rig.baseline(), rig.arm("default"), total]
    results = rig.run("speed", arms, rig.requests(12, 64), warm_cache=False, idle_s=3)
    limits.show(results, rig.setup.model, rig.setup.cores.target)


def ablation(rig: Rig) -> None:
    """Each arm adds one technique to the one before."""
    bare = {"lookup": "off", "tree": "off"}
    arms = [
        rig.baseline(),
        rig.arm("fixed-4", mode="ordinary", num_steps=4, **FIXED),
        rig.arm("+budget", mode="ordinary", **bare),
        rig.arm("+overlap", guesses=1, **bare),
        rig.arm("+outcomes", **bare),
        rig.arm("+tree", lookup="off"),
        rig.arm("+lookup"),
        rig.arm("ordinary", mode="ordinary"),
    ]
    rig.run("ablation", arms, one_per_task(rig))


def sampling(rig: Rig) -> None:
    rig.run("sampling", [rig.baseline(), rig.arm("default")], one_per_task(rig, temperature=0.7))


def modes(rig: Rig) -> None:
    arms = [
        rig.arm(f"{mode}@{delay}", delay, mode=mode)
        for delay in (0, 20, 100)
        for mode in ("ordinary", "auto", "parallel")
    ]
    sweep(rig, "modes", [rig.baseline(), *arms], (1, 4, 16))


def load(rig: Rig) -> None:
    fixed = [rig.arm(f"fixed-{n}", num_steps=n, **FIXED) for n in (1, 2, 4)]
    shares = [rig.arm(f"d-cut-{s}", verify_budget=s, lookup="off") for s in (0.25, 0.5, 0.75, 1)]
    sweep(rig, "load", [rig.baseline(), rig.arm("auto"), *fixed, *shares], tuple(TOKENS_AT))


def busy(rig: Rig) -> None:
    """Under load the gain is no larger than the machine's drift, so one run tells little."""
    sweep(rig, "busy", [rig.baseline(), rig.arm("auto")], tuple(TOKENS_AT), repeats=3)


def liar(rig: Rig) -> None:
    """The only drafter is always wrong, and the lookup may not make up for it."""
    arm = Arm("liar", "variant", rig.target, [rig.drafter], {"lookup": "off"}, {"state": "paused"})
    with Liar(rig.spare_link, rig.setup.model, lies=("wrong",)):
        sweep(rig, "liar", [rig.baseline(), arm], (1, 4, 16), repeats=2)


def outage(rig: Rig) -> None:
    """The network falls silent just as each run begins."""
    arm = Arm(
        "outage",
        "variant",
        rig.target,
        (),
        {"lookup": "off"},
        before=rig.relay.partition,
        wait_for_drafter=False,
    )
    baseline = dataclasses.replace(rig.baseline(), before=rig.relay.heal)
    rig.run("outage-1", [baseline, arm], shortened(short_prompts(rig)[:1], 20), repeats=8)
    rig.relay.heal()


def variant_of_target(rig: Rig, name: str, **changes: object) -> tuple[list[Arm], Endpoint]:
    """A second target, with its own pause as the baseline, since memory is short."""
    setup = dataclasses.replace(rig.setup, logs=rig.setup.logs / name, **changes)
    target = Endpoint.of("target", setup.target())
    paused = Arm("paused", "baseline", target, [rig.drafter], {"state": "paused"})
    return [paused, Arm("auto", "variant", target, [rig.drafter])], target


def kv_full(rig: Rig) -> None:
    """KV for about four requests, and three times as many waiting."""
    arms, _ = variant_of_target(rig, "kv-full", model_flags=["--max-total-tokens", "256"])
    requests = shortened(short_prompts(rig)[:16], 20)
    rig.run("kv-full", arms, requests, [Load(16)], warm_cache=False)


def both_cores(rig: Rig) -> None:
    """The target has every core, and the drafter shares one of them."""
    shared = dataclasses.replace(rig.setup.cores, target=rig.setup.cores.total)
    arms, target = variant_of_target(rig, "both-cores", cores=shared)
    with rig.running(target):
        sweep(rig, "both-cores", arms, tuple(TOKENS_AT), repeats=3)


def tenants(rig: Rig) -> None:
    encode = models.Tokenizer(rig.setup.draft_model).encode
    users = own_users.Tenants(rig.drafter.client, own_users.built_in_requests(encode, 32))
    loads = [Load(tenants=share) for share in (0, 0.3, SATURATED)]
    requests = shortened(short_prompts(rig)[:3], 48)
    rig.run("tenants", [rig.baseline(), rig.arm("default")], requests, loads, tenants=users)


def steady_user(rig: Rig) -> None:
    """One user who never pauses, and no lookup to make up for missing drafts."""
    encode = models.Tokenizer(rig.setup.draft_model).encode
    user = own_users.Tenants(rig.drafter.client, own_users.built_in_requests(encode, 128), burst=1)
    arms, loads = [rig.baseline(), rig.arm("no-lookup", lookup="off")], [Load(tenants=SATURATED)]
    requests = shortened(short_prompts(rig)[:3], 48)
    rig.run("steady-user", arms, requests, loads, tenants=user, repeats=3)


def long_prompts(rig: Rig, count: int, least: int) -> list[Request]:
    """Spec-Bench has none so long, so each joins several of its articles."""
    articles = (p.messages[0]["content"] for p in rig.pool if p.task == "summarization")
    requests: list[Request] = []
    text = ""
    while len(requests) < count:
        text += next(articles).removeprefix("Summarize: ") + "\n\n"
        ids = rig.tokenizer.encode([{"role": "user", "content": f"{text}Summarize the above."}])
        if len(ids) >= least:
            requests.append(Request(f"long:{len(requests)}", ids, 48, ignore_eos=True))
            text = ""
    return requests


def compression(rig: Rig) -> None:
    """The target has the prompts cached, so that nothing hides the drafter's reading."""
    whole = dataclasses.replace(rig.arm("whole", prompt_keep=1), kind="baseline")
    arms = [whole, rig.arm("auto"), rig.arm("whole-again", prompt_keep=1)]
    rig.run("compression", arms, long_prompts(rig, 2, 2000), repeats=2)


def growth(rig: Rig) -> None:
    """Ten times the prompt, and ten times the queue. Run it first: a server's memory only grows."""
    (long,) = long_prompts(rig, 1, 2500)
    cases = {"queue4": shortened(short_prompts(rig)[:4], 16)}
    cases["queue40"] = rig.requests(40, 16, max_prompt_tokens=80, ignore_eos=True)
    for length in (250, 2500):
        ids = [*long.input_ids[: length - 16], *long.input_ids[-16:]]
        cases[f"prompt{length}"] = [dataclasses.replace(long, input_ids=ids)]
    arms, rows = [rig.baseline(), rig.arm("default")], []
    for name, requests in cases.items():
        results = rig.run(f"growth-{name}", arms, requests, [Load(len(requests))], warm_cache=False)
        seconds = (f"{run.metrics.seconds:.1f}" for run in results.runs[:2])
        sizes = (results.servers[n].resident_bytes for n in ("plain", "target", "drafter"))
        rows.append((name, *seconds, *(f"{size / 1e9:.2f}" for size in sizes)))
    header = ("Case", "Plain, s", "Target, s", "Plain, GB", "Target, GB", "Drafter, GB")
    show_table("Growth", header, rows)


EXPERIMENTS: dict[str, Callable[[Rig], None]] = {
    experiment.__name__.replace("_", "-"): experiment
    for experiment in (
        *(speed, ablation, sampling, modes, tenants, steady_user, compression),
        *(load, busy, liar, outage, kv_full, both_cores, growth),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("build/figures"))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the repeats")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rig = Rig(args.prompts, args.out, args.scale, args.seed)
    with rig.running(rig.drafter, rig.target, rig.plain):
        for name in args.names:
            print(f"\n{name}", file=sys.stderr)
            EXPERIMENTS[name](rig)


if __name__ == "__main__":
    main()

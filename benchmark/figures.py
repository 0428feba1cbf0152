"""The experiments behind docs/benchmarks.md: `python benchmark/figures.py --prompts FILE`.

FILE is Spec-Bench's `question.jsonl`. Each experiment writes result files of `sglang-spec bench`.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import limits
import numpy as np
from rig import Rig

from sglang_spec.cli import models
from sglang_spec.cli.bench import tenants
from sglang_spec.cli.bench.arms import Arm
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import SATURATED, Load
from support.liar import Liar

# Answers get shorter as the load rises, so that every run takes about as long.
TOKENS_AT = {1: 32, 4: 28, 8: 20, 16: 14, 32: 10}
FOUR_DRAFTS = {"num_steps": 4, "verify_budget": "full", "lookup": "off"}


def short_prompts(rig: Rig, count: int, tokens: int, **sampling: object) -> list[Request]:
    sample = rig.requests(max(16, count), tokens, max_prompt_tokens=80, ignore_eos=True, **sampling)
    return sample[:count]


def speed(rig: Rig) -> None:
    """With empty caches, so that the drafter reads each prompt while the target does."""
    arms = [rig.baseline(), rig.arm("default")]
    requests = rig.requests(10, 64, max_prompt_tokens=500)
    results = rig.run("speed", arms, requests, warm_cache=False, idle_s=3)
    limits.show(results, rig.setup.model, rig.setup.cores.target)


def ablation(rig: Rig) -> None:
    """A prompt of each task. From `four-drafts` on, each arm adds a technique to the one before."""
    bare = {"lookup": "off", "tree": "off"}
    arms = [
        rig.baseline(),
        rig.arm("default"),
        rig.arm("default@100", round_trip_ms=100),
        rig.arm("four-drafts", mode="ordinary", **FOUR_DRAFTS),
        rig.arm("+budget", mode="ordinary", **bare),
        rig.arm("+ahead", **bare),
    ]
    rig.run("ablation", arms, rig.requests(6, 48))


def load(rig: Rig) -> None:
    """Each user asks three times, for answers of differing lengths. With equal ones, plain decoding
    would keep all users in step, which spares it prefills and has no last answer to wait for."""
    arms = [rig.baseline(), rig.arm("default")]
    for users, tokens in TOKENS_AT.items():
        requests = short_prompts(rig, 3 * users, tokens)
        lengths = np.random.default_rng(0).integers(tokens // 2, 3 * tokens // 2 + 1, len(requests))
        pairs = zip(requests, lengths.tolist(), strict=True)
        requests = [dataclasses.replace(request, max_new_tokens=n) for request, n in pairs]
        rig.run(f"load-{users}", arms, requests, [Load(users)])


def modes(rig: Rig) -> None:
    """Each arm but the default does without one mechanism."""
    arms = [rig.baseline(), rig.arm("default")]
    arms += [rig.arm(mode, mode=mode) for mode in ("parallel", "ordinary")]
    arms += [rig.arm("no-tree", tree="off"), rig.arm("one-guess", guesses=1)]
    rig.run("modes", arms, short_prompts(rig, 2, 32))


def sampling(rig: Rig) -> None:
    requests = short_prompts(rig, 2, 32, temperature=0.7)
    rig.run("sampling", [rig.baseline(), rig.arm("default")], requests)


def faults(rig: Rig) -> None:
    """The drafter is always wrong, or the network falls silent just as a run begins."""
    alone, paused = {"lookup": "off"}, {"state": "paused"}
    baseline = dataclasses.replace(rig.baseline(), before=rig.relay.heal)
    requests = short_prompts(rig, 1, 32)
    with Liar(rig.spare_link, rig.setup.model, lies=("wrong",)):
        liar = Arm("liar", "variant", rig.target, [rig.drafter], alone, paused)
        rig.run("liar", [baseline, liar], requests)
    cut = {"before": rig.relay.partition, "wait_for_drafter": False}
    rig.run("outage", [baseline, Arm("outage", "variant", rig.target, (), alone, **cut)], requests)
    rig.relay.heal()


def steady_user(rig: Rig) -> None:
    """One user who never pauses, and no lookup to make up for missing drafts."""
    encode = models.Tokenizer(rig.setup.draft_model).encode
    user = tenants.Tenants(rig.drafter.client, tenants.built_in_requests(encode, 128), burst=1)
    arms, loads = [rig.baseline(), rig.arm("no-lookup", lookup="off")], [Load(tenants=SATURATED)]
    rig.run("steady-user", arms, short_prompts(rig, 2, 48), loads, tenants=user)


# In the order in which they run. Users and faults lower the gain for a while after.
EXPERIMENTS: dict[str, Callable[[Rig], None]] = {
    experiment.__name__.replace("_", "-"): experiment
    for experiment in (speed, ablation, load, modes, sampling, steady_user, faults)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("build/figures"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--shared-cores", action="store_true", help="Each server has all cores.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rig = Rig(args.prompts, args.out, args.repeats, args.seed, shared=args.shared_cores)
    with rig.running(rig.drafter, rig.target, rig.plain):
        for name in (name for name in EXPERIMENTS if name in args.run):
            print(f"\n{name}", file=sys.stderr)
            EXPERIMENTS[name](rig)


if __name__ == "__main__":
    main()

"""A trained DSpark head in a real server, on unseen prompts, with no remote drafter.

    python benchmark/dspark.py --prompts gsm8k_test.jsonl HEAD [OTHER_HEAD]

In `greedy` and `sampled` each head drafts whole chains, which gives its accepted length. The first
head is also timed against plain decoding: alone in `greedy`, and with more users in `load`, beside
a target with no head. `one-token` compares it with a draft of one token, at equal throughput.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.summary import decoding, per_user, summarize
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.dspark import config

CHAINS = {"verify_budget": "full", "lookup": "off"}
ALONE = {"lookup": "off"}
ONE_TOKEN = CHAINS | {"num_steps": 1}
FEW_USERS = (1, 2, 4, 8)
USERS = (*FEW_USERS, 16, 32)
RUNS = ("greedy", "sampled", "load", "one-token")


def loads_of(user_counts: tuple[int, ...]) -> list[Load]:
    return [Load(users, requests=max(4, users)) for users in user_counts]


def show_acceptance(results: Results, block_size: int) -> None:
    rows = []
    for row in (row for row in summarize(results) if row.arm.startswith("chains")):
        counters = row.runs[0].target.counters
        accepted = [counters[f"position_tokens.{k}.accepted"] for k in range(1, block_size + 1)]
        rounds = counters["position_tokens.1.accepted"] + counters["position_tokens.1.rejected"]
        shares = (f"{b / max(1, a):.0%}" for a, b in itertools.pairwise([rounds, *accepted]))
        rows.append((row.arm, f"{1 + sum(accepted) / rounds:.2f}", ", ".join(shares)))
    show_table("Whole chains", ("Arm", "Accepted length", "By position, if reached"), rows)


def show_equal_throughput(results: Results) -> None:
    """At each load's throughput with one token, the speed per user on the head's own curve."""
    curves = {
        arm: [
            (row.spread(decoding).median, row.spread(per_user).median)
            for row in summarize(results)
            if row.arm == arm
        ]
        for arm in ("one-token", "head")
    }
    throughputs, speeds = zip(*sorted(curves["head"]), strict=True)
    for users, (throughput, speed) in zip(FEW_USERS, curves["one-token"], strict=True):
        gain = f"{np.interp(throughput, throughputs, speeds) / speed - 1:+.0%} for each user"
        gain = gain if throughput <= throughputs[-1] else "beyond the head's curve"
        say(f"At {throughput:.1f} tokens/s, which one token gives {users} users: {gain}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("heads", type=Path, nargs="+")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--run", choices=RUNS, nargs="+", default=RUNS)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/figures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    description, notes = config.read(args.heads[0])
    encode, logs = models.Tokenizer(notes.target).encode, Path(tempfile.mkdtemp())
    pool = prompts.read_prompts(args.prompts)[: max(args.count, *USERS)]

    def endpoint(name: str, *flags: str) -> Endpoint:
        own = cores.choose().target
        return Endpoint.of(name, Server(notes.target, flags, cores=own, log=logs / f"{name}.log"))

    def run(name: str, arms: list[Arm], loads: list[Load], tokens: int, **sampling) -> Results:
        requests = [Request(p.name, encode(p.messages), tokens, **sampling) for p in pool]
        options = {"repeats": args.repeats, "warm_cache": True, "idle_s": 0}
        results = Benchmark(
            arms, loads, requests, output=args.out / f"{name}.json", **options
        ).run()
        table.show(results, counters=False)
        return results

    role = ("--speculative-algorithm", "SPECTRE", "--spectre-role", "target")
    heads = [endpoint(h.name, *role, "--spectre-dspark-path", str(h)) for h in args.heads]
    plain = Arm("plain", "baseline", endpoint("plain"))
    alone = Arm("head", "variant", heads[0], settings=ALONE)
    servers = [e.server for e in (plain.endpoint, *heads)]
    with launch.supervising(servers):
        launch.bring_up(servers)
        arms = [plain, alone, Arm("head+lookup", "variant", heads[0])]
        chains = [Arm(f"chains-{head.name}", "variant", head, settings=CHAINS) for head in heads]
        loads = [Load(requests=args.count)]
        if "greedy" in args.run:
            show_acceptance(run("dspark", [*arms, *chains], loads, 128), description.block_size)
        if "sampled" in args.run:
            results = run("dspark-sampled", [plain, *chains], loads, 64, temperature=1.0)
            show_acceptance(results, description.block_size)
        if "load" in args.run:
            bare = endpoint("no-head", *role)
            without = Arm("no-head", "variant", bare, settings=ALONE, wait_for_drafter=False)
            run("dspark-load", [plain, without, alone], loads_of(USERS), 32)
        if "one-token" in args.run:
            arms = [plain, Arm("one-token", "variant", heads[0], settings=ONE_TOKEN), alone]
            show_equal_throughput(run("dspark-one-token", arms, loads_of(FEW_USERS), 64))


if __name__ == "__main__":
    main()

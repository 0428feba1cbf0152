"""A trained DSpark head in a real server, on unseen prompts, with no remote drafter.

    python benchmark/dspark.py --prompts gsm8k_test.jsonl HEAD

It is timed against plain decoding, beside a target that has no head.
"""

import argparse
from pathlib import Path

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.servers import Server
from sglang_spec.dspark import config

ALONE = {"lookup": "off"}
ROLE = ("--speculative-algorithm", "SPECTRE", "--spectre-role", "target")
# By users: requests, and the longest answer.
SIZES = {1: (4, 128), 4: (4, 32), 16: (16, 32), 32: (32, 16)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("head", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/figures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    model, pool = config.read(args.head)[1].target, prompts.read_prompts(args.prompts)
    encode = models.Tokenizer(model).encode

    def endpoint(name: str, *flags: str) -> Endpoint:
        log = args.out / "logs" / f"dspark-{name}.log"
        return Endpoint.of(name, Server(model, flags, cores=cores.choose().target, log=log))

    with_head = endpoint("head", *ROLE, "--spectre-dspark-path", str(args.head))
    arms = [
        Arm("plain", "baseline", endpoint("plain")),
        Arm("head", "variant", with_head, settings=ALONE),
        Arm("no-head", "variant", endpoint("no-head", *ROLE), (), ALONE, wait_for_drafter=False),
    ]
    servers = [arm.endpoint.server for arm in arms]
    options = {"repeats": args.repeats, "warm_cache": True, "idle_s": 0}
    with launch.supervising(servers):
        launch.bring_up(servers)
        for users, (count, tokens) in SIZES.items():
            requests = [Request(p.name, encode(p.messages), tokens) for p in pool[:count]]
            output = args.out / f"dspark-{users}.json"
            results = Benchmark(arms, [Load(users)], requests, output=output, **options).run()
            table.show(results, counters=False)


if __name__ == "__main__":
    main()

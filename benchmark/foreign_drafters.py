"""The speedup that drafters with other tokenizers bring, with the lookup off."""

import argparse
import dataclasses
import functools
from pathlib import Path

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.load import Load
from sglang_spec.cli.servers import HOST, free_port

DRAFTERS = ["ibm-granite/granite-4.0-350m", "openai-community/gpt2"]
SMALL_POOL = ["--max-total-tokens", "4096"]


def arms_of(args: argparse.Namespace) -> list[Arm]:
    """One target has all the drafters, which take turns."""
    flags = {"model_flags": SMALL_POOL, "target_flags": ["--spectre-lookup", "off"]}
    setup = launch.Launch(args.model, "", cores.choose(), args.out / "logs", **flags)
    drafters, links = [], []
    for model in args.drafters:
        name, link = model.rpartition("/")[2], f"zmq://{HOST}:{free_port()}"
        models.download(model)
        own = dataclasses.replace(setup, draft_model=model, link=link, logs=setup.logs / name)
        drafters.append(Endpoint.of(name, own.drafter()))
        links.append(link)

    def use(chosen: Endpoint) -> None:
        for drafter in drafters:
            drafter.client.configure({"state": "on" if drafter is chosen else "paused"})

    target = Endpoint.of("target", setup.target(",".join(links)))
    return [
        Arm("plain", "baseline", Endpoint.of("plain", setup.plain())),
        *(Arm(d.name, "variant", target, [d], before=functools.partial(use, d)) for d in drafters),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("build/foreign-drafters"))
    parser.add_argument("--model", default=models.DEFAULT_MODEL)
    parser.add_argument("--drafters", nargs="+", default=DRAFTERS)
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    pool, encode = prompts.read_prompts(args.prompts), models.Tokenizer(args.model).encode
    requests = sample(pool, args.num_prompts, encode, SampleSettings(0, 32, max_prompt_tokens=80))
    options = {"repeats": args.repeats, "idle_s": 0, "output": args.out / "speed.json"}
    table.show(Benchmark(arms_of(args), [Load()], requests, **options).run(), counters=False)


if __name__ == "__main__":
    main()

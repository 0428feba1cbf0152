"""Times decode steps of Qwen3-8B's and Qwen3-0.6B's shapes, ours beside stock's, on one device.

The weights are random, so drafts are seldom right: these are the costs of steps, not speedups.
"""

import contextlib
import json
import random
import sys
import time
from pathlib import Path

import torch
import transformers
from gpu import random_pair

from families.answers import CHAINS
from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models
from support.served import Served, eventually, role

_QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
if torch.cuda.is_available():
    SHAPES = {
        "Qwen3-8B": _QWEN3 | dict(zip(_SIZES, (4096, 12288, 36, 32), strict=True)),
        "Qwen3-0.6B": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16), strict=True)),
    }
    BATCHES = (1, 16, 64)
    FLAGS = ["--attention-backend", "flashinfer", "--disable-prefill-cuda-graph"]
    FLAGS += ["--cuda-graph-bs-decode", *map(str, BATCHES)]
else:
    SHAPES = {"tiny": {"vocab_size": 4096}, "tinier": {"vocab_size": 4096, "num_hidden_layers": 1}}
    BATCHES, FLAGS = (1, 4), []
PROMPT, SHORT, LONG, DRAFTED = 256, 8, 136, 48  # tokens
SAMPLINGS = {"greedy": {}, "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8}}
ARMS = {"paused": {"state": "paused"}}
ARMS |= {f"chains of {steps}": CHAINS | {"num_steps": steps} for steps in (1, 3, 7)}


def servers(folder):
    """Stock's and ours for the large shape, and then for the small one."""
    for name, shape in SHAPES.items():
        config = transformers.Qwen3Config(**tiny_models.SHAPE | shape)
        config.architectures = ["Qwen3ForCausalLM"]
        config.save_pretrained(folder / name)
        random_pair.tokenizer(config.vocab_size).save_pretrained(folder / name)
    (large, small), link = SHAPES, f"zmq://{HOST}:{free_port()}"
    flags = [*FLAGS, "--load-format", "dummy", "--max-running-requests", str(BATCHES[-1])]
    flags += ["--max-total-tokens", str(2 * BATCHES[-1] * (PROMPT + LONG))]
    roles = {
        "stock": (large, []),
        "target": (large, [*role("target", link), "--spectre-lookup", "off"]),
        "small-stock": (small, []),
        "drafter": (small, [*role("draft", link), "--spectre-draft-kv-share", "0.9"]),
    }
    return [
        Served(str(folder / model), [*flags, *own], log=folder / f"{name}.log")
        for name, (model, own) in roles.items()
    ]


def run(server, batch, tokens, sampling):
    rng = random.Random(0)
    prompts = [rng.choices(range(5, 4096), k=PROMPT) for _ in range(batch)]
    start = time.perf_counter()
    server.generate(prompts, tokens, ignore_eos=True, **sampling)
    return time.perf_counter() - start


def token_ms(server, batch, sampling):
    """A long answer less a short one, which leaves out the prefill and HTTP. The best of three."""
    short, long = (min(run(server, batch, n, sampling) for _ in range(3)) for n in (SHORT, LONG))
    return round(1000 * (long - short) / (LONG - SHORT), 3)


def drafted_steps(target, drafter, batch, sampling):
    """By the servers' own clocks. Taking turns, the two do not compete for the device."""
    run(target, batch, DRAFTED, sampling)  # the drafter reads the prompts, and kernels are compiled
    with target.counting() as ours, drafter.counting() as theirs:
        run(target, batch, DRAFTED, sampling)
    rounds = sum(ours[f"rounds.{mode}"] for mode in ("ordinary", "parallel", "plain"))
    figures = {f"{x}_ms": 1000 * ours[f"round_seconds.{x}"] for x in ("verify", "gap", "wait")}
    figures["drafts_a_round"] = ours["draft_tokens.accepted"] + ours["draft_tokens.rejected"]
    figures["share_with_no_draft"] = ours["rounds.plain"]
    figures = {name: total / rounds for name, total in figures.items()}
    if steps := theirs["drafter_steps.alone"]:
        figures["draft_step_ms"] = 1000 * theirs["drafter_seconds.alone"] / steps
    return {name: round(value, 3) for name, value in figures.items()}


def rows(stock, target, small_stock, drafter):
    large, small = SHAPES
    for name, sampling in SAMPLINGS.items():
        for batch in BATCHES:
            case = {"requests": batch, "sampling": name}
            for shape, server in ((large, stock), (small, small_stock)):
                step_ms = token_ms(server, batch, sampling)
                yield case | {"shape": shape, "arm": "stock", "step_ms": step_ms}
            for arm, settings in ARMS.items():
                with target.settings(**settings):
                    if arm == "paused":
                        figures = {"step_ms": token_ms(target, batch, sampling)}
                    else:
                        figures = drafted_steps(target, drafter, batch, sampling)
                yield case | {"shape": large, "arm": arm, **figures}


def main(folder, report):
    with contextlib.ExitStack() as stack, report.open("w") as file:
        started = [stack.enter_context(server) for server in servers(folder)]
        for server in started:
            server.wait_ready()
        eventually(started[1].drafters_up)
        for row in rows(*started):
            print(json.dumps(row), file=file, flush=True)  # a deadline keeps those before it
        ours, theirs = (server.status()["counters"] for server in started[1::2])
    if ours["errors"] or theirs["errors"] or not ours["rounds.ordinary"]:
        sys.exit("These are not the times of speculation: it met errors, or verified no draft.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Judging 16 prefixes in one pass, against a call for each, with and without the prefix cache.

    python benchmark/prefixes.py [--model NAME]

The single pass starts from the prompt's KV, as it does in serving, so the prompt's prefill is
added to its time.
"""

import argparse
import statistics
import time

from parse import add_servers, pair
from transformers import AutoTokenizer

from sglang_spec.cli import models
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import ask
from sglang_spec.cli.terminal import show_table
from sglang_spec.config.parse import Judging
from sglang_spec.verify.judging import Suffix

PREFIXES = 16
QUESTION = "Explain in detail how a bicycle works, and how its design has changed over the years."


def separately(target: Client, texts: list[list[int]], *, cached: bool) -> float:
    seconds = 0.0
    for index, text in enumerate(texts):
        if not (cached and index):
            target.flush_cache()
        started_at = time.perf_counter()
        ask(target, [Request("a prefix", text, 1, custom_params={"spectre": False})])
        seconds += time.perf_counter() - started_at
    return seconds


def together(target: Client, prompt: list[int], length: int) -> float:
    """Only the judging counts: the same draft is the input of the other two."""
    target.flush_cache()
    fields = {"spectre_parse": True, "spectre_parse_score": "verdict", "spectre_parse_threshold": 0}
    (answer,) = ask(target, [Request("the draft", prompt, 1 + length, custom_params=fields)])
    assert answer.meta_info["spectre_judged_tokens"] == length
    return answer.first - answer.sent + answer.meta_info["spectre_parse"]["judge_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    add_servers(parser)
    args = parser.parse_args()
    model = args.model or models.DEFAULT_MODEL
    prompt = models.Tokenizer(model).encode([{"role": "user", "content": QUESTION}])
    suffix = Suffix.of(AutoTokenizer.from_pretrained(model), Judging()).tokens
    with pair(args, "--spectre-parse-rows", "1024") as (target, _):
        (audit,) = ask(
            target, [Request("audit", prompt, 420, custom_params={"spectre_parse": "audit"})]
        )
        report = audit.meta_info["spectre_parse"]
        lengths = report["boundaries"][:PREFIXES]
        assert len(report["boundaries"]) > PREFIXES, "the draft is too short"
        texts = [[*prompt, audit.output_ids[0], *report["draft"][:n], *suffix] for n in lengths]
        arms = {
            "one pass": lambda: together(target, prompt, lengths[-1]),
            "16 calls, prefix cache": lambda: separately(target, texts, cached=True),
            "16 calls, no cache": lambda: separately(target, texts, cached=False),
        }
        runs = [{name: run() for name, run in arms.items()} for _ in range(args.repeats)]
    rows = []
    for name in arms:
        ratios = [run[name] / run["one pass"] for run in runs]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        rows.append((name, f"{statistics.median(run[name] for run in runs):.1f}", spread))
    title = f"Prompt {len(prompt)}, draft {lengths[-1]} and suffix {len(suffix)} tokens"
    show_table(title, ("Way", "Seconds", "Over one pass"), rows)


if __name__ == "__main__":
    main()

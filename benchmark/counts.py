"""What one round asks of a GPU, on both sides, beside stock SGLang's NGRAM. It needs no GPU."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sglang_spec.cli.terminal import say, show_table

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from srt import process
from srt.shapes import PARAMS, REAL_VOCABULARY, WIDTH

SIZES = (1, 64)
COLUMNS = ("syncs", "copies", "operators", "MB")
NOTES = f"""
Counted on a fake CUDA device, with a vocabulary of {REAL_VOCABULARY:,}. Nothing here ran on a GPU.
A target's round is one turn of SGLang's overlap loop, with {WIDTH} rows a request, FlashInfer's
masks and 100 tokens of context. A draft step has 4 rows a request. The head has
the paper's size for Qwen3-8B. Both have 1,000 tokens of context.
A custom kernel or a graph is one operator. Bytes are each operator's inputs and outputs, once:
a kernel that goes over its input several times, as filters do, moves more.
Not counted, for us or NGRAM: the model, the copies into its graph, the KV that a tree moves, and
the attention backend's plan. Only a draft step's syncs include FlashInfer's plan."""
Call = Callable[..., Any]


def row(name: str, count: Callable[[int], Any]) -> list[str]:
    cells = [name]
    for counts in map(count, SIZES):
        numbers = len(counts.syncs), counts.copies, counts.operators, counts.bytes / 1e6
        cells += [f"{number:,.0f}" for number in numbers]
    return cells


def rows(ours: Call, stock: Call) -> Iterator[list[str]]:
    for kind, params in PARAMS.items():
        yield row(f"Target, {kind}", lambda n, p=params: ours("rounds:count", n, p))
        yield row(f"NGRAM, {kind}", lambda n, p=params: stock("ngram:count", n, p))
    greedy = PARAMS["greedy"]
    yield row("Target, no drafts", lambda n: ours("rounds:count", n, greedy, speculates=False))
    for name, options in (
        ("greedy", {"sampled": False}),
        ("sampled", {"sampled": True}),
        ("sampled, with 64 users", {"sampled": True, "users": 64}),
    ):
        yield row(f"Drafter, {name}", lambda n, o=options: ours("steps:count", n, **o)[0])
    yield row("DSpark head, sampled", lambda n: ours("heads:count", n, sampled=True))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as model,
        process.rig(Path(model)) as ours,
        process.spawn() as stock,
    ):
        stock("ngram:start", model)
        header = ["", *(f"{name} at {size}" for size in SIZES for name in COLUMNS)]
        show_table("One round, by the number of requests", header, list(rows(ours, stock)))
    say(NOTES)


if __name__ == "__main__":
    main()

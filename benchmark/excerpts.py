"""How often the drafter is right about the target's answers when it sees only part of the text.

An *excerpt* is read in place of the prompt. With a *window*, the drafter has read the whole prompt,
and each later token attends only to the text's first few tokens and to its last ones.
"""

import argparse
import collections
import copy
import json
import tempfile
from pathlib import Path

import requests
import torch
import transformers

from sglang_spec.cli import models, prompts
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import show_table
from sglang_spec.policy.target.compression import excerpt

SIZES = (64, 128, 256, 512)
HEAD = 16  # of a window
LONG, COUNT, TOKENS = range(750, 1300), 10, 200


def answered(file: Path) -> list[tuple[list[int], list[int]]]:
    tokenizer = models.Tokenizer(models.DEFAULT_MODEL)
    texts = (tokenizer.encode(next(iter(p.turns()))) for p in prompts.read_prompts(file))
    long = [text for text in texts if len(text) in LONG]
    long = long[:: max(1, len(long) // COUNT)][:COUNT]
    params = {"temperature": 0, "max_new_tokens": TOKENS}
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--max-total-tokens", "40000"]
        with Server(models.DEFAULT_MODEL, flags, log=Path(folder, "log")) as server:
            server.wait_ready()
            body = {"input_ids": long, "sampling_params": params}
            answers = requests.post(f"{server.url}/generate", json=body).json()
    return [(text, answer["output_ids"]) for text, answer in zip(long, answers, strict=True)]


def read(model, prompt: list[int]):
    """The KV of all but its last token."""
    return model(torch.tensor([prompt[:-1]]), logits_to_keep=1).past_key_values


def hits(model, cache, last: int, answer: list[int], window: int | None = None) -> int:
    length = cache.get_seq_length()
    key = torch.arange(length + len(answer))
    query = key[length:, None]
    seen = (key <= query) & ((key < HEAD) | (key > query - (window or len(key) + HEAD) + HEAD))
    tokens = torch.tensor([[last, *answer[:-1]]])
    output = model(tokens, attention_mask=seen[None, None], past_key_values=copy.deepcopy(cache))
    return int((output.logits[0].argmax(1) == torch.tensor(answer)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--answers", type=Path, help="Keeps the target's answers for another run.")
    args = parser.parse_args()
    is_kept = args.answers and args.answers.exists()
    cases = json.loads(args.answers.read_text()) if is_kept else answered(args.prompts)
    if args.answers:
        args.answers.write_text(json.dumps(cases))
    name, right = models.DEFAULT_DRAFT_MODEL, collections.Counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    markers = transformers.AutoTokenizer.from_pretrained(name).all_special_ids
    with torch.no_grad():
        for prompt, answer in cases:
            whole, last = read(model, prompt), prompt[-1]
            right["all"] += hits(model, whole, last, answer)
            for size in SIZES:
                right["window", size] += hits(model, whole, last, answer, size)
                cut = excerpt(prompt, len(prompt), size, markers)
                right["excerpt", size] += hits(model, read(model, cut), last, answer)
    total = sum(len(answer) for _, answer in cases)
    rows = [
        (
            kind,
            *(f"{right[kind, size] / total:.1%}" for size in SIZES),
            f"{right['all'] / total:.1%}",
        )
        for kind in ("excerpt", "window")
    ]
    title = f"The first choice is right, over {len(cases)} answers of {total} tokens"
    show_table(title, ("Tokens seen", *map(str, SIZES), "All"), rows)


if __name__ == "__main__":
    main()

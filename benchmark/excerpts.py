"""Which part of a long prompt should a drafter read? Compares ways to choose, on running servers.

The target answers each prompt. The drafter then predicts that answer token by token, from each
kind of excerpt. "With lookup" also counts tokens that a lookup in the whole text gets right.
"""

import argparse
import collections
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import requests

from sglang_spec.cli import models, prompts
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.policy.target import compression
from sglang_spec.policy.target.lookup import Lookup
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.protocol.messages import MAX_COUNT

SIZE, PASSAGE, ANSWER, STRIDE = compression.MIN_EXCERPT, 32, 48, 16
Choose = Callable[[list[int], list[int]], list[int]]  # from the prompt and the answer so far


def head_and_tail(prompt: list[int], _answer: list[int]) -> list[int]:
    return compression.excerpt(prompt, len(prompt), SIZE, markers=(1, 2))


def passages(prompt: list[int], answer: list[int], *, follow: bool) -> list[int]:
    """Keeps both ends, and the passages that share most rare tokens with a query.

    The query is the two ends, where the question stands, or else the answer's latest tokens.
    """
    end = SIZE // 4
    head, middle, tail = prompt[:end], prompt[end:-end], prompt[-end:]
    query = set(answer[-STRIDE:] if follow and answer else head + tail)
    pieces = [middle[i : i + PASSAGE] for i in range(0, len(middle), PASSAGE)]
    spread = collections.Counter(token for piece in pieces for token in set(piece))
    scores = [sum(math.log(len(pieces) / spread[t]) for t in query & set(p)) for p in pieces]
    best = sorted(range(len(pieces)), key=lambda i: -scores[i])[: (SIZE - 2 * end) // PASSAGE]
    return head + [token for i in sorted(best) for token in pieces[i]] + tail


WAYS: dict[str, Choose] = {
    "whole prompt": lambda prompt, _: prompt,
    "tail": lambda prompt, _: prompt[-SIZE:],
    "head and tail": head_and_tail,
    "passages near the question": functools.partial(passages, follow=False),
    "passages that the answer draws on": functools.partial(passages, follow=True),
}


def generate(url: str, ids: list[int], tokens: int, **fields: Any) -> Any:
    params = {"temperature": 0, "max_new_tokens": tokens}
    body = {"input_ids": ids, "sampling_params": params, **fields}
    response = requests.post(f"{url}/generate", json=body, timeout=3600)
    response.raise_for_status()
    return response.json()


def looked_up(prompt: list[int], answer: list[int]) -> list[int | None]:
    """What the lookup proposes for each place of the answer."""
    table, one = RequestTable(1, MAX_COUNT), np.ones(1, np.int64)
    rows = np.array([table.admit(TargetReq(np.array(prompt), len(prompt), MAX_COUNT))])
    lookup, proposals = Lookup(table), []
    for token in answer:
        lookup.index(rows)
        chains = lookup.propose(rows, one)
        proposals.append(None if chains is None else int(chains.tokens[0, 0]))
        table.append(rows, one, np.array([token]))
    return proposals


def score(url: str, choose: Choose, prompt: list[int], answer: list[int]) -> dict[str, int]:
    totals, last, proposals = collections.Counter[str](), [], looked_up(prompt, answer)
    for start in range(0, len(answer), STRIDE):
        excerpt = choose(prompt, answer[:start])
        totals["read"] += len(excerpt) + start if excerpt != last else 0
        last, fields = excerpt, {"return_logprob": True, "top_logprobs_num": 1}
        fields["logprob_start_len"] = len(excerpt) + start - 1
        meta = generate(url, excerpt + answer[: start + STRIDE], 0, **fields)["meta_info"]
        for place, top in enumerate(meta["input_top_logprobs"][1:], start):
            totals["alone"] += top[0][1] == answer[place]
            totals["with lookup"] += answer[place] in (top[0][1], proposals[place])
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--target-url", default="http://127.0.0.1:30000")
    parser.add_argument("--drafter-url", default="http://127.0.0.1:30001")
    parser.add_argument("--num-prompts", type=int, default=8)
    args = parser.parse_args()
    encode = models.Tokenizer(models.DEFAULT_DRAFT_MODEL).encode
    long = SampleSettings(min_prompt_tokens=2 * SIZE, max_prompt_tokens=1400)
    chosen = sample(prompts.read_prompts(args.prompts), args.num_prompts, encode, long)
    totals, tokens = {name: collections.Counter[str]() for name in WAYS}, 0
    for request in chosen:
        prompt = list(request.input_ids)
        answer = generate(args.target_url, prompt, ANSWER)["output_ids"]
        tokens += len(answer)
        for name, choose in WAYS.items():
            totals[name].update(score(args.drafter_url, choose, prompt, answer))
    print(f"{len(chosen)} prompts, {tokens} tokens of answers")
    for name, total in totals.items():
        alone, helped = total["alone"] / tokens, total["with lookup"] / tokens
        read = total["read"] / len(chosen)
        print(f"{name:34} reads {read:5.0f}, right {alone:.1%}, with lookup {helped:.1%}")


if __name__ == "__main__":
    main()

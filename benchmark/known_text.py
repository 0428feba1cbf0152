"""What known text brings: beside a drafter, and on a server that has none.

`request_sets.py` makes the files for --sql and --json. Requests go one at a time, each on a warm
prefix cache, so speeds are of decoding. The arms take turns on each, on one target, and their
answers are compared.
"""

import argparse
import collections
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import paired
import requests

from sglang_spec.cli import cores, launch, models
from sglang_spec.cli.client import Client
from sglang_spec.cli.terminal import say, show_table

EDITS = (
    "Rename the function to `solve`.",
    "Add a comment line at the top that says what the file is for.",
    "Put `import math` at the top.",
)
Body = dict[str, Any]


class Arm(NamedTuple):
    name: str
    word: bool | str  # the request's `spectre`
    knows_text: bool  # No setting turns a grammar's drafts off, so those come in any case.


PLAIN = Arm("plain", False, False)
ARMS = (
    PLAIN,
    Arm("known text", "local", True),
    Arm("drafter", True, False),
    Arm("both", True, True),
)


def lines(file: Path) -> Iterator[Body]:
    return map(json.loads, file.read_text().splitlines())


def edits(humaneval: Path) -> Iterator[Body]:
    for task, edit in zip(lines(humaneval), itertools.cycle(EDITS)):
        old = task["prompt"] + task["canonical_solution"]
        text = f"```python\n{old}```\n\n{edit} Change nothing else. Reply with the whole file."
        yield {"messages": [{"role": "user", "content": text}], "max_tokens": 256, "old": old}


def ask(url: str, arm: Arm, prompt: list[int], body: Body, tokens: int) -> tuple[Body, float]:
    custom: Body = {"spectre": arm.word}
    if arm.knows_text and "old" in body:
        custom["spectre_prediction"] = body["old"]
    params: Body = {"temperature": 0, "max_new_tokens": tokens, "custom_params": custom}
    if shape := body.get("response_format"):
        params["json_schema"] = json.dumps(shape["json_schema"]["schema"])
    request = {"input_ids": prompt, "sampling_params": params}
    # Without a salt there is no memory. With one for each arm, none drafts from another's answer.
    request |= {"cache_salt": arm.name} if arm.knows_text else {}
    started_at = time.perf_counter()
    response = requests.post(f"{url}/generate", json=request, timeout=900)
    response.raise_for_status()
    return response.json(), time.perf_counter() - started_at


def measure(name: str, bodies: list[Body], target: Client, tokenizer: models.Tokenizer) -> None:
    lengths, speeds = ({arm: [] for arm in ARMS} for _ in range(2))
    sources = {arm: collections.Counter[str]() for arm in ARMS}
    for number, body in enumerate(bodies):
        prompt, outputs = tokenizer.encode(body["messages"]), set()
        for arm in ARMS[:: -1 if number % 2 else 1]:
            target.configure({"lookup": "on" if arm.knows_text else "off"})
            ask(target.url, arm, prompt, body, 1)
            answer, seconds = ask(target.url, arm, prompt, body, body["max_tokens"])
            outputs.add(tuple(answer["output_ids"]))
            tokens = len(answer["output_ids"]) - 1  # the first is the prefill's
            lengths[arm].append((tokens, answer["meta_info"].get("spec_verify_ct") or tokens))
            speeds[arm].append((tokens, seconds))
            sources[arm].update(answer["meta_info"]["spectre"]["accepted_tokens"])
        if len(outputs) > 1:
            raise SystemExit(f"The answers to request {number + 1} of {name} differ.")
    say(f"{name}: {len(bodies)} requests, {sum(tokens for tokens, _ in speeds[PLAIN])} tokens")
    rows = [
        (
            arm.name,
            f"{paired.rate(lengths[arm]):.2f}",
            paired.gain(speeds[arm], speeds[PLAIN]),
            ", ".join(f"{source} {count}" for source, count in sources[arm].most_common()),
        )
        for arm in ARMS[1:]
    ]
    show_table(name, ("Drafts from", "Accept length", "Speedup", "Accepted tokens"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sql", "json", "humaneval"):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    parser.add_argument("--requests", type=int, nargs=3, default=[24, 6, 3], help="of those sets")
    parser.add_argument("--out", type=Path, default=Path("build/known-text"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    setup = launch.Launch(
        models.DEFAULT_MODEL, models.DEFAULT_DRAFT_MODEL, cores.choose(None, None), args.out
    )
    target, sets = setup.target(), {"sql": lines, "json": lines, "humaneval": edits}
    servers = [target, setup.drafter()]
    with launch.supervising(servers):
        launch.bring_up(servers)
        client, tokenizer = Client(target.url), models.Tokenizer(setup.model)
        client.wait_for_drafter()
        for (name, read), count in zip(sets.items(), args.requests, strict=True):
            if file := getattr(args, name):
                measure(name, list(itertools.islice(read(file), count)), client, tokenizer)


if __name__ == "__main__":
    main()

"""What memory, predictions and grammars bring, beside a checkout that has none of them.

`request_sets.py` makes the files for --sql and --json. Requests go one at a time, each on a warm
prefix cache, so speeds are of decoding. The arms take turns on each, and their answers are
compared. Edits also run with speculation turned off.
"""

import argparse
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
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import say

EDITS = (
    "Rename the function to `solve`.",
    "Add a comment line at the top that says what the file is for.",
    "Put `import math` at the top.",
)
Body = dict[str, Any]


class Arm(NamedTuple):
    name: str
    server: Server
    hints: bool = False  # it sends a salt, without which there is no memory, and any prediction
    speculates: bool = True


def lines(file: Path) -> Iterator[Body]:
    return map(json.loads, file.read_text().splitlines())


def edits(humaneval: Path) -> Iterator[Body]:
    for task, edit in zip(lines(humaneval), itertools.cycle(EDITS)):
        old = task["prompt"] + task["canonical_solution"]
        text = f"```python\n{old}```\n\n{edit} Change nothing else. Reply with the whole file."
        yield {"messages": [{"role": "user", "content": text}], "max_tokens": 256, "old": old}


def ask(arm: Arm, prompt: list[int], body: Body, tokens: int) -> tuple[Body, float]:
    params: Body = {"temperature": 0, "max_new_tokens": tokens}
    if shape := body.get("response_format"):
        params["json_schema"] = json.dumps(shape["json_schema"]["schema"])
    if arm.hints and "old" in body:
        params["custom_params"] = {"spectre_prediction": body["old"]}
    if not arm.speculates:
        params["custom_params"] = {"spectre": False}
    request = {"input_ids": prompt, "sampling_params": params}
    request |= {"cache_salt": "one tenant"} if arm.hints else {}
    started_at = time.perf_counter()
    response = requests.post(f"{arm.server.url}/generate", json=request, timeout=900)
    response.raise_for_status()
    return response.json(), time.perf_counter() - started_at


def measure(name: str, bodies: list[Body], arms: list[Arm], tokenizer: models.Tokenizer) -> None:
    """The last arm is compared with each of the others."""
    lengths, speeds = ({arm.name: [] for arm in arms} for _ in range(2))
    for number, body in enumerate(bodies):
        prompt, outputs = tokenizer.encode(body["messages"]), set()
        for arm in arms[:: -1 if number % 2 else 1]:
            ask(arm, prompt, body, 1)
            answer, seconds = ask(arm, prompt, body, body["max_tokens"])
            outputs.add(tuple(answer["output_ids"]))
            tokens = len(answer["output_ids"]) - 1  # the first is the prefill's
            lengths[arm.name].append((tokens, answer["meta_info"].get("spec_verify_ct", tokens)))
            speeds[arm.name].append((tokens, seconds))
        if len(outputs) > 1:
            raise SystemExit(f"The answers to request {number + 1} of {name} differ.")
    ours = arms[-1].name
    say(f"{name}: {len(bodies)} requests, {sum(tokens for tokens, _ in speeds[ours])} tokens")
    for unit, counts in (("tokens a verify", lengths), ("tokens a second", speeds)):
        for other in (arm.name for arm in arms[:-1]):
            rates = f"{paired.rate(counts[ours]):.2f} against {paired.rate(counts[other]):.2f}"
            say(f"  {unit}, {rates} of {other}: {paired.gain(counts[ours], counts[other])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sql", "json", "humaneval"):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    parser.add_argument("--requests", type=int, nargs=3, default=[24, 6, 3], help="of those sets")
    parser.add_argument("--earlier", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--out", type=Path, default=Path("build/known-text"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    setup = launch.Launch(
        models.DEFAULT_MODEL, models.DEFAULT_DRAFT_MODEL, cores.choose(None, None), args.out
    )
    target, env = setup.target(), {"PYTHONPATH": str(args.earlier / "python")}
    log = args.out / "earlier.log"
    earlier = Server(setup.model, target.flags, cores=target.cores, log=log, env=env)
    arms = [Arm("earlier", earlier), Arm("present", target, hints=True)]
    others = {"humaneval": [Arm("plain", target, speculates=False)]}
    sets = {"sql": lines, "json": lines, "humaneval": edits}
    servers = [target, setup.drafter(), earlier]
    with launch.supervising(servers):
        launch.bring_up(servers)
        for arm in arms:
            Client(arm.server.url).wait_for_drafter()
        tokenizer = models.Tokenizer(setup.model)
        for (name, read), count in zip(sets.items(), args.requests, strict=True):
            if file := getattr(args, name):
                bodies = list(itertools.islice(read(file), count))
                measure(name, bodies, [*others.get(name, []), *arms], tokenizer)


if __name__ == "__main__":
    main()

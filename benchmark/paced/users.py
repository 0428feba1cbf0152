"""Steady users of the small model, and how long they wait."""

import contextlib
import json
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_spec.cli.servers import Server

from .rig import PROMPT, generate

TOKENS = 256
# SGLang passes on the tokens of any request this often, so streaming adds only the first token.
_STREAM_INTERVAL = 50


class Waits(NamedTuple):
    """Means over the users, for one answer each."""

    first_token_s: float
    token_s: float


def _ask(server: Server, users: int) -> Waits:
    prompts, sent_at = [[9 + n] * PROMPT for n in range(users)], time.perf_counter()
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    with generate(server, prompts, TOKENS, {"stream_interval": _STREAM_INTERVAL}) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                user = json.loads(line.removeprefix(b"data: "))["index"]
                last[user] = time.perf_counter()
                first.setdefault(user, last[user])
    began, ended = statistics.mean(first.values()), statistics.mean(last.values())
    return Waits(began - sent_at, (ended - began) / (TOKENS - 1))


@contextlib.contextmanager
def steady(server: Server, users: int) -> Iterator[list[Waits]]:
    """They ask together, and again as soon as all have their answers. The list grows meanwhile."""
    waits: list[Waits] = []
    stop = threading.Event()

    def keep_asking() -> None:
        while not stop.is_set():
            waits.append(_ask(server, users))

    _ask(server, users)  # keeps first-use costs out
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(keep_asking)
        try:
            yield waits
        finally:
            stop.set()
        asking.result()


def alone(server: Server, users: int, seconds: float) -> list[Waits]:
    with steady(server, users) as waits:
        time.sleep(seconds)
    return waits


def slowdowns(waits: Sequence[Waits], usual: Sequence[Waits]) -> tuple[float, float]:
    """Of the medians: to the first token, and for each later one. 0.1 is 10% longer."""
    ours, theirs = (map(statistics.median, zip(*w, strict=True)) for w in (waits, usual))
    first_token, token = (a / b - 1 for a, b in zip(ours, theirs, strict=True))
    return first_token, token

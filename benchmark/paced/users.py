"""Users of the small model, and how long they wait."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_spec.cli.servers import Server

from .rig import Rig, Run, generate

TOKENS = 256
_STOCK_S, _LEAST_ANSWERS = 2.0, 6
# The mean of each sixth of an exponential distribution, so that a short run has the busy share.
_PAUSES = 1.41, 0.29, 0.88, 2.79, 0.09, 0.54


class Users(NamedTuple):
    """They ask together, and again once all have their answers and a pause has passed."""

    count: int
    busy_share: float = 1.0  # of the time


class Waits(NamedTuple):
    """Means over the users, for one answer each."""

    first_token_s: float
    token_s: float
    middle: float  # of the answer, on `time.perf_counter`


class Slowdown(NamedTuple):
    """Against a stock server. 0.1 is 10% longer."""

    first_token: float
    token: float


def _ask(rig: Rig, server: Server, count: int) -> Waits:
    prompts, sent_at = rig.prompts(count), time.perf_counter()
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    for now, answer in generate(server, prompts, TOKENS, {}):
        first.setdefault(answer["index"], now)
        last[answer["index"]] = now
    began, ended = statistics.mean(first.values()), statistics.mean(last.values())
    return Waits(began - sent_at, (ended - began) / (TOKENS - 1), (began + ended) / 2)


@contextlib.contextmanager
def asking(rig: Rig, server: Server, users: Users) -> Iterator[list[Waits]]:
    """The list grows meanwhile."""
    waits: list[Waits] = []
    stop, pauses = threading.Event(), itertools.cycle(_PAUSES)

    def keep_asking() -> None:
        pause_s = 0.0
        while not stop.wait(pause_s):
            waits.append(last := _ask(rig, server, users.count))
            busy_s = last.first_token_s + TOKENS * last.token_s
            pause_s = busy_s * (1 / users.busy_share - 1) * next(pauses)

    _ask(rig, server, users.count)  # keeps first-use costs out
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(keep_asking)
        try:
            yield waits
        finally:
            stop.set()
        asked.result()


def _on_stock(rig: Rig, users: Users, answers: int = 0) -> list[Waits]:
    with asking(rig, rig.small, users) as waits:
        time.sleep(_STOCK_S)
        for _ in range(10 * answers):  # not for ever, since the asking may have failed
            time.sleep(_STOCK_S / 4 * (len(waits) < answers))
    return waits


def beside(rig: Rig, drafter: Server, users: Users, run: Callable[[], Run]) -> tuple[Run, Slowdown]:
    """The stock server is timed just before and after, because the machine drifts.

    The run is repeated until it has met several of the users' answers.
    """
    before, pauses, runs, during = _on_stock(rig, users), users.busy_share < 1, list[Run](), []
    with asking(rig, drafter, users) as waits:
        while len(during) < _LEAST_ANSWERS and len(runs) < 4 * _LEAST_ANSWERS:
            runs.append(run())
            # While the target only reads its prompts, there is little to draft.
            during = [n for n, w in enumerate(waits) if any(own.covers(w.middle) for own in runs)]
    after = _on_stock(rig, users, len(waits) * pauses)
    speedups, lengths, began, ended = zip(*runs, strict=True)
    result = Run(statistics.harmonic_mean(speedups), statistics.mean(lengths), began[0], ended[-1])
    # Any server is slower after a pause, so an answer is held against those after the same one.
    usual = [w for own in (before, after) for n, w in enumerate(own) if n in during or not pauses]
    ours, theirs = _medians([waits[n] for n in during]), _medians(usual)
    return result, Slowdown(*(a / b - 1 for a, b in zip(ours, theirs, strict=True)))


def _medians(waits: Sequence[Waits]) -> list[float]:
    return [statistics.median(column) for column in zip(*waits, strict=True)][:2]

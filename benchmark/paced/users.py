"""Users of the small model, and how long they wait."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_spec.cli.servers import Server

from .rig import Rig, Run, generate

TOKENS = 256
_MOST_RUNS = 60
_ANSWERS = 30  # a first token's time varies by a tenth, so a median needs many
_TURN = 10  # answers, after which the other server is timed
# The mean of each sixth of an exponential distribution, so that a short run has the busy share.
_PAUSES = 1.41, 0.29, 0.88, 2.79, 0.09, 0.54
_SHARE_ERROR = 0.04  # by which the users' busy share may be off while the target decodes
_random = random.Random(0)


class Users(NamedTuple):
    """They ask together, and again once all have their answers and a pause has passed."""

    count: int
    busy_share: float = 1.0  # of the time


class Waits(NamedTuple):
    """Means over the users, for one answer each."""

    first_token_s: float
    token_s: float
    sent_at: float  # on `time.perf_counter`
    ended_at: float

    def during(self, runs: Sequence[Run]) -> float:
        """Its seconds in which the target decoded."""
        ends = ((max(self.sent_at, r.began_at), min(self.ended_at, r.ended_at)) for r in runs)
        return sum(max(0.0, last - first) for first, last in ends)


class Slowdown(NamedTuple):
    """Against a stock server. 0.1 is 10% longer."""

    first_token: float
    token: float
    busy_share: float  # of the time in which the target decoded


def _ask(rig: Rig, server: Server, count: int) -> Waits:
    prompts, sent_at = rig.prompts(count), time.perf_counter()
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    for now, answer in generate(server, prompts, TOKENS, {}):
        first.setdefault(answer["index"], now)
        last[answer["index"]] = now
    began, ended = statistics.mean(first.values()), statistics.mean(last.values())
    return Waits(began - sent_at, (ended - began) / (TOKENS - 1), sent_at, ended)


@contextlib.contextmanager
def asking(rig: Rig, server: Server, users: Users) -> Iterator[list[Waits]]:
    """The list grows meanwhile."""
    waits: list[Waits] = []
    # In a fixed order, the long pause might always fall into the target's prefill.
    stop = threading.Event()
    pauses = (pause for _ in itertools.count() for pause in _random.sample(_PAUSES, len(_PAUSES)))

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


def _on_stock(rig: Rig, users: Users, answers: int) -> list[Waits]:
    with asking(rig, rig.small, users) as waits:
        for _ in range(100 * answers):  # not for ever, since the asking may have failed
            time.sleep(0.1 * (len(waits) < answers))
    return waits


def beside(rig: Rig, drafter: Server, users: Users, run: Callable[[], Run]) -> tuple[Run, Slowdown]:
    """The stock server and the drafter take turns, because the machine drifts.

    The run is repeated until it has met many of the users' answers, and their busy share.
    """
    pauses, runs, waits, during = users.busy_share < 1, list[Run](), list[Waits](), list[Waits]()
    usual = _on_stock(rig, users, _TURN // 2)
    is_over = False
    while not is_over:
        with asking(rig, drafter, users) as latest:
            met = list[Waits]()
            while len(met) < _TURN and len(runs) < _MOST_RUNS:
                runs.append(run())
                # While the target only reads its prompts, there is little to draft.
                met = [w for w in latest if 2 * w.during(runs) > w.ended_at - w.sent_at]
        waits, during = waits + latest, during + met
        is_off = pauses and abs(_busy_share(waits, runs) - users.busy_share) > _SHARE_ERROR
        is_over = len(runs) == _MOST_RUNS or (len(during) >= _ANSWERS and not is_off)
        usual += _on_stock(rig, users, _TURN // (1 + is_over))
    speedups, lengths, began, ended = zip(*runs, strict=True)
    result = Run(statistics.harmonic_mean(speedups), statistics.mean(lengths), began[0], ended[-1])
    ours, theirs = _medians(during), _medians(usual)
    first_token, token = (a / b - 1 for a, b in zip(ours, theirs, strict=True))
    return result, Slowdown(first_token, token, _busy_share(waits, runs))


def _busy_share(waits: Sequence[Waits], runs: Sequence[Run]) -> float:
    return sum(w.during(runs) for w in waits) / sum(run.ended_at - run.began_at for run in runs)


def _medians(waits: Sequence[Waits]) -> list[float]:
    return [statistics.median(column) for column in zip(*waits, strict=True)][:2]

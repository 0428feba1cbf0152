"""A target's drafters: which one takes a request, and which are worth waiting for."""

import dataclasses
import math
import random
from collections.abc import Iterator

import numpy as np

from sglang_spec.config.parse import is_same_model
from sglang_spec.policy.target.calibration import DRAFTERS, Calibrator
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.link import Link

MAX_PAUSE_ROUNDS = 256
MIN_LEASE_S, LEASE_STEPS = 10.0, 4


class Breaker:
    """Stops the waiting for a drafter that misses deadlines, for twice as long each time."""

    def __init__(self) -> None:
        self._misses = 0.0
        self._pause = 0

    @property
    def is_open(self) -> bool:
        return self._pause > 0

    def note_round(self) -> None:
        self._pause = max(0, self._pause - 1)

    def note_wait(self, *, in_time: bool) -> None:
        if in_time:
            self._misses /= 2
        else:
            self._misses = min(self._misses + 1, 16)
            self._pause = min(MAX_PAUSE_ROUNDS, int(4**self._misses) // 4)


@dataclasses.dataclass(eq=False)
class Drafter:
    link: Link
    breaker: Breaker = dataclasses.field(default_factory=Breaker)
    # For PARSE. A drafter may miss a round's few milliseconds and still outpace the target.
    whole_breaker: Breaker = dataclasses.field(default_factory=Breaker)

    def runs(self, model: str | None) -> bool:
        return model is None or is_same_model(self.link.model, model)

    def writes_answers(self, model: str | None) -> bool:
        """For PARSE. One that translates never drafts the end of an answer."""
        return self.runs(model) and not self.link.is_translated


class Pool:
    def __init__(self, requests: RequestTable, hello: m.Hello, seed: int) -> None:
        self.requests, self._hello = requests, hello
        self._random = random.Random(seed)
        self.calibration = Calibrator()
        self.drafters: dict[str, Drafter] = {}
        self.by_number: dict[int, Drafter] = {}  # of its link
        self._lease_s = MIN_LEASE_S
        self._step_s = math.inf  # of our own latest decode step

    def add(self, peer: str) -> None:
        if peer not in self.drafters:
            number = min(set(range(len(self.by_number) + 1)) - set(self.by_number))
            sessions = iter(lambda: self._random.getrandbits(63), None)
            link = Link(number, self.requests, self._hello, sessions)
            self.drafters[peer] = self.by_number[number] = Drafter(link)
            self.calibration.reset(DRAFTERS + number)

    def remove(self, peer: str) -> None:
        if peer in self.drafters:
            link = self.drafters.pop(peer).link
            link.reset("gone")
            del self.by_number[link.number]

    def reset(self, peer: str, reason: str) -> None:
        if drafter := self.drafters.get(peer):
            drafter.link.reset(reason)
            # What answers there next may be another server, with another model.
            drafter.breaker, drafter.whole_breaker = Breaker(), Breaker()
            self.calibration.reset(DRAFTERS + drafter.link.number)

    def note_round(self) -> None:
        for drafter in self.drafters.values():
            drafter.breaker.note_round()
            drafter.whole_breaker.note_round()

    def receive(self, peer: str, message: m.ToTarget, now: float, *, promptly: bool) -> None:
        if drafter := self.drafters.get(peer):
            had_room = drafter.link.room > 0
            drafter.link.receive(message, now, promptly=promptly)
            if drafter.link.room and not had_room:
                # What it lost or missed while it was away says nothing about it now.
                self.requests.retry_at[:] = self.requests.losses[:] = 0
                drafter.breaker = Breaker()

    def outgoing(
        self, now: float, next_step_s: float | None = None, due_s: float = 0.0
    ) -> Iterator[tuple[str, m.ToDrafter]]:
        """`due_s` is when the trees that are asked for now should be back here."""
        if next_step_s is not None:
            # Drafters must keep our requests for as long as the next step keeps us silent.
            self._lease_s = max(MIN_LEASE_S, LEASE_STEPS * next_step_s)
            self._step_s = next_step_s if due_s else self._step_s
        for peer, drafter in self.drafters.items():
            link = drafter.link
            there_s = due_s and max(1e-6, due_s - link.round_trip_s)
            if next_step_s and link.round_trip_s > due_s / 2:
                there_s = 0.0  # its trees will be late in any case, and only deep ones outlast that
            if (message := link.outgoing(now, self._lease_s, there_s)) is not None:
                yield peer, message

    def hit_rate(self, drafter: Drafter) -> float:
        return float(self.calibration.hit_rates[DRAFTERS + drafter.link.number])

    def held_by(self, drafters: list[Drafter], rows: Array) -> Array:
        """Which of these requests are open on one of these drafters."""
        chosen = np.zeros(max(self.by_number, default=0) + 2, bool)  # the last is for no link
        chosen[[drafter.link.number for drafter in drafters]] = True
        held: Array = chosen[self.requests.link[rows]]
        return held

    def pick(self, row: int) -> Drafter | None:
        requests = self.requests
        request, prefix = requests.arrived_as[row], requests.prefix[row]
        related = requests.link[requests.prefix == prefix] if prefix >= 0 else ()

        def appeal(drafter: Drafter) -> float:
            """Expected draft tokens a round, over the load that a new request would share."""
            link, hit_rate = drafter.link, min(0.9, self.hit_rate(drafter))
            lateness = 4 if drafter.breaker.is_open or drafter.whole_breaker.is_open else 1
            load = (len(link.rows) + 1) / link.room * lateness
            # A better model may be a slower one, whose drafts stay short.
            depth = self._step_s / max(link.step_s, 1e-6)
            gain = hit_rate * (1 - math.pow(hit_rate, depth)) / (1 - hit_rate) * (depth > 1)
            return (0.01 + gain) / load * (3 if link.number in related else 1)

        willing = [d for d in self.drafters.values() if d.link.accepts_more]
        if request.is_whole_answer:
            willing = [d for d in willing if d.writes_answers(request.draft_model)]
        return max(willing, key=appeal, default=None)

"""A target's drafters: which one holds each request, and which are worth waiting for."""

import dataclasses
import math
import random
from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import replace

from sglang_spec.config.parse import is_same_model
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target import compression
from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.compression import TimeToRead
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.link import Link
from sglang_spec.protocol.remote_reqs import NO_LINK

MAX_PAUSE_ROUNDS = 256
MIN_LEASE_S, LEASE_STEPS = 10.0, 4
RETRY_S, MAX_RETRY_S = 0.05, 4.0
STAYING_ROUNDS = 50  # in which its users have limited a drafter, after which they count as staying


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
    address: str
    link: Link
    shortcoming: str = ""  # why the latest round had no use for it
    surplus_s: float = math.inf  # see `Planner._surplus_s`
    crowded: int = 0  # rises in rounds in which its users limit it, and falls in the others
    breaker: Breaker = dataclasses.field(default_factory=Breaker)
    # For PARSE. A drafter may miss a round's few milliseconds and still outpace the target.
    whole_breaker: Breaker = dataclasses.field(default_factory=Breaker)

    def note_round(self) -> None:
        self.breaker.note_round()
        self.whole_breaker.note_round()
        change = 1 if self.link.limit == "users" else -1
        self.crowded = min(max(0, self.crowded + change), 2 * STAYING_ROUNDS)

    def runs(self, model: str | None) -> bool:
        return model is None or is_same_model(self.link.model, model)

    def writes_answers(self, model: str | None) -> bool:
        """For PARSE. One that translates never drafts the end of an answer."""
        return self.runs(model) and not self.link.is_translated


class Drafters:
    def __init__(
        self,
        requests: RequestTable,
        hello: m.Hello,
        markers: Collection[int],
        stats: Stats,
        seed: int,
    ) -> None:
        """`markers` are the chat template's special tokens."""
        self.requests, self.hello, self._markers, self.stats = requests, hello, markers, stats
        self._random = random.Random(seed)
        self.calibration = Calibrator()
        self.by_address: dict[str, Drafter] = {}
        self.by_number: dict[int, Drafter] = {}  # of its link
        self._lease_s = MIN_LEASE_S
        self._step_s = math.inf  # of our own latest decode step

    def __iter__(self) -> Iterator[Drafter]:
        return iter(self.by_address.values())

    def add(self, address: str) -> None:
        if address not in self.by_address:
            number = min(set(range(1, len(self.by_number) + 2)) - set(self.by_number))
            sessions = iter(lambda: self._random.getrandbits(63), None)
            link = Link(number, self.requests, self.hello, sessions)
            self.by_address[address] = self.by_number[number] = Drafter(address, link)
            self.calibration.reset(number)

    def remove(self, address: str) -> None:
        if address in self.by_address:
            link = self.by_address.pop(address).link
            link.reset("gone")
            del self.by_number[link.number]

    def reset(self, address: str, reason: str) -> None:
        if drafter := self.by_address.get(address):
            drafter.link.reset(reason)
            # What answers there next may be another server, with another model.
            drafter.breaker, drafter.whole_breaker = Breaker(), Breaker()
            self.calibration.reset(drafter.link.number)

    def receive(self, address: str, message: m.ToTarget, now: float, *, promptly: bool) -> None:
        if drafter := self.by_address.get(address):
            had_room = drafter.link.room > 0
            drafter.link.receive(message, now, promptly=promptly)
            if drafter.link.room and not had_room:
                # What it lost or missed while it was away says nothing about it now.
                self.requests["retry_at"][:] = self.requests["losses"][:] = 0
                drafter.breaker = Breaker()

    def outgoing(
        self, now: float, next_step_s: float | None = None, due_s: float = 0.0
    ) -> Iterator[tuple[str, m.ToDrafter]]:
        """`due_s` is when the trees that are asked for now should be back here."""
        if next_step_s is not None:
            # Drafters must keep our requests for as long as the next step keeps us silent.
            self._lease_s = max(MIN_LEASE_S, LEASE_STEPS * next_step_s)
            self._step_s = next_step_s if due_s else self._step_s
        for address, drafter in self.by_address.items():
            link = drafter.link
            there_s = due_s and max(1e-6, due_s - link.round_trip_s)
            if next_step_s and link.round_trip_s > due_s / 2:
                there_s = 0.0  # its trees will be late in any case, and only deep ones outlast that
            if (message := link.outgoing(now, self._lease_s, there_s)) is not None:
                yield address, message

    def hit_rate(self, drafter: Drafter) -> float:
        return self.calibration.hit_rate(drafter.link.number)

    def held_by(self, drafters: Collection[Drafter], entries: Array) -> Array:
        """Which of these requests are open on one of these drafters."""
        chosen = np.zeros(max(self.by_number, default=0) + 1, bool)
        chosen[[drafter.link.number for drafter in drafters]] = True
        held: Array = chosen[self.requests["link"][entries]]
        return held

    def place(self, entries: Array, keep: str | float, time: TimeToRead, now: float) -> None:
        """Finds a drafter for each of these requests that lacks one, if one will have it."""
        requests, lengths = self.requests, self.requests["length"][entries]
        held = requests.drafters_lengths(entries)
        is_cut = (held < compression.SHORT * lengths).any()
        for drafter in self:
            link, is_crowded = drafter.link, drafter.crowded > STAYING_ROUNDS
            is_own = requests["link"][entries] == link.number
            leaving = is_own & (held >= (link.max_context if link.room else 0))
            if keep == "auto" and link.accepts_more and (is_cut or is_crowded):
                is_off = compression.misfits(held, lengths, link, time, is_crowded=is_crowded)
                is_off &= is_own & (requests.room(entries) > compression.LEAST_ROOM)
                leaving[is_off.nonzero()[0][: compression.REREAD]] = True
            for entry in entries[leaving].tolist():
                link.close(entry)
        for req in (requests.facts[entry] for entry in entries[requests["is_lost"][entries]]):
            # The delay keeps a request that is always dropped from being read again and again.
            req["retry_at"] = now + min(MAX_RETRY_S, RETRY_S * 4 ** req["losses"])
            req["losses"], req["is_lost"] = min(req["losses"] + 1, 8), False
        unplaced = (requests["link"][entries] == NO_LINK) & (requests["retry_at"][entries] <= now)
        for entry in entries[unplaced & requests.may_leave(entries)].tolist():
            if (picked := self.pick(entry)) is None:
                break
            self._open(entry, picked, keep, time)

    def _open(self, entry: int, drafter: Drafter, keep: str | float, time: TimeToRead) -> None:
        link = drafter.link
        request, text = self.requests.arrived_as[entry], self.requests.text(entry)
        if (size := compression.excerpt_size(len(text), keep, link, time)) > 0:
            excerpt = compression.excerpt(text, request.prompt_length, size, self._markers)
            sampling = request.sampling
            if sampling and not request.is_whole_answer:
                # A guess is right more often with less noise. An answer for PARSE is no guess.
                sampling = replace(sampling, temperature=sampling.temperature / m.SHARPNESS)
            link.open(entry, excerpt, sampling, request.salt)
            self.requests.accounts.rows["drafter"][entry] = drafter.address
            self.stats.count("prompt_tokens", "sent", by=size)
            self.stats.count("prompt_tokens", "skipped", by=int(self.requests["skipped"][entry]))

    def pick(self, entry: int) -> Drafter | None:
        requests = self.requests
        request, prefix = requests.arrived_as[entry], requests["prefix"][entry]
        willing = [d for d in self if d.link.accepts_more]
        if request.is_whole_answer:
            willing = [d for d in willing if d.writes_answers(request.draft_model)]
        if len(willing) < 2:
            return next(iter(willing), None)
        related = requests["link"][requests["prefix"] == prefix] if prefix else ()

        def appeal(drafter: Drafter) -> float:
            """Expected draft tokens a round, over the load that a new request would share."""
            link, hit_rate = drafter.link, min(0.9, self.hit_rate(drafter))
            lateness = 4 if drafter.breaker.is_open or drafter.whole_breaker.is_open else 1
            load = (len(link.entries) + 1) / link.room * lateness
            # A better model may be a slower one, whose drafts stay short.
            depth = self._step_s / max(link.step_s, 1e-6)
            gain = hit_rate * (1 - math.pow(hit_rate, depth)) / (1 - hit_rate) * (depth > 1)
            return (0.01 + gain) / load * (3 if link.number in related else 1)

        return max(willing, key=appeal)

    def withdraw(self, entries: Array) -> None:
        """Takes these requests from their drafters."""
        for entry in entries[self.requests["link"][entries] != NO_LINK].tolist():
            self.by_number[self.requests["link"][entry]].link.close(entry)

    def release(self, entry: int) -> None:
        self.withdraw(np.array([entry]))
        self.requests.remove(entry)

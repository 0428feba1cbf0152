"""A target's drafters: which one takes a request, and which are worth waiting for."""

import dataclasses
import random
from collections.abc import Iterator

from sglang_spec.config.parse import is_same_model
from sglang_spec.policy.calibration import Calibration
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.link import Link

PREFIX = 64  # requests that begin with this many equal tokens go to the same drafter
MAX_PAUSE_ROUNDS = 256
MIN_LEASE_S, LEASE_STEPS = 10.0, 4


def lease_for(step_s: float) -> float:
    """Drafters must keep our requests for as long as the next step keeps us silent."""
    return max(MIN_LEASE_S, LEASE_STEPS * step_s)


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
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    breaker: Breaker = dataclasses.field(default_factory=Breaker)
    # For PARSE. A drafter may miss a round's few milliseconds and still outpace the target.
    whole_breaker: Breaker = dataclasses.field(default_factory=Breaker)

    def note_round(self) -> None:
        self.breaker.note_round()
        self.whole_breaker.note_round()

    def runs(self, model: str | None) -> bool:
        return model is None or is_same_model(self.link.model, model)

    def appeal(self) -> float:
        """Expected draft tokens a round, over the load that a new request would share."""
        hit_rate = min(0.9, self.calibration.hit_rate)
        lateness = 4 if self.breaker.is_open or self.whole_breaker.is_open else 1
        fullness = (len(self.link.tracks) + 1) / self.link.room
        return (0.01 + hit_rate / (1 - hit_rate)) / (fullness * lateness)


class Pool:
    def __init__(self, hello: m.Hello, vocab_size: int, seed: int) -> None:
        self._hello, self._vocab_size = hello, vocab_size
        self._random = random.Random(seed)
        self.drafters: dict[str, Drafter] = {}

    def add(self, peer: str) -> None:
        if peer not in self.drafters:
            sessions = iter(lambda: self._random.getrandbits(63), None)
            self.drafters[peer] = Drafter(Link(self._hello, sessions, self._vocab_size))

    def remove(self, peer: str) -> None:
        if peer in self.drafters:
            self.drafters.pop(peer).link.reset("gone")

    def reset(self, peer: str, reason: str) -> None:
        if peer in self.drafters:
            drafter = self.drafters[peer]
            drafter.link.reset(reason)
            # What answers there next may be another server, with another model.
            drafter.breaker, drafter.whole_breaker = Breaker(), Breaker()
            drafter.calibration = Calibration()

    def receive(self, peer: str, message: m.ToTarget, now: float, *, promptly: bool) -> None:
        if peer in self.drafters:
            self.drafters[peer].link.receive(message, now, promptly=promptly)

    def outgoing(self, now: float, lease_s: float) -> Iterator[tuple[str, m.ToDrafter]]:
        for peer, drafter in self.drafters.items():
            if (message := drafter.link.outgoing(now, lease_s)) is not None:
                yield peer, message

    def pick(self, text: list[int], model: str | None = None) -> Drafter | None:
        prefix = text[:PREFIX]

        def appeal(drafter: Drafter) -> float:
            tracks = drafter.link.tracks.values()
            related = len(text) > PREFIX and any(t.text[:PREFIX] == prefix for t in tracks)
            return drafter.appeal() * (3 if related else 1)

        willing = [d for d in self.drafters.values() if d.link.accepts_more and d.runs(model)]
        return max(willing, key=appeal, default=None)

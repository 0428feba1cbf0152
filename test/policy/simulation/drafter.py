"""A simulated drafter at the far end of a network. It takes the turns of the real service."""

import collections
import math
from collections.abc import Iterator, Sequence

import numpy as np
from policy.simulation.language import VOCAB_SIZE, Script
from policy.simulation.scenario import Scenario

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter.allowance import Allowance
from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.drafter.steps import MASKED_WIDTHS, MOST_ROWS, Prefill, Step
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.messages import CANDIDATES, POOL, SHARPNESS
from sglang_spec.protocol.sessions import Capacity, DraftSessions

FINGERPRINT = [1]
TICK_S = 1e-7
READ_PERIOD_S = 0.25  # as in the real drafter


def step_s(cost: CostModel, step: Step) -> float:
    texts = step.contexts if len(step.contexts) else step.lengths
    return cost.time(texts, np.full_like(texts, len(step.tokens) // len(texts) - 1))


class SimulatedDevice:
    """It answers from the scripts, when a real one would have."""

    most_rows, vocab_size = 2 * MOST_ROWS, VOCAB_SIZE

    def __init__(
        self, scenario: Scenario, scripts: Sequence[Script], sessions: DraftSessions[int]
    ) -> None:
        """A request's salt is its place in `scripts`."""
        self._scripts, self._reqs, self.cost = scripts, sessions.reqs, CostModel(scenario.drafter)
        self._reqs.kv.add_spare(np.arange(1, sessions.capacity.slots))
        self.lag, self.clock, self.ends_at = int(scenario.is_asynchronous), TICK_S, 0.0
        self.busy_s = 0.0  # with drafts
        self.queued_step_s = self.cost.time([0], [0])
        self.masked_widths = {width: MOST_ROWS // width for width in MASKED_WIDTHS if self.lag}
        self._results: collections.deque[tuple[float, Array, Array]] = collections.deque()
        self._ranked: list[tuple[Array, Array]] = []
        self._last_tokens = np.zeros(0, np.int64)

    def now(self) -> float:
        return self.clock

    def free_slots(self) -> int:
        return self._reqs.kv.spare

    def borrow(self, count: int) -> None:
        pass

    def occupy(self, seconds: float) -> float:
        """Returns when that work begins."""
        self.ends_at = (begins_at := max(self.clock, self.ends_at)) + seconds
        return begins_at

    def load(self, steps: list[Step]) -> None:
        self._last_step = steps[-1]

    def launch(self, step: Step) -> None:
        self.busy_s += (seconds := step_s(self.cost, step))
        self.occupy(seconds)
        self.compute(step)

    def compute(self, step: Step) -> None:
        tokens, chances = np.zeros((2, len(step.tokens), POOL))
        rows = self._reqs["salt"][step.entries], step.their_positions, step.tokens, step.sources
        seen = (step.lengths / (step.their_positions + 1)).tolist()
        for row, (salt, position, token, source) in enumerate(np.column_stack(rows).tolist()):
            token = token if source < 0 else int(self._last_tokens.flat[source])
            found = self._scripts[salt].candidates(position, token, seen[row])
            tokens[row, :CANDIDATES], chances[row, :CANDIDATES] = zip(*found, strict=True)
        chances[:, CANDIDATES:] = (1 - chances.sum(1, keepdims=True)) / (POOL - CANDIDATES)
        scores = (np.log(chances.clip(1e-9)) / SHARPNESS).astype(np.float32)
        self._last_tokens = tokens.astype(np.int64)
        self._ranked.append((scores, self._last_tokens))
        if step is self._last_step:
            scores, tokens = map(np.concatenate, zip(*self._ranked, strict=True))
            self._results.append((self.ends_at, scores, tokens))
            self._ranked = []

    def prefill(self, task: Prefill) -> None:
        self.busy_s += (seconds := self.cost.time(task.contexts, task.counts - 1))
        self.occupy(seconds)
        self.clock = self.ends_at

    def next_result_at(self, count: int) -> float:
        return self._results[count - 1][0] if count else 0.0

    def read(self) -> tuple[Array, Array]:
        ends_at, scores, tokens = self._results.popleft()
        self.clock = max(self.clock, ends_at)
        return scores, tokens


class SimulatedDrafter:
    """Its KV never runs short, and its own users only decode."""

    def __init__(self, scenario: Scenario, scripts: Sequence[Script]) -> None:
        options, lengths = scenario.options, scenario.workload.lengths
        context = max(map(sum, lengths)) + 2 + m.MAX_NODES
        slots = min(options.max_batch_size, scenario.workload.users + 1) * (context + m.MAX_NODES)
        capacity = Capacity(options.max_batch_size, context, 0, 0, slots)
        self.sessions: DraftSessions[int] = DraftSessions("drafter", FINGERPRINT, capacity)
        self.device = device = SimulatedDevice(scenario, scripts, self.sessions)
        self.allowance = Allowance(options, 2 * device.lag, device.cost.time([0], [0]))
        self.stats = Stats()
        self._drafts = DraftScheduler(
            self.sessions, device.cost, self.allowance, device, self.stats
        )
        # Their contexts, which are those of the target's requests halfway through the answer.
        self.users: Array = np.full(scenario.tenants, int(np.mean(lengths, 0) @ (1, 0.5)))
        self.round_trip_s, self.users_s = scenario.round_trip_s, 0.0
        self._inbox: collections.deque[tuple[float, m.ToDrafter]] = collections.deque()
        self._outbox: collections.deque[tuple[float, m.ToTarget]] = collections.deque()
        self._read_at, self._keeps_turn = 0.0, False
        self._decoded: int | None = None

    def send(self, message: m.ToDrafter, now: float) -> None:
        self._inbox.append((now + self.round_trip_s / 2, message))

    def receive(self, now: float) -> Iterator[m.ToTarget]:
        while self._next_turn() <= now:
            self._turn(self._next_turn())
        while self._outbox and self._outbox[0][0] <= now:
            yield self._outbox.popleft()[1]

    def next_event(self) -> float:
        """Until then, `receive` has nothing."""
        return min(self._next_turn(), self._outbox[0][0] if self._outbox else math.inf)

    def _next_turn(self) -> float:
        clock, drafts = self.device.clock, self._drafts
        if drafts.is_riding and self._decoded and not self._keeps_turn:
            return clock
        if (
            drafts.is_working and not drafts.is_unfinished
        ):  # its turn begins with waiting for the device
            return max(clock, self.device.next_result_at(drafts.passes_to_collect))
        if len(self.users) or self.allowance.has_users:
            return clock
        if drafts.is_asked:
            return clock + (0.0 if self.allowance.has_credit else 0.01)
        return max(clock, self._inbox[0][0]) if self._inbox else math.inf

    def _turn(self, now: float) -> None:
        device, drafts, users = self.device, self._drafts, self.users
        device.clock, busy_s = now + TICK_S, device.busy_s
        if not self._keeps_turn:
            self.allowance.note_turn(now, bool(len(users)), self._decoded, is_asked=drafts.is_asked)
        if len(users) and not self._keeps_turn and (drafts.is_riding or drafts.is_unfinished):
            self._decode()
            return self.allowance.note_work(device.busy_s - busy_s)
        drafts.finish_pass()
        has_worked = drafts.collect()
        drafts.describe(now)
        while self._inbox and self._inbox[0][0] <= now:
            self.sessions.receive(0, self._inbox.popleft()[1], now)
        if now - self._read_at >= READ_PERIOD_S:
            self.sessions.expire(now)
            self._read_at = now
        self.sessions.new_entries.clear()
        drafts.choose(now, len(users) or None)
        arrives_at = now + self.round_trip_s / 2
        self._outbox += [(arrives_at, reply) for _, reply in self.sessions.outgoing(now)]
        has_worked |= drafts.run()
        self._decoded, self._keeps_turn = len(users) or None, drafts.keeps_turn
        if self._decoded and not self._keeps_turn:
            self._decode()
        if has_worked or device.busy_s > busy_s:
            self.allowance.note_work(device.busy_s - busy_s)

    def _decode(self) -> None:
        device, users = self.device, self.users
        self.users_s += (own_s := device.cost.time(users, 0 * users))
        step, _ = self._drafts.ride(len(users)) or (None, 0.0)
        everyone = np.concatenate((users, step.lengths)) if step else users
        begins_at = device.occupy(seconds := device.cost.time(everyone, 0 * everyone))
        device.busy_s += seconds - own_s
        if step:
            device.compute(step)
        self._drafts.note_users_step()
        # The overlap scheduler launches the next step while this one runs.
        device.clock = begins_at if device.lag else device.ends_at

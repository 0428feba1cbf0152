"""A simulated drafter at the far end of a network. It takes the turns of the real service."""

import collections
import math
from collections.abc import Iterator, Sequence

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter.passes import DraftPass
from sglang_spec.policy.drafter.scheduler import MAX_WIDTH, Device, DraftScheduler, Work
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.policy.drafter.worth import MAX_STEPS
from sglang_spec.policy.simulation.beam import run_pass
from sglang_spec.policy.simulation.language import Script
from sglang_spec.policy.simulation.scenario import Scenario
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.sessions import Capacity, DraftSessions

FINGERPRINT = [1]
TICK_S = 1e-7
# As in the real drafter.
MOST_ROWS, GPU_WIDTHS, READ_PERIOD_S = 512, (1, 2, 4, 8, MAX_WIDTH), 0.25


class SimulatedDrafter:
    """Its KV never runs short, and its tenants only decode."""

    def __init__(self, scenario: Scenario, scripts: Sequence[Script]) -> None:
        """A request's salt is its place in `scripts`."""
        options, lengths = scenario.options, scenario.workload.lengths
        self._scripts, self._lag = scripts, int(scenario.is_asynchronous)
        widths = GPU_WIDTHS * self._lag
        self._cost, self._plain_cost = (CostModel(scenario.drafter, w) for w in (widths, ()))
        capacity = Capacity(options.max_batch_size, max(map(sum, lengths)) + 2, 0, 0)
        self.sessions: DraftSessions[int] = DraftSessions("drafter", FINGERPRINT, capacity)
        self.budget = TenantBudget(options, lag=2 * self._lag)
        device = Device(MAX_STEPS if self._lag else 1, m.MAX_REQUESTS, MOST_ROWS, trees=True)
        cost = CostModel(scenario.drafter, widths)  # this copy learns as it goes
        self._drafts = DraftScheduler(self.sessions, cost, self.budget, device)
        # Their contexts, which are those of the target's requests halfway through the answer.
        self.tenants: Array = np.full(scenario.tenants, int(np.mean(lengths, 0) @ (1, 0.5)))
        self.round_trip_s = scenario.round_trip_s
        self.busy_s = self.tenant_s = 0.0  # the device's time for drafts, and for its tenants
        self._inbox: collections.deque[tuple[float, m.ToDrafter]] = collections.deque()
        self._outbox: collections.deque[tuple[float, m.ToTarget]] = collections.deque()
        self._now = self._ends_at = self._read_at = TICK_S
        self._decoded: int | None = None
        self._shared: Work | None = None
        self._joins: list[float] = []  # what that pass adds to the tenants' steps that are to come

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
        if len(self.tenants) or self.budget.busy:
            return self._now
        if self._drafts.has_work:
            return self._now - min(0.0, self.budget.credit_s)
        return max(self._now, self._inbox[0][0]) if self._inbox else math.inf

    def _turn(self, now: float) -> None:
        self._now = now + TICK_S
        self.budget.note_turn(now, bool(len(self.tenants)), self._decoded)
        if not self._joins and self._serve(now):
            self.budget.note_work(self._now - now)
        self._decoded = len(self.tenants) or None
        added_s = self._joins.pop(0) if self._joins else 0.0
        if self._decoded:
            step_s = self._plain_cost.time(self.tenants, 0 * self.tenants)
            started_at = max(self._now, self._ends_at)
            self._ends_at = started_at + step_s + added_s
            # The overlap scheduler launches the next step while this one runs.
            self._now = started_at if self._lag else self._ends_at
            self.tenant_s += step_s
            self.busy_s += added_s
            if self._shared and len(self._joins) >= self._lag:
                self.budget.note_work(self._shared.predicted_s)

    def _serve(self, now: float) -> bool:
        """Returns whether there was anything to do."""
        drafts, worked, is_due = self._drafts, False, now - self._read_at >= READ_PERIOD_S
        if shared := self._shared:
            self._shared, worked = None, True
            self._finish(shared, 0.0)
        if is_due or self.budget.has_credit or not self.budget.busy:
            while self._inbox and self._inbox[0][0] <= now:
                drafts.describe(m.MAX_COUNT, now)
                self.sessions.receive(0, self._inbox.popleft()[1], now)
                worked = True
            if is_due:
                self.sessions.expire(now)
                self._read_at = now
            drafts.refresh()
        joinable = self.tenants if len(self.tenants) else None
        work = drafts.plan(m.MAX_COUNT, np.ones, joinable, now) if drafts.has_work else None
        if work and work.shared:
            self._shared, self._joins = work, self._step_times(work) + [0.0] * self._lag
        elif work:
            seconds = sum(self._step_times(work))
            self._now = self._ends_at = max(self._now, self._ends_at) + seconds
            self.busy_s += seconds
            self._finish(work, self._now - now)
        elif worked or is_due:
            self._reply()
        return worked or work is not None

    def _step_times(self, work: Work) -> list[float]:
        """For a shared pass, that is what it adds to each of the tenants' steps."""
        task, tenants = work.task, self.tenants[: None if work.shared else 0]
        if not isinstance(task, DraftPass):
            return [self._plain_cost.time(task.contexts, task.counts - 1)]
        own_s = self._plain_cost.time(tenants, 0 * tenants) if work.shared else 0.0
        contexts = np.concatenate((task.contexts, tenants))
        return [
            self._cost.time(contexts, np.concatenate((counts - 1, 0 * tenants))) - own_s
            for counts in task.counts
        ]

    def _finish(self, work: Work, seconds: float) -> None:
        task, reqs = work.task, self.sessions.reqs
        result = run_pass(task, reqs, self._scripts) if isinstance(task, DraftPass) else None
        self._drafts.finish(work, result, seconds, self._now)
        self._reply()

    def _reply(self) -> None:
        self.sessions.new_rows.clear()
        self.sessions.reqs.released.clear()
        self._drafts.describe(m.MAX_COUNT, self._now)
        arrives_at = self._now + self.round_trip_s / 2
        self._outbox += [(arrives_at, reply) for _, reply in self.sessions.outgoing(self._now)]

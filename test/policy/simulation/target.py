"""A simulated target. It has the real planner."""

import dataclasses

import numpy as np
from policy.simulation.drafter import FINGERPRINT, TICK_S, SimulatedDrafter
from policy.simulation.language import VOCAB_SIZE, Script
from policy.simulation.plain import PlainTarget
from policy.simulation.scenario import Scenario

from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.planner import Planner
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.policy.target.round import Block, Plan, Times
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.link import SILENCE_S
from sglang_spec.protocol.messages import MAX_COUNT, VERSION, Hello


class SimulatedNetwork:
    """The planner's `Network`. Time passes only while the target's host waits."""

    def __init__(self, pool: Drafters, drafters: dict[str, SimulatedDrafter]) -> None:
        self._pool, self._drafters, self._now = pool, drafters, TICK_S
        for name in drafters:
            pool.add(name)

    def now(self) -> float:
        return self._now

    def sleep_until(self, time: float) -> None:
        self._now = max(self._now, time)

    def send(self, next_step_s: float | None = None, due_s: float = 0.0) -> None:
        self._now += TICK_S  # updates are ordered by their times, so no two may share one
        for name, message in self._pool.outgoing(self._now, next_step_s, due_s):
            if name in self._drafters:  # any other is down
                self._drafters[name].send(message, self._now)

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        deadline, drafters = self._now + timeout_s + TICK_S, self._drafters
        while True:
            arrived = [(n, reply) for n, d in drafters.items() for reply in d.receive(self._now)]
            if arrived or self._now >= deadline:
                break
            self._now = min([deadline, *(d.next_event() for d in drafters.values())])
        for name, reply in arrived:
            self._pool.receive(name, reply, self._now, promptly=promptly)


class Target(PlainTarget):
    """A script's `length` includes the step in flight, which the planner has yet to read."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.stats, self._table = Stats(), RequestTable(scenario.workload.users, VOCAB_SIZE)
        hello = Hello(0, [VERSION], "target", FINGERPRINT)
        pool = Drafters(self._table, hello, (), self.stats, 0)
        self.drafters = {
            str(i): SimulatedDrafter(scenario, self.scripts) for i in range(scenario.drafters)
        }
        network = self.network = SimulatedNetwork(pool, self.drafters)
        options = dataclasses.replace(
            scenario.options, role="target", tree="on" if scenario.takes_trees else "off"
        )
        self.planner = Planner(options, scenario.verify_cost(), pool, network)
        self.true_cost = scenario.verify_cost()  # the planner's own copy learns as it goes
        self._entries: dict[Script, int] = {}
        self._unaccounted: tuple[Plan, Block, Times] | None = None
        links, give_up_at = [d.link for d in pool], 2 * SILENCE_S
        while not all(link.room for link in links) and network.now() < give_up_at:
            network.send()
            network.receive(give_up_at - network.now())
        self.ends_at = network.now()

    @property
    def drafter_busy_share(self) -> float:
        busy_s = sum(drafter.device.busy_s for drafter in self.drafters.values())
        return min(1.0, busy_s / max(1, len(self.drafters)) / self.ends_at)

    def turn(self) -> None:
        if not self.scenario.is_asynchronous:
            self.network.sleep_until(self.ends_at)
            self._account()
        self.network.receive(promptly=False)
        self.network.send()
        super().turn()
        for script in [script for script in self._entries if script.length == len(script.text)]:
            self.planner.drafters.release(self._entries.pop(script))

    def prefill(self, new: list[Script], seconds: float) -> None:
        for salt, script in enumerate(new, len(self.scripts) - len(new)):
            prompt = np.array(script.text[: script.length], np.int32)
            request = TargetReq(prompt, script.length, len(script.text), salt=salt)
            self._entries[script] = self._table.admit(request)
        entries = self._entries_of(new)
        self.planner.prepare(entries, self._entries_of([*self.running, *new]), seconds)
        self.network.send(seconds)
        self.network.sleep_until(self.ends_at)
        self.ends_at += seconds

    def decode(self) -> None:
        planner, network, entries = self.planner, self.network, self._entries_of(self.running)
        round_ = planner.begin(entries, np.full(len(entries), MAX_COUNT))
        if self.scenario.is_asynchronous and self.true_cost.widths:
            round_ = planner.stage(round_)
        planner.listen(round_, self.ends_at, lambda: True)
        has_gap = not self.scenario.is_asynchronous or planner.is_worth_a_gap(round_)
        network.sleep_until(self.ends_at)
        plan = planner.choose(round_, self._in_flight(), has_gap=has_gap)
        gap_s = has_gap * (TICK_S + self.scenario.host_s * len(entries))
        network.sleep_until(network.now() + gap_s)
        plan = planner.announce(plan)
        step_s = self.true_cost.time(self.contexts, plan.rows)
        self.ends_at = network.now() + step_s
        self._account()
        drafts = plan.drafts[:, 1:][["parent", "token"]].tolist()
        for script, draft, count in zip(self.running, drafts, plan.verified, strict=True):
            self.verify(script, draft[:count])
        self._unaccounted = plan, self._in_flight(), Times(step_s, gap_s)

    def _entries_of(self, scripts: list[Script]) -> Array:
        return np.array([self._entries[script] for script in scripts], np.int64)

    def _in_flight(self) -> Block:
        """The tokens that the planner lacks."""
        known = self._table["length"][self._entries_of(self.running)]
        tokens = np.zeros((len(known), self.scenario.options.num_draft_tokens), np.int64)
        for row, script, start in zip(tokens, self.running, known, strict=True):
            row[: script.length - start] = script.text[start : script.length]
        return Block(tokens, self.contexts - known)

    def _account(self) -> None:
        if self._unaccounted:
            self.planner.account(*self._unaccounted)
        self._unaccounted = None

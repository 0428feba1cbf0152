"""Drafts for targets from inside an ordinary server's scheduler loop.

With several ranks, all of them run this code on the leader's messages and the leader's clock,
and so take the same steps.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_schedule

from sglang_spec.config import limits
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter.passes import DraftPass, PassResult
from sglang_spec.policy.drafter.scheduler import DraftScheduler, Work
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol.messages import MAX_PATH
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.srt.drafter import tenants
from sglang_spec.srt.drafter.network import TargetNetwork
from sglang_spec.srt.drafter.runner import DraftRunner
from sglang_spec.srt.drafter.slots import Slots
from sglang_spec.srt.guard import survived
from sglang_spec.srt.releases.current import async_d2h
from sglang_spec.srt.step.profile import load_or_measure
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.translation.sessions import TranslatingSessions, sessions_for
from sglang_spec.transport.base import Peer
from sglang_spec.verify.beam import Beam


@dataclasses.dataclass
class _SharedPass:
    """One that takes its steps inside the users'."""

    work: Work
    task: DraftPass
    beam: Beam | None = None
    copy: tuple[torch.Tensor, Any] | None = None  # its result on the way here, with an event
    turns_left: int = 0  # until reading it no longer stalls the users' steps
    is_stuck: bool = False  # the users' step was not one that it could join


class DraftService:
    def __init__(self, scheduler: Any, options: Options) -> None:
        self._scheduler, self._ranks, self._stats = scheduler, Ranks(), Stats()
        runner = scheduler.tp_worker.model_runner
        with torch.no_grad():
            self._runner = DraftRunner(runner, coarse=options.draft_weights == "int8")
        cost = CostModel(load_or_measure(self._runner, self._ranks, None), self._runner.widths)
        self._slots = Slots(
            scheduler.tree_cache, scheduler.max_total_num_tokens, options.draft_kv_share
        )
        context = max(1, min(scheduler.model_config.context_len, self._slots.limit) - MAX_PATH - 1)
        self._sessions: DraftSessions[Peer] = sessions_for(
            scheduler.model_config.model_path,
            scheduler.tokenizer,
            scheduler.model_config.vocab_size,
            Capacity(options.max_batch_size, context, 0, 0),
        )
        self._reqs = self._sessions.reqs
        self._lag = int(not get_schedule().disable_overlap_schedule)
        self._budget = TenantBudget(options, lag=2 * self._lag)
        self._drafts = DraftScheduler(self._sessions, cost, self._budget, self._runner.device)
        self._telemetry = Telemetry(self._stats, options, leader=self._ranks.is_leader)
        self._network = TargetNetwork(options, self._sessions, self._ranks, self._telemetry)
        self._shared: _SharedPass | None = None
        self._decoded: int | None = None  # the size of the users' last step
        self._joined_s = 0.0
        self._users: set[Any] = set()  # whose demand `slots.reserved` is
        runner.spectre = self

    @property
    def options(self) -> Options:
        return self._budget.options

    @options.setter
    def options(self, options: Options) -> None:
        self._budget.options = options

    def turn(self) -> None:
        users, budget = tenants.active_requests(self._scheduler), self._budget
        now, joined_s = self._ranks.share((time.monotonic(), self._joined_s))
        if joined_s:
            budget.note_work(joined_s)
        budget.note_turn(now, bool(users), self._decoded)
        self._decoded, self._joined_s = None, 0.0
        with survived(self._stats, lambda: self.flush("error")):
            if self._serve(users, now):
                budget.note_work(self._now() - now)

    def _serve(self, users: set[Any], now: float) -> bool:
        """Returns whether there was anything to do."""
        is_due, worked = self._telemetry.is_due(now), self._yield_to(users, now)
        if self._shared:
            if not self._shared_is_over():
                return worked
            self._finish_shared(now)
            worked = True
        # Even reading costs the users time, so it too waits for credit, but never for long.
        if is_due or self._budget.has_credit or not users:
            worked |= self._receive(now, is_due)
        if self._drafts.may_work(now) and (work := self._plan(now)):
            worked = True
            if work.shared and isinstance(work.task, DraftPass):
                self._shared = _SharedPass(work, work.task)
            else:
                self._run_alone(work, now)
        elif worked or is_due:
            self._send(now)
        if is_due:
            self._telemetry.export(now, self.options, self._summarize())
        return worked

    def _now(self) -> float:
        return self._ranks.share(time.monotonic())

    def _yield_to(self, users: set[Any], now: float) -> bool:
        """Drafts give way to the owner, to the users' requests, and to each other."""
        sessions, slots = self._sessions, self._slots
        paused = self.options.state == "paused" or tenants.is_suspended(self._scheduler)
        changed = paused == bool(sessions.capacity.requests)
        sessions.capacity.requests = 0 if paused else self.options.max_batch_size
        if paused and changed:
            self.flush("paused")
        if changed:
            for session in sessions.sessions.values():
                session.owed_reply = True
        if not slots.held:
            return changed
        # The demand of the same users only falls, so it need not be added up in every step.
        if users != self._users or slots.unreserved() < 0:
            self._reserve_for(users)
        if slots.unreserved() < 0 or not len(self._reqs):
            slots.give_back()
        while len(self._reqs) and slots.held and (slots.unreserved() < 0 or not slots.available()):
            if self._shared and slots.unreserved() >= 0:
                break  # the pass will free some
            self._abandon_shared()
            largest = int(np.where(self._reqs.account >= 0, self._reqs.cached, -1).argmax())
            sessions.drop([largest], "tenants" if slots.unreserved() < 0 else "memory")
            slots.release(self._reqs.released)
            slots.give_back()
            self._drafts.note_limit("kv", now)
            changed = True
        return changed

    def _reserve_for(self, users: set[Any]) -> None:
        self._users = users
        self._slots.reserved = tenants.kv_demand(users, self._scheduler.page_size)

    def _free_slots(self) -> int:
        if not self._slots.held:  # otherwise each turn keeps the users' demand current
            self._reserve_for(tenants.active_requests(self._scheduler))
        return self._slots.available()

    def _receive(self, now: float, is_due: bool) -> bool:
        if events := self._network.poll():
            self._drafts.describe(self._free_slots(), now)
            refused = self._sessions.refusals["memory"]
            self._network.deliver(events, now)
            if self._sessions.refusals["memory"] > refused:
                self._drafts.note_limit("kv", now)
            if self._sessions.new_rows:
                self._slots.share(self._drafts.share_prefixes())
        if is_due:
            self._sessions.expire(now)
        self._drafts.refresh()
        self._slots.release(self._reqs.released)
        return bool(events)

    def _send(self, now: float) -> None:
        self._drafts.refresh()
        self._slots.release(self._reqs.released)
        self._drafts.describe(self._free_slots(), now)
        self._network.send(now)

    def _plan(self, now: float) -> Work | None:
        joinable = tenants.decoding_contexts(self._scheduler) if self._runner.can_join else None
        if joinable is not None and len(joinable) >= self._runner.device.most_requests:
            joinable = None
        return self._drafts.plan(self._free_slots(), self._slots.take, joinable, now)

    @contextlib.contextmanager
    def _forward_stream(self) -> Iterator[None]:
        """Where the users' steps run, with which ours share buffers."""
        scheduler = self._scheduler
        with scheduler.forward_stream_ctx if self._lag else contextlib.nullcontext():
            if self._lag:
                scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
            yield

    def _start(self, task: DraftPass) -> Beam:
        alignment = None
        if isinstance(self._sessions, TranslatingSessions):
            alignment = self._sessions.align(task.rows, task.nodes)
        return self._runner.start(self._reqs, task, alignment)

    def _run_alone(self, work: Work, started_at: float) -> None:
        task, result, launched_at = work.task, None, started_at
        with self._forward_stream(), self._runner.precision():
            if isinstance(task, DraftPass):
                beam, launched_at = self._start(task), self._now()
                self._runner.step(beam)
                if self._runner.device.most_steps > 1:  # only now does the device begin
                    launched_at = self._now()
                while not beam.is_finished:
                    self._runner.step(beam)
                result = beam.unpack(beam.packed().cpu())
            else:
                self._runner.prefill(self._reqs, task)
        now, kind = self._now(), "alone" if result else "prefill"
        self._stats.count("drafter_seconds", kind, by=now - started_at)
        sent_at = self._finish(work, result, kind, now - launched_at, now)
        if result:
            self._drafts.note_overhead(launched_at - started_at + sent_at - now)

    def forward(self, batch: Any, forward: Callable[[Any], Any]) -> Any:
        """A step of the server's own users, which the pass under way joins."""
        decodes, shared = batch.forward_mode.is_decode(), self._shared
        self._decoded = batch.batch_size if decodes else 0
        if shared is None or shared.copy or shared.is_stuck:
            return forward(batch)
        fits = batch.batch_size + len(shared.task.rows) <= self._runner.device.most_requests
        shared.is_stuck, started_at = True, time.monotonic()
        if decodes and fits and not batch.capture_hidden_mode:
            with survived(self._stats, lambda: None):  # being stuck, the pass will be given up
                beam = shared.beam = shared.beam or self._start(shared.task)
                output = self._runner.step(beam, batch, forward)
                if beam.is_finished:
                    shared.copy = async_d2h(beam.packed()), self._scheduler.device_module.Event()
                    shared.copy[1].record()
                    shared.turns_left = self._lag
                shared.is_stuck = False
                self._joined_s = time.monotonic() - started_at + shared.work.predicted_s
                return output
        return forward(batch)

    def _shared_is_over(self) -> bool:
        assert self._shared is not None
        shared = self._shared
        shared.turns_left -= 1
        return (
            shared.is_stuck or not self._budget.busy or bool(shared.copy and shared.turns_left < 0)
        )

    def _finish_shared(self, now: float) -> None:
        shared = self._shared
        if shared and shared.beam and shared.copy:
            self._shared, (packed, copied) = None, shared.copy
            copied.synchronize()
            self._finish(shared.work, shared.beam.unpack(packed), "shared", 0.0, now)
        self._abandon_shared()

    def _abandon_shared(self) -> None:
        if shared := self._shared:
            self._shared = None
            self._drafts.abandon(shared.work)

    def _finish(
        self, work: Work, result: PassResult | None, kind: str, seconds: float, now: float
    ) -> float:
        """Returns when the trees were sent. Targets count all after that as the network's time."""
        task = work.task
        if isinstance(task, DraftPass):
            steps, computed = task.steps, task.computed.sum(1)
        else:
            steps, computed = 1, task.counts
        self._stats.count("drafter_steps", kind, by=steps)
        self._network.count_rows(task.rows, computed)
        self._drafts.finish(work, result, seconds, now)
        self._send(sent_at := self._now())
        return sent_at

    def flush(self, reason: str = "flush") -> None:
        self._abandon_shared()
        self._sessions.drop_all(reason)
        self._drafts.refresh()
        self._slots.release(self._reqs.released)
        self._slots.give_back()

    def _summarize(self) -> str:
        """Refreshes the gauges, and returns a line for the log."""
        stats, budget, reqs = self._stats, self._budget, self._reqs
        reading, held = reqs.length - reqs.cached > 1, reqs.account >= 0
        states = {"prefill": reading, "drafting": ~reading & ~reqs.done}
        states["idle"] = held & ~reading & reqs.done
        stats.gauges |= {("drafter_requests", s): int(rows.sum()) for s, rows in states.items()}
        stats.gauges |= {
            ("drafter_targets",): len(self._sessions.sessions),
            ("drafter_kv_tokens",): self._slots.used,
            ("tenant_busy_share",): budget.busy_share,
            ("tenant_slowdown_limit",): self.options.tenant_slowdown,
        }
        stats.counters |= {("refusals", why): n for why, n in self._sessions.refusals.items()}
        for kind, total in (("own", budget.tenant_s), ("added", budget.taken_s)):
            stats.counters["tenant_seconds", kind] = max(
                total, stats.counters["tenant_seconds", kind]
            )
        return (
            f"targets: {len(self._sessions.sessions)}, requests: {len(reqs)}, "
            f"draft KV: {self._slots.used}/{self._slots.limit}"
        )

    def wakers(self) -> list[Any] | None:
        if self._drafts.has_work and not self._budget.has_credit:
            return []
        return None if self._drafts.has_work or self._shared else self._network.wakers()

    def status(self) -> dict[str, Any]:
        self._summarize()
        capacity = self._sessions.capacity
        limit = limits.describe("paused" if self.options.state == "paused" else capacity.limit)
        extras = {"kv_tokens": self._slots.held, "limit": limit}
        return self._telemetry.status(self.options) | self._network.status() | extras

"""Drafts for targets from inside an ordinary server's scheduler loop.

With several ranks, all of them run this code on the leader's messages and the leader's clock,
and so take the same steps.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_schedule

from sglang_spec import __version__
from sglang_spec.config import limits
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter.allowance import Allowance
from sglang_spec.policy.drafter.prefixes import share_prefixes
from sglang_spec.policy.drafter.scheduler import MOST_PASS_STEPS, DraftScheduler
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol.messages import MAX_PATH
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.srt.drafter import tenants
from sglang_spec.srt.drafter.announcement import Announcements
from sglang_spec.srt.drafter.network import TargetNetwork, is_only_asks
from sglang_spec.srt.drafter.runner import DraftRunner
from sglang_spec.srt.drafter.slots import BorrowedSlots
from sglang_spec.srt.guard import survived
from sglang_spec.srt.step.profile import load_or_measure
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.translation.sessions import sessions_for
from sglang_spec.transport.base import Peer


class DraftService:
    def __init__(self, scheduler: Any, options: Options) -> None:
        self._scheduler, self._ranks, self._stats = scheduler, Ranks(), Stats()
        config, page = scheduler.model_config, scheduler.page_size
        size = scheduler.max_total_num_tokens
        limit = int(size * options.draft_kv_share) // page * page
        context = max(1, min(config.context_len, limit) - MAX_PATH - 1)
        capacity = Capacity(options.max_batch_size, context, 0, 0, (size // page + 2) * page)
        sessions: DraftSessions[Peer] = sessions_for(
            config.model_path, scheduler.tokenizer, config.vocab_size, capacity
        )
        self._sessions, self._reqs, sessions.release = sessions, sessions.reqs, __version__
        self._slots = BorrowedSlots(scheduler.tree_cache, self._reqs.kv, limit)
        with torch.no_grad():
            coarse = options.draft_weights == "int8"
            runner = self._runner = DraftRunner(scheduler, sessions, self._slots, coarse=coarse)
            prefills = runner.time_prefills() if runner.lag else None
        cost = CostModel(load_or_measure(runner, self._ranks, None, runner.most_rows))
        overlaps = not get_schedule().disable_overlap_schedule
        self._allowance = Allowance(options, 2 * overlaps, cost.time([0], [0]))
        self._drafts = DraftScheduler(
            sessions, cost, self._allowance, runner, self._stats, prefills
        )
        self._telemetry = Telemetry(self._stats, options, leader=self._ranks.is_leader)
        self._network = TargetNetwork(options, sessions, self._ranks, self._telemetry)
        self._announcements = Announcements(scheduler)
        self._decoded: int | None = None  # the size of the users' last step
        # What drafts have added to their steps since: the host's time, and the device's.
        self._rides: list[tuple[float, float]] = []
        self._probe = tenants.LaunchProbe(scheduler.device_module.Event)
        self._users: set[Any] = set()  # whose demand `slots.reserved` is
        self._turns = 0  # since the last one that was not quiet
        self._quiet_turns, self._deaf_turns = 0, 0.0  # that may be, and that need not listen
        self.is_between_steps = False  # of its own, with no time for SGLang's housekeeping
        runner.model_runner.spectre = self
        self.options = options

    @property
    def options(self) -> Options:
        return self._allowance.options

    @options.setter
    def options(self, options: Options) -> None:
        with self.changing_adapters():
            self._allowance.options = options

    @contextlib.contextmanager
    def changing_adapters(self) -> Iterator[None]:
        """The steps that are laid out run first, since they name their requests and adapters."""
        with survived(self._stats, lambda: self.flush("error")):
            self._drafts.finish_pass()
            self._drafts.collect()
        yield
        self._runner.adapters.assign(self.options.draft_adapter, self._telemetry)

    def turn(self) -> None:
        self._turns += 1
        if self._is_quiet():
            return
        users, allowance = tenants.active_requests(self._scheduler), self._allowance
        seen = time.monotonic(), self._rides, self._announcements.take(), self._probe.take()
        now, rides, is_user_coming, is_late = self._ranks.share(seen)
        if is_late is not None:
            allowance.note_launch(is_late=is_late)
        for ride in rides:
            self._drafts.note_ride(*ride)
        allowance.note_turn(
            *(now, bool(users), self._decoded),
            is_asked=self._drafts.is_asked,
            turns=self._turns,
            is_user_coming=is_user_coming,
        )
        self._decoded, self._rides, self._turns, self.is_between_steps = None, [], 0, False
        has_worked = False
        with survived(self._stats, lambda: self.flush("error")):
            if has_worked := self._serve(users, now):
                while self._drafts.keeps_turn:
                    self._serve(users, self._runner.now())
                allowance.note_work(self._runner.now() - now + self._drafts.queued_s)
            elif users:
                allowance.note_look(self._runner.now() - now)
        # An ask that waits for credit would otherwise cost the users a look in every turn.
        may_go_on = (has_worked or allowance.owes_first_token) and allowance.has_credit
        has_work = self._drafts.is_working or self._drafts.has_riders
        has_work = has_work or (may_go_on and self._drafts.is_asked)
        self._quiet_turns = 0 if has_work else allowance.quiet_turns
        self._deaf_turns = allowance.rest_s / allowance.step_s if allowance.has_credit else math.inf

    def _is_quiet(self) -> bool:
        """The same users decode, and there is nothing for us to decide."""
        scheduler, turns, decoded = self._scheduler, self._turns, self._decoded
        if not decoded or scheduler.waiting_queue or len(scheduler.running_batch.reqs) != decoded:
            return False
        if turns <= self._quiet_turns:
            return turns < self._deaf_turns or not self._network.has_mail()
        # A paused engine takes no step, which would end a ride.
        return self._drafts.is_riding and turns <= MOST_PASS_STEPS + 1

    def _serve(self, users: set[Any], now: float) -> bool:
        """One whole turn of drafting. Returns whether there was anything to do."""
        drafts, is_due = self._drafts, self._telemetry.is_due(now)
        has_worked = self._obey_owner(now)
        is_short = self._reserve_for(users)
        if ((drafts.is_unfinished and users) or drafts.leaves_unread) and not (is_due or is_short):
            if not users and drafts.interrupt():
                self._network.send(now)
            return has_worked
        drafts.finish_pass()
        if drafts.collect():
            has_worked, now = True, self._runner.now()
        has_worked |= self._give_way(now, is_short)
        # Even reading costs the users time, so it too waits for credit, but never for long.
        if is_due or self._allowance.has_credit or not users:
            has_worked |= self._receive(now)
        if is_due:
            self._sessions.expire(now)
            drafts.describe(now)
            self._telemetry.export(now, self.options, self._summarize())
        if has_worked or is_due or drafts.is_asked:
            batch = tenants.next_decode(self._scheduler) if users else None
            size = 0 if batch is None else len(batch.reqs) if self._runner.can_join(batch) else None
            drafts.choose(now, size if users else None)
            if has_worked or is_due or self._allowance.has_credit or not users:
                self._network.send(now)
            has_worked |= drafts.run()
        self.is_between_steps = drafts.is_working and not is_due
        return has_worked

    def forward(self, batch: Any, forward: Callable[[Any], Any]) -> Any:
        """A step of the server's own users, which the chosen rows ride."""
        self._decoded = users = batch.batch_size if batch.forward_mode.is_decode() else 0
        self._drafts.note_users_step()
        started_at = time.monotonic()
        # Since the rows were chosen, the batch may have gained a request that bars them.
        if (
            users
            and self._drafts.has_riders
            and self._runner.can_join(self._scheduler.running_batch)
        ):
            with survived(self._stats, lambda: self.flush("error")):
                if ridden := self._drafts.ride(users):
                    output = self._runner.join(ridden[0], batch, forward)
                    host_s = time.monotonic() - started_at - self._runner.launch_s
                    self._rides.append((host_s, ridden[1]))
                    return output
        output = forward(batch)
        self._probe.note_launch(self._turns)
        return output

    def _obey_owner(self, now: float) -> bool:
        """Returns whether a pause has begun or ended."""
        sessions = self._sessions
        paused = self.options.state == "paused" or tenants.is_suspended(self._scheduler)
        changed = paused == bool(sessions.capacity.requests)
        sessions.capacity.requests = 0 if paused else self.options.max_batch_size
        if changed:
            self.flush("paused")
            self._drafts.describe(now)
            for session in sessions.sessions.values():
                session.reply_at = now
        return changed

    def _reserve_for(self, users: set[Any]) -> bool:
        """Returns whether drafts hold KV that the users may need."""
        slots = self._slots
        # The demand of the same users only falls, so it need not be added up in every step.
        if users == self._users and not (slots.held and slots.unreserved() < 0):
            return False
        self._users, slots.reserved = users, tenants.kv_demand(users, self._scheduler.page_size)
        return slots.held > 0 and slots.unreserved() < 0

    def _give_way(self, now: float, is_short: bool) -> bool:
        """To the users' requests, and to other drafts. Returns whether any was dropped."""
        sessions, slots, changed = self._sessions, self._slots, False
        if not (is_short or (slots.held and not (len(self._reqs) and slots.is_at_ease()))):
            return False
        slots.give_back(only_excess=slots.unreserved() >= 0 and len(self._reqs) > 0)
        while len(self._reqs) and slots.held and (slots.unreserved() < 0 or not slots.available()):
            largest = int(np.where(self._reqs["size"] > 0, self._reqs["cached"], -1).argmax())
            sessions.drop([largest], "tenants" if slots.unreserved() < 0 else "memory")
            slots.give_back()
            self._drafts.note_limit("kv", now)
            changed = True
        return changed

    def _receive(self, now: float) -> bool:
        if events := self._network.poll():
            if not all(map(is_only_asks, events)):
                self._drafts.describe(now)
            refused = self._sessions.refusals["memory"]
            self._network.deliver(events, now)
            if self._sessions.refusals["memory"] > refused:
                self._drafts.note_limit("kv", now)
            if self._sessions.new_entries:
                share_prefixes(self._sessions)
        return bool(events)

    def flush(self, reason: str = "flush") -> None:
        self._sessions.drop_all(reason)
        self._drafts.forget()
        self._runner.forget()
        self._slots.give_back()

    def _summarize(self) -> str:
        """Refreshes the gauges, and returns a line for the log."""
        stats, allowance, reqs = self._stats, self._allowance, self._reqs
        self._network.count_rows()
        targets = self._sessions.sessions.values()
        self._telemetry.note_versions({t.identity or t.model[-64:]: t.release for t in targets})
        reading = reqs["length"] - reqs["cached"] > 1
        states = {"prefill": reading, "drafting": ~reading & reqs["is_asked"]}
        states["idle"] = (reqs["size"] > 0) & ~reading & ~reqs["is_asked"]
        stats.gauges |= {("drafter_requests", s): int(own.sum()) for s, own in states.items()}
        stats.gauges |= {
            ("drafter_targets",): len(self._sessions.sessions),
            ("drafter_kv_tokens",): self._slots.used,
            ("tenant_busy_share",): allowance.busy_share,
            ("tenant_slowdown_limit",): self.options.tenant_slowdown,
        }
        stats.counters |= {("refusals", why): n for why, n in self._sessions.refusals.items()}
        for kind, total in (("own", allowance.users_s), ("added", allowance.taken_s)):
            stats.counters["tenant_seconds", kind] = max(
                total, stats.counters["tenant_seconds", kind]
            )
        return (
            f"targets: {len(self._sessions.sessions)}, requests: {len(reqs)}, "
            f"draft KV: {self._slots.used}/{self._slots.limit}"
        )

    def wakers(self) -> list[Any] | None:
        if self._drafts.leaves_unread:
            return []
        if self._drafts.is_working or (self._drafts.is_asked and self._allowance.has_credit):
            return None
        return [] if self._drafts.is_asked else self._network.wakers()

    def status(self) -> dict[str, Any]:
        self._summarize()
        capacity = self._sessions.capacity
        limit = limits.describe("paused" if self.options.state == "paused" else capacity.limit)
        extras: dict[str, Any] = {"kv_tokens": self._slots.held, "limit": limit}
        extras["draft_adapters"] = self._runner.adapters.paths
        return self._telemetry.status(self.options) | self._network.status() | extras

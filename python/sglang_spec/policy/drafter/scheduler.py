"""What the drafter computes next: for which requests, in what shape, and in whose steps."""

import math
from typing import Any, NamedTuple

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter import passes
from sglang_spec.policy.drafter.passes import BeamShape, DraftPass, PassResult, TakeSlots
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.policy.drafter.worth import MAX_STEPS, assess
from sglang_spec.policy.stats import blend
from sglang_spec.protocol.arrays import Array, best_of_each, ragged
from sglang_spec.protocol.sessions import DraftSessions

MAX_WIDTH = 16
CATCH_UP = 16  # so few unread tokens are part of drafting, not of a prefill
ROW_SHARE = 0.25  # of a step's cost, that second and later rows may add
USUAL_STEPS = 4  # of a pass that has no deadline, and the fewest in a round that are much use
SHARED_LAG = 2  # of the tenants' steps, from a shared pass's last one until its trees are sent
MIN_CHUNK, MAX_CHUNK = 16, 2048
CHUNK_STEPS = 4  # a prefill chunk takes as long as so many draft steps
BACKLOG_S = 1.0  # of prefill that one target may have queued
TREE_SLOTS = 16  # kept free for each request's drafts
MEMORY_S = 1.0  # for which a measured step or a limit counts as current
NEVER_S = 10.0  # the step time of a drafter that may not draft


class Device(NamedTuple):
    """What the drafter's model runner can do."""

    most_steps: int  # in a pass: 1 where the host has to wait for each step anyway
    most_requests: int  # in a step
    most_rows: int
    trees: bool  # it can mask a request's rows. Otherwise drafts are chains.


class Prefill(NamedTuple):
    rows: Array
    contexts: Array
    counts: Array
    tokens: Array  # one request after the other
    slots: Array


class Work(NamedTuple):
    task: DraftPass | Prefill
    shared: bool  # its rows join the tenants' steps
    rows: int  # in each of its steps
    predicted_s: float  # likewise


class DraftScheduler:
    """In order: `refresh`, `plan`, and the work's `finish`. No message is read in between."""

    def __init__(
        self, sessions: DraftSessions[Any], cost: CostModel, budget: TenantBudget, device: Device
    ) -> None:
        self._sessions, self._reqs = sessions, sessions.reqs
        self._cost, self.budget, self._device = cost, budget, device
        self._worth = np.zeros(0)  # of each node
        self.has_work = False
        self._prefill_is_next = True
        self._least_step_s = cost.time([0], [0])
        self._step_s, self._stepped_at = 0.0, -math.inf
        self._prefill_s, self._priced_at = 0.0, -math.inf  # of a token
        self._overhead_s = 0.0  # of a pass, however many steps it has
        self._limited_at: dict[str, float] = {}

    def refresh(self) -> None:
        """Follows new asks, and marks those that are met."""
        reqs = self._reqs
        if not reqs.changed:
            return
        reqs.commit()
        self._worth, reqs.offered = assess(reqs)
        if not self._device.trees:
            self._worth *= passes.continues_chain(reqs)
        wanting = reqs.length > reqs.cached
        wanting[reqs.forest.owner[self._worth > 0]] = True
        self._set_done(~wanting)
        reqs.changed = False

    def _set_done(self, rows: Array) -> None:
        reqs = self._reqs
        reqs.unacknowledged |= rows & ~reqs.done
        reqs.done |= rows
        self.has_work = not reqs.done.all()

    def note_limit(self, cause: str, now: float) -> None:
        self._limited_at[cause] = now

    def describe(self, free: int, now: float) -> None:
        """Brings up to date what targets are told. `free` KV slots are there for drafts."""
        capacity, budget, reqs = self._sessions.capacity, self.budget, self._reqs
        in_trees = int(np.count_nonzero(reqs.node_slots))
        capacity.tokens = free + in_trees - TREE_SLOTS * len(reqs)
        # What is not measured any more must not keep a target from asking again.
        current = now - self._stepped_at < MEMORY_S
        step_s = self._step_s if current else self._least_step_s
        step_s += current * self._overhead_s / min(USUAL_STEPS, self._device.most_steps)
        if now - self._priced_at > MEMORY_S:
            # The profile may be from a launch during which the machine was busy.
            self._least_step_s = min(self._least_step_s, self._cost.time([0], [0]))
            chunk = self._chunk(CHUNK_STEPS * self._least_step_s)
            self._prefill_s, self._priced_at = self._cost.time([0], [chunk - 1]) / chunk, now
        prefill_s = self._prefill_s
        if budget.busy and not budget.allowance:
            step_s = NEVER_S
            self.note_limit("users", now)
        elif budget.busy:
            step_s = max(1.5 * budget.step_s, self._least_step_s)
            prefill_s *= 1 + 1 / budget.allowance
        capacity.step_s, capacity.prefill_s = step_s, prefill_s
        capacity.backlog = int(BACKLOG_S / prefill_s) + 1
        if len(reqs) >= capacity.requests:
            self.note_limit("cap" if capacity.requests else "paused", now)
        else:
            self._limited_at.pop("paused", None)
        recent = [cause for cause, at in self._limited_at.items() if now - at < MEMORY_S]
        capacity.limit = max(recent, key=self._limited_at.__getitem__, default="")

    def may_work(self, now: float) -> bool:
        if self.has_work and not self.budget.has_credit and self.budget.credit_s <= 0:
            self.note_limit("users", now)
        return self.has_work and self.budget.has_credit

    def plan(self, free: int, take: TakeSlots, joinable: Array | None, now: float) -> Work | None:
        """`joinable` has the contexts of the tenants' step, if draft rows can join that."""
        reqs, budget = self._reqs, self.budget
        if not self.may_work(now):
            return None
        if not budget.busy:
            # The target will soon have more to say, and should not find a step under way.
            ends_at = now + self._overhead_s + self._step_s / 2
            self._set_done((reqs.outcomes > 0) & (reqs.steps > 0) & (reqs.due_at < ends_at))
        elif budget.is_short and (spared := ~reqs.done & reqs.is_verifying()).any():
            # A verify has many outcomes, and most of what is drafted for them is lost. After a
            # plain step the first guess is mostly right, so scarce rows gain more there.
            self._set_done(spared)
            self.note_limit("users", now)
        rows = (~reqs.done).nonzero()[0]
        if not (len(rows) and free):
            if len(rows):
                self.note_limit("kv", now)
            return None
        unread, alone = reqs.length[rows] - reqs.cached[rows], not budget.busy or budget.steps_alone
        reading = (unread > (CATCH_UP if self._device.trees else 1)) & bool(alone)
        if reading.all() or (reading.any() and self._prefill_is_next):
            self._prefill_is_next = False
            return self._plan_prefill(self._in_turn(rows[reading]), free, take)
        rows = self._in_turn(rows[~reading])
        # Credit that shared steps leave unused buys steps of their own.
        spare = budget.credit_s >= budget.bank_s > 4 * self._least_step_s
        if not budget.busy or (alone and (joinable is None or spare)):
            return self._plan_pass(rows, None, free, take, now)
        return None if joinable is None else self._plan_pass(rows, joinable, free, take, now)

    def _in_turn(self, rows: Array) -> Array:
        """Accounts take turns, the least served first. Each puts first what gains it most."""
        if len(rows) == 1:
            return rows
        reqs, accounts = self._reqs, self._reqs.account[rows]
        best = np.zeros(reqs.capacity)
        np.maximum.at(best, reqs.forest.owner, self._worth)
        unread = reqs.length[rows] - reqs.cached[rows]
        order, rank = best_of_each(accounts, np.where(unread > 0, 1 / (1 + unread), best[rows]))
        turns = rank + self._sessions.served[accounts[order]] / USUAL_STEPS
        ordered: Array = rows[order[turns.argsort(kind="stable")]]
        return ordered

    def _chunk(self, seconds: float) -> int:
        """The most tokens of prefill that fit in that time."""
        return max(MIN_CHUNK, int(self._cost.times([0], MAX_CHUNK - 1).searchsorted(seconds)))

    def _plan_prefill(self, rows: Array, free: int, take: TakeSlots) -> Work:
        """Each text's last token is left for a draft pass, which finds what follows it."""
        reqs, budget, rows = self._reqs, self.budget, rows[: self._device.most_requests]
        longest_s = budget.bank_s / 2 if budget.busy else budget.longest_s
        step_s = self._least_step_s
        chunk = min(free, self._chunk(min(CHUNK_STEPS * step_s, max(longest_s, 1.3 * step_s))))
        ends = np.minimum((reqs.length[rows] - reqs.cached[rows] - 1).cumsum(), chunk)
        counts = np.diff(ends, prepend=0)
        rows, counts = rows[counts > 0], counts[counts > 0]
        (owners, places), contexts = ragged(counts), reqs.cached[rows]
        positions, slots = contexts[owners] + places, take(len(owners))
        reqs.slots[rows[owners], positions] = slots
        reqs.cached[rows] += counts
        task = Prefill(rows, contexts, counts, reqs.at(rows[owners], positions), slots)
        return Work(task, False, len(owners), self._cost.time(contexts, counts - 1))

    def _plan_pass(
        self, rows: Array, tenants: Array | None, free: int, take: TakeSlots, now: float
    ) -> Work:
        reqs, device, shared = self._reqs, self._device, tenants is not None
        most = device.most_requests - (0 if tenants is None else len(tenants))
        afforded = most
        if self.budget.busy:
            afforded = self._afforded(rows, self.budget.bank_s / 2 / device.most_steps)
            if afforded < min(most, len(rows)):
                self.note_limit("users", now)
        elif self._is_ahead_of_several(rows):
            most = min(most, self._afforded(rows, reqs.due_s[rows].mean() / 2 / USUAL_STEPS))
        self._prefill_is_next = afforded >= len(rows) or self._is_a_readers_turn(rows)
        rows = rows[: min(most, afforded, free)]
        count, contexts = len(rows), reqs.cached[rows]
        others = np.zeros(0, np.int64) if tenants is None else tenants
        everyone = np.concatenate((contexts, others))
        times = self._cost.times(everyone, count * (MAX_WIDTH - 1))
        times += np.arange(len(times)) * self._cost.pair_s * contexts.mean()
        cost_s = times[0] * (min(1.0, self.budget.allowance) if shared else 1.0)
        total = count + int(times.searchsorted(times[0] + ROW_SHARE * cost_s, "right")) - 1
        if not (device.trees and (reqs.branch[rows] | (reqs.outcomes[rows] > 0)).any()):
            total = count
        total = max(count, min(total, device.most_rows - len(others), free))
        step_s = float(times[total - count])
        steps = min(self._steps(rows, step_s, shared, now), free // total)
        width = min(MAX_WIDTH, total - count + 1) if steps == 1 else total // count
        catch_up = min(CATCH_UP, 1 + (free - steps * total) // count) if device.trees else 1
        if widths := self._cost.widths:  # all are padded alike, the tenants too, to fit a graph
            requests = count + len(others)
            width = max(size for size in widths if size <= 1 + (total - count) // requests)
            widest = max(size for size in widths if size <= max(1, device.most_rows // requests))
            catch_up = min(catch_up, widest)
        shape = BeamShape(steps, width, catch_up, total, device.trees, widths)
        task = passes.prepare(reqs, rows, self._worth, shape, take)
        if shared:
            first_s = self._cost.time(everyone, np.concatenate((task.counts[0] - 1, 0 * others)))
            step_s = max(step_s, first_s) - self._cost.time(others, np.zeros_like(others))
        elif steps == 1:
            drafts = task.counts[0] - 1
            total, step_s = self._cost.rows(drafts), self._cost.time(contexts, drafts)
        return Work(task, shared, total, step_s)

    def _is_a_readers_turn(self, rows: Array) -> bool:
        """While rows are scarce, a new prompt is read only for an account that gets too few."""
        reqs, served = self._reqs, self._sessions.served
        waiting = served[reqs.account[~reqs.done]].min()
        return bool(waiting < served[reqs.account[rows]].min())

    def _is_ahead_of_several(self, rows: Array) -> bool:
        """Their deadlines differ, and a draft too shallow to outlast a round is no use to any."""
        reqs, several = self._reqs, min(len(self._sessions.sessions), self._device.most_steps) > 1
        return several and bool(((reqs.outcomes[rows] > 0) & (reqs.due_s[rows] > 0)).all())

    def _afforded(self, rows: Array, seconds: float) -> int:
        """So many add `seconds` to a step. A long pass for some beats a short one for all."""
        contexts = self._reqs.cached[rows]
        alone_s, twice_s = (self._cost.time(c, 0 * c) for c in (contexts, np.tile(contexts, 2)))
        each_s = max(1e-9, twice_s - alone_s) / len(rows)
        return max(1, int(seconds / each_s))

    def _steps(self, rows: Array, step_s: float, shared: bool, now: float) -> int:
        reqs, budget = self._reqs, self.budget
        ahead = reqs.outcomes[rows] > 0
        most = min(self._device.most_steps, MAX_STEPS, int((reqs.depth[rows] + ahead).max()))
        # A target that is waiting sets the time. Once that has passed, it takes what comes.
        left_s = float((reqs.due_at[rows if ahead.all() else rows[~ahead]] - now).mean())
        if shared and budget.is_short:  # its fixed costs are much of what the tenants lose
            return most
        if shared:
            fitting = min(most, left_s / max(step_s, budget.step_s) - SHARED_LAG)
            return min(most, max(USUAL_STEPS, int(fitting)))
        if len(self._sessions.sessions) > 1:  # others' messages must not lie for long
            most = min(most, USUAL_STEPS)
        if budget.busy:
            most = min(most, budget.steps_alone, int(budget.bank_s / 2 / step_s))
        elif budget.longest_s < most * step_s:
            most = int(budget.longest_s / step_s)
        if left_s == math.inf or self._is_ahead_of_several(rows):
            return max(1, min(most, USUAL_STEPS))
        steps = min(most, (left_s - self._overhead_s) / step_s + (0.25 if ahead.all() else 0.5))
        return max(1, min(most, int(steps) if left_s > 0 else 2))

    def note_overhead(self, seconds: float) -> None:
        """The host's time before the launch of a pass of its own, and after its end."""
        self._overhead_s = blend(self._overhead_s, min(seconds, 2 * self._overhead_s or 1), 0.1)

    def finish(self, work: Work, result: PassResult | None, seconds: float, now: float) -> None:
        """`seconds` is the time from the work's launch to its end."""
        reqs, task, served = self._reqs, work.task, self._sessions.served
        steps = task.steps if isinstance(task, DraftPass) else 1
        if not self.budget.busy:  # or the time would include some of the tenants' step
            self._cost.observe(work.rows, work.predicted_s, seconds / steps)
        elif not work.shared:
            self.budget.note_steps_alone(steps)
        # A target that was away must not bank its share and then shut the others out.
        accounts = reqs.account[task.rows]
        served[accounts] = np.maximum(served[accounts], served.max() - 1024)
        np.add.at(served, accounts, steps)
        if isinstance(task, DraftPass) and result is not None:
            passes.merge(reqs, task, result)
            reqs.steps[task.rows] += steps
            reqs.grown[task.rows] = True
            if not work.shared:
                known_s = self._step_s if now - self._stepped_at < MEMORY_S else self._least_step_s
                # One stall must not make us seem too slow to be asked.
                self._step_s = blend(known_s, min(seconds / steps, 4 * known_s), 0.2)
            self._stepped_at = now
        reqs.changed = True
        self.refresh()

    def abandon(self, work: Work) -> None:
        if isinstance(work.task, DraftPass):
            passes.abandon(self._reqs, work.task)
        self._reqs.changed = True

    def share_prefixes(self) -> Array:
        """Gives new requests the KV that others of their session and salt hold for their starts.

        Returns those slots, once for each new holder.
        """
        reqs, sessions, shared = self._reqs, self._sessions, [np.zeros(0, np.int32)]
        for row in set(sessions.new_rows) & set(sessions.session_of):
            others = sessions.session_of[row].open_rows()
            others = others[(reqs.salt[others] == reqs.salt[row]) & (reqs.cached[others] > 0)]
            # Only those that begin alike are worth a look at the rest.
            start = np.arange(min(MIN_CHUNK, reqs.length[row] - 1))
            others = others[(reqs.at(others[:, None], start) == reqs.at(row, start)).all(1)]
            if len(others):
                others, places = others[:MAX_WIDTH], np.arange(reqs.length[row] - 1)
                same = reqs.at(others[:, None], places) == reqs.at(row, places)
                counts = np.minimum(np.logical_and.accumulate(same, 1).sum(1), reqs.cached[others])
                shared.append(reqs.slots[others[counts.argmax()], : counts.max()])
                reqs.slots[row, : counts.max()], reqs.cached[row] = shared[-1], counts.max()
        sessions.new_rows.clear()
        return np.concatenate(shared)

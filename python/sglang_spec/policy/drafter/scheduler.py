"""What the drafter computes next: alone, or inside its own users' next steps.

A *pass* is the steps that are chosen together, and read together. It has several only beside users
whose steps are so quick that choosing and reading would take the host longer than the steps do.
"""

import collections
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.drafter import choice
from sglang_spec.policy.drafter.allowance import QUICK_S, Allowance
from sglang_spec.policy.drafter.rows import RowCosts
from sglang_spec.policy.drafter.steps import MOST_ROWS, Prefill, Step, Steps
from sglang_spec.policy.stats import Stats, blend
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Floats, Ints, compiled
from sglang_spec.protocol.draft_reqs import MOST_UNREAD, Facts
from sglang_spec.protocol.messages import MAX_COUNT, MAX_NODES
from sglang_spec.protocol.sessions import DraftSessions

MOST_PASS_STEPS = 10
CATCH_UP = 1.5  # a prefill that catches up with a text takes as long as so many of one token
PROMPT_WORTH = 32.0  # tokens that a request's drafts are taken to bring, once its prompt is read
BACKLOG_S = 1.0  # of prefill that one target may have queued
TREE_SLOTS = 16  # kept free for each request's drafts
MEMORY_S = 1.0  # for which a measured step, a limit or an account's use counts as current
NEVER_S = 10.0  # the step time of a drafter that may not draft
_MOST_WEIGHT, _MOST_OWED_PASSES = 16.0, 16  # of an account that has had little
_OWED_WEIGHT = 4.0  # that of one which has had less than half of the mean


class Device(Protocol):
    """The drafter's model and its KV."""

    lag: int  # 1 if the host can lay out a step while the last one runs, and otherwise 0
    most_rows: int
    vocab_size: int
    masked_widths: dict[int, int]  # for each that a masked step can have, its most requests
    queued_step_s: float  # of a small step that is launched behind another

    def free_slots(self) -> int:
        """That drafts could have, with the spare ones."""

    def borrow(self, count: int) -> None:
        """Sees to it that so many of those are spare."""

    def load(self, steps: list[Step]) -> None:
        """Those of a pass. They will run in this order, alone or inside the users' steps."""

    def launch(self, step: Step) -> None: ...

    def prefill(self, task: Prefill) -> None:
        """Returns once it has run."""

    def read(self) -> tuple[Array, Array]:
        """The scores and tokens of all rows of the oldest pass that is unread, or of as many of
        its steps as have been launched."""

    def now(self) -> float: ...


class _Pass(NamedTuple):
    steps: list[Step]
    launched_at: float  # 0 if that was inside the users' steps
    rows_s: float


class DraftScheduler:
    """Each turn of the server's loop is `collect`, the messages, `choose`, and `run`.

    If rows are left over, they may `ride` in the users' next step. While the pass that this begins
    `is_unfinished`, no request may change.
    """

    def __init__(
        self,
        sessions: DraftSessions[Any],
        cost: CostModel,
        allowance: Allowance,
        device: Device,
        stats: Stats,
        prefills: dict[int, float] | None = None,
    ) -> None:
        self._sessions, self._reqs, self._cost = sessions, sessions.reqs, cost
        self.allowance, self._device, self._stats = allowance, device, stats
        self.steps = Steps(sessions.reqs)
        self._least_step_s = self._step_s = cost.time([0], [0])
        self._bare_s = self._step_s  # of that, what its rows do not account for
        self._riding_s = 0.0  # of the host, that rows add to the users' step however few they are
        self._terms = np.zeros(1, choice.TERMS)
        self._terms[0]["key_s"] = cost.key_s
        self._rows = RowCosts(cost, device.most_rows, prefills or {})
        self._weights = np.ones(len(sessions.served))
        self._picks = self._none = np.zeros(0, choice.PICK)
        self._prefill: tuple[Array, Array] | None = None
        self._is_alone, self._is_readers_turn, self._streak = False, True, 0
        self._in_flight: collections.deque[_Pass] = collections.deque()
        self._unlaunched: list[tuple[Step, float]] = []  # each with the time of its rows
        self._has_launched = False  # the device's latest step has rows of ours
        self._slots, self._pass_steps = 0, 1  # that the chosen rows' pass may take
        self._has_collected = False  # in this turn
        self._read_at = self._weighed_at = self._limited_at = -math.inf
        self._rows_s = 0.0  # of the device, that the latest rows took

    @property
    def is_asked(self) -> bool:
        return bool(np.count_nonzero(self._reqs["is_asked"]))

    @property
    def is_working(self) -> bool:
        return bool(self._in_flight)

    @property
    def is_unfinished(self) -> bool:
        return bool(self._unlaunched)

    @property
    def is_riding(self) -> bool:
        """Its pass goes on in the users' next step, or else cannot be read without a wait."""
        is_running = self._device.lag and self.allowance.is_quick
        return self._has_launched and bool(self._unlaunched or is_running)

    @property
    def leaves_unread(self) -> bool:
        """A user's prefill can be prepared while our last steps run, if we do not wait for them."""
        is_running = self._device.lag and any(own.launched_at for own in self._in_flight)
        return bool((is_running or self._unlaunched) and self.allowance.makes_way)

    @property
    def passes_to_collect(self) -> int:
        # A user who arrives would wait for both steps, and beside a slow one the host hides little.
        is_slow = self._least_step_s >= QUICK_S and not self.allowance.has_users
        may_queue = self._device.lag and not (is_slow and self.allowance.expects_users)
        return len(self._in_flight) - (self.is_unfinished or (may_queue and self._has_launched))

    @property
    def queued_s(self) -> float:
        """Of the step that this turn has launched alone, if the device has yet to run it."""
        return self._step_s * self._device.lag * self._has_launched

    @property
    def keeps_turn(self) -> bool:
        """It has run a step before its users' next, and may want another."""
        return self._has_launched and self.allowance.has_users

    @property
    def has_riders(self) -> bool:
        return bool(self._unlaunched) or len(self._picks) > 0

    def collect(self) -> bool:
        """Takes in the passes that have ended, if any. One that has only just begun runs on."""
        count = self.passes_to_collect
        for _ in range(count):
            steps, launched_at, rows_s = self._in_flight.popleft()
            self.steps.finish(steps, *self._device.read())
            if launched_at:
                now = self._device.now()
                seconds, self._read_at = now - max(launched_at, self._read_at), now
                self._stats.count("drafter_seconds", "alone", by=seconds)
                # One stall must not make us seem too slow to be asked.
                self._step_s = blend(self._step_s, min(seconds, 4 * self._step_s), 0.1)
                bare_s = min(max(seconds - rows_s, seconds / 4), 4 * self._bare_s)
                self._bare_s = blend(self._bare_s, bare_s, 0.1)
        self._has_launched, self._picks, self._prefill = False, self._none, None
        self._has_collected = count > 0
        return count > 0

    def choose(self, now: float, users: int | None) -> None:
        """`users` is the size of their next step if rows can join that, or 0 for a prefill."""
        allowance, options = self.allowance, self.allowance.options
        capacity = self._sessions.capacity
        capacity.rest_s = rest_s = allowance.rest_s
        if rest_s and self._has_collected:
            _end_asks(self._reqs.facts)
        if allowance.is_short and (self.is_asked or rest_s):
            self.note_limit("users", now)
        elif capacity.limit == "users" and allowance.is_quick and allowance.share:
            # Targets ask for less while it holds, and beside quick steps credit soon comes back.
            capacity.limit = "users" if allowance.is_short else ""
        if not (allowance.has_credit and self.is_asked):
            return
        if users != 0 and allowance.owes_first_token:
            return
        free, has_users = self._device.free_slots(), allowance.has_users
        if not free:
            return self.note_limit("kv", now)
        longest_s = allowance.longest_s
        if users == 0:
            longest_s = min(longest_s, allowance.before_prefill_s - self._step_s)
        if not users or users >= self._device.most_rows:
            users = None
        longest_streak = min(options.max_draft_priority_steps, longest_s / self._step_s)
        has_priority = options.draft_priority and self._streak < longest_streak
        riders = self._rows.beside(users or 0)
        may_read = not has_users or (options.draft_priority and not (users and riders.read_cheaply))
        is_readers_turn = self._is_readers_turn and may_read and (has_priority or not has_users)
        if is_readers_turn and self._choose_prefill(free):
            self._is_readers_turn = False
            return
        # Credit that the users' own steps leave unused buys steps of our own, if theirs are slow.
        is_spare = allowance.fullness > 0.9 and allowance.step_s > 2 * self._step_s
        self._is_alone = not has_users or (has_priority and (users is None or is_spare))
        if not self._is_alone and users is None:
            return
        terms, bare_s = self._terms[0], self._bare_s if self._is_alone else allowance.step_s
        terms["price"], terms["step_s"] = allowance.price, bare_s
        terms["fixed_s"] = bare_s if self._is_alone else self._riding_s
        room, terms["row_s"], _ = self._rows.alone if self._is_alone else riders
        terms["width"] = width = 0 if has_users else self._masked_width(free)
        room = width * self._device.masked_widths[width] if width else min(MOST_ROWS, room)
        terms["most_rows"] = most_rows = min(room, free)
        terms["most_s"] = max(min(longest_s, allowance.pass_s), self._least_step_s / 2)
        terms["most_unread"] = MOST_UNREAD if may_read else MAX_COUNT
        # The step that is on the device has only just begun.
        terms["ends_at"] = now + bare_s + (bare_s + self._rows_s) * self.is_working
        terms["is_scarce"] = allowance.is_scarce
        terms["ends_at"] += terms["is_scarce"] * self._device.lag * bare_s  # until it is read
        self._pass_steps = MOST_PASS_STEPS if allowance.is_scarce and not self._is_alone else 1
        self._weigh_accounts(now)
        self._picks, price = self._pick(self._pass_steps)
        if self._pass_steps > 1 and len(self._picks):
            allowance.note_pass(price)
        self._slots = min(free, (1 + terms["is_scarce"]) * most_rows)
        self._device.borrow(int(self._slots))
        self._is_readers_turn = True

    def _masked_width(self, free: int) -> int:
        """0 for plain rows."""
        lengths, widths = self._reqs["length"][self._reqs["is_asked"]], self._device.masked_widths
        # A lane must have room for the text and a whole tree.
        if not widths or lengths.max() + MAX_NODES > self._sessions.capacity.max_context:
            return 0
        width = max((w for w, most in widths.items() if len(lengths) <= most), default=min(widths))
        # About half of its rows are spare, and the others are spared their reading.
        saved_s = width / 2 * (lengths * self._cost.key_s - self._rows.alone.row_s).sum()
        # Requests that one step cannot hold need further ones, twice as many as with plain rows.
        steps = len(lengths) / widths[width]
        saved_s -= (max(1.0, steps) - max(1.0, steps / 2)) * self._bare_s
        # Masks take the host longer, which shows in the steps' times once it cannot keep up.
        pays = saved_s > max(0.0, self._bare_s - self._device.queued_step_s)
        return width if pays and width <= free else 0

    def _pick(self, most_steps: int) -> tuple[Array, float]:
        """The rows of the first of so many steps, and their price."""
        terms = self._terms[0]
        terms["last_step"] = self.steps.count
        terms["later_steps"] = min(most_steps, terms["most_s"] / max(terms["fixed_s"], 1e-9)) - 1
        return choice.choose(self._reqs.facts, self._reqs.nodes, self._weights, self._terms)

    def _choose_prefill(self, free: int) -> bool:
        """Each text's last token is left for a draft step, which finds what follows it."""
        reqs, allowance = self._reqs, self.allowance
        more_s = max(0.0, self._rows.alone.row_s - self._rows.token_s)
        # Where few requests can have drafts, catching up with all would waste many rounds' credit.
        least_s = math.inf if allowance.is_scarce else self._rows.prefill_s(1)
        entries = _far_behind(reqs.facts, more_s, self._cost.key_s, least_s)
        if not len(entries):
            return False
        unread = reqs["length"] - reqs["cached"]
        # The account that has had least goes first, with the prompt that is nearest its end.
        entries = entries[np.lexsort((unread[entries], -self._weights[reqs["account"][entries]]))]
        most = min(free, self._rows.chunk(allowance.longest_s))
        ends = np.minimum((unread[entries] - 1).cumsum(), most)
        counts = np.diff(ends, prepend=0)[: self._device.most_rows]
        entries, counts = entries[: len(counts)][counts > 0], counts[counts > 0]
        worth = PROMPT_WORTH * (counts / (unread[entries] - 1)).sum()
        pays = worth >= allowance.price * self._rows.prefill_s(counts.sum())
        # A target that never rests keeps the credit low, which must not leave others unread.
        is_owed = self._weights[reqs["account"][entries[0]]] > _OWED_WEIGHT
        has_credit = allowance.fullness >= 0.3 * allowance.has_users
        if is_owed or (has_credit and (pays or (reqs["floor"][entries] == 0).any())):
            self._prefill = entries, counts
        return self._prefill is not None

    def _weigh_accounts(self, now: float) -> None:
        """An account's rows count for more, the less it has lately had."""
        served, sessions = self._sessions.served, self._sessions.sessions
        # Among several, old weights would give the same account every step.
        if len(sessions) > 1 or now - self._weighed_at > MEMORY_S:
            served *= math.exp(max(-20.0, (self._weighed_at - now) / MEMORY_S))
            accounts, self._weighed_at = [session.account for session in sessions.values()], now
            # One that has lately been idle starts no further behind than a few passes.
            pass_s = self._rows_s * self._pass_steps
            least = max(1e-9, served[accounts].max() - _MOST_OWED_PASSES * pass_s)
            own = served[accounts] = np.maximum(served[accounts], least)
            self._weights[accounts] = np.minimum((own.mean() / own) ** 2, _MOST_WEIGHT)

    def run(self) -> bool:
        """The work that was chosen to run alone, if any was."""
        device, started_at = self._device, self._device.now() if self._prefill else 0.0
        if self._prefill:
            entries, counts = self._prefill
            device.borrow(int(counts.sum()))
            device.prefill(self.steps.lay_out_prefill(entries, counts, device.vocab_size))
            seconds = device.now() - started_at
            self._stats.count("drafter_seconds", "prefill", by=seconds)
            self._stats.count("drafter_prefill_tokens", by=int(counts.sum()))
            picks = np.zeros(len(entries), choice.PICK)
            picks["entry"], picks["rows"] = entries, counts
            picks["seconds"] = seconds * counts / counts.sum()
            self._stats.count("drafter_steps", "prefill")
            self._count(picks)
        elif self._is_alone and self.has_riders:
            self._lay_out(device.now())
            self.finish_pass()
        else:
            return False
        self._streak += 1
        return True

    def interrupt(self) -> bool:
        """Call while it makes way for users. A pass whose steps can ride no further ends its asks
        with what it has, and its other steps wait. Returns whether there was such a pass."""
        steps = self._in_flight[-1].steps if self._unlaunched else []
        if launched := steps[: -len(self._unlaunched)]:
            self._in_flight.insert(-1, _Pass(launched, 0.0, 0.0))
            self._in_flight[-1] = _Pass(steps[len(launched) :], 0.0, 0.0)
            self.collect()
            _end_asks(self._reqs.facts)
        return bool(launched)

    def finish_pass(self) -> None:
        """Runs alone what is left of it."""
        while self._unlaunched:
            self._device.launch(self._next_step("alone")[0])

    def note_users_step(self) -> None:
        self._streak, self._has_launched = 0, False
        if self.leaves_unread:  # the users' time must not count as that of our steps
            self._read_at = self._device.now()

    def ride(self, users: int) -> tuple[Step, float] | None:
        """For the users' step that is about to be launched, with the time that it adds to that."""
        room = self._device.most_rows - users
        if self._unlaunched and self.allowance.owes_first_token:
            return None
        if not self._unlaunched and 0 < sum(self._picks["rows"].tolist()) <= room:
            self._lay_out(0.0)
        fits = self._unlaunched and len(self._unlaunched[0][0].tokens) <= room
        return self._next_step("shared") if fits else None

    def _lay_out(self, now: float) -> None:
        """A pass that begins with the chosen rows. Its steps share the limits of the first."""
        picks, self._picks, terms, steps = self._picks, self._none, self._terms[0], []
        while len(picks):
            counts, vocab_size = self._sessions.token_counts, self._device.vocab_size
            step = self.steps.lay_out(picks, counts, vocab_size, int(terms["width"]))
            rows_s = self._count(picks)
            steps.append(step)
            self._unlaunched.append((step, rows_s))
            terms["ends_at"] += terms["step_s"] + rows_s
            self._slots -= len(step.tokens)
            terms["most_rows"] = min(terms["most_rows"], self._slots)
            terms["most_s"] -= max(rows_s, terms["fixed_s"])  # the host and the device overlap
            if len(steps) == self._pass_steps or min(terms["most_rows"], terms["most_s"]) <= 0:
                break
            picks, _ = self._pick(self._pass_steps - len(steps))
        self._in_flight.append(_Pass(steps, now, rows_s))
        self._device.load(steps)

    def _next_step(self, kind: str) -> tuple[Step, float]:
        step, self._rows_s = self._unlaunched.pop(0)
        self._has_launched = True
        self._stats.count("drafter_steps", kind)
        return step, self._rows_s

    def _count(self, picks: Array) -> float:
        """Returns their time."""
        sessions = self._sessions
        return _charge(self._reqs.facts, picks, sessions.served, sessions.rows_drafted)

    def forget(self) -> None:
        """Call once all requests are dropped."""
        self._in_flight.clear()
        self._unlaunched = []
        self._has_launched, self._picks, self._prefill = False, self._none, None
        self.steps.forget_lanes()

    def note_ride(self, host_s: float, device_s: float) -> None:
        """Rows have been launched inside a step of the users."""
        self.allowance.note_work(host_s + device_s)
        self._riding_s = blend(self._riding_s, min(host_s, 4 * self._riding_s or math.inf), 0.1)

    def note_limit(self, cause: str, now: float) -> None:
        self._limited_at, self._sessions.capacity.limit = now, cause

    def describe(self, now: float) -> None:
        """Brings up to date what targets are told."""
        capacity, allowance, reqs = self._sessions.capacity, self.allowance, self._reqs
        capacity.tokens = self._device.free_slots() - TREE_SLOTS * len(reqs)
        if now - self._read_at > MEMORY_S:  # a stale measure must not keep a target from asking
            self._step_s = self._bare_s = min(self._bare_s, self._least_step_s)
        step_s, prefill_s = self._step_s, self._rows.token_s
        capacity.key_s = self._cost.key_s * self._sessions.busy_accounts
        if allowance.has_users and not allowance.share:
            step_s = NEVER_S
            self.note_limit("users", now)
        elif allowance.is_shared and allowance.share:
            step_s = 1.2 * allowance.step_s
            prefill_s *= 1 + 1 / allowance.share
            # Beside quick steps, about half of the allowance goes to the host.
            capacity.key_s *= (1 + allowance.is_quick) / allowance.share
        capacity.step_s, capacity.prefill_s = step_s, prefill_s
        capacity.backlog = int(BACKLOG_S / prefill_s) + 1
        if len(reqs) >= capacity.requests:
            self.note_limit("cap" if capacity.requests else "paused", now)
        elif capacity.limit == "paused" or now - self._limited_at >= MEMORY_S:
            capacity.limit = ""


@compiled
def _far_behind(facts: Facts, more_s: float, key_s: float, prefill_s: float) -> Array:
    """The asked entries whose texts need a prefill, since draft rows would take too long.

    Each such row takes `more_s`, and reads all its text's KV, which a prefill reads only once.
    """
    unread, rows_s = (facts["length"] - facts["cached"]) * facts["is_asked"], 0.0
    for req, count in zip(facts, unread):  # noqa: B905
        rows_s += max(0, count - 2) * (more_s + req.length * key_s) * (count <= MOST_UNREAD)
    return np.flatnonzero(unread > (1 if rows_s > CATCH_UP * prefill_s else MOST_UNREAD))


@compiled
def _end_asks(facts: Facts) -> None:
    """But for those that take drafts at any price, or whose prompts have yet to be read."""
    for req in facts:
        if req.is_asked and req.floor > 0 and req.length - req.cached <= MOST_UNREAD:
            req.is_asked, req.is_unacknowledged = False, True


@compiled
def _charge(facts: Facts, picks: choice.Picks, seconds: Floats, rows: Ints) -> float:
    """To the requests' accounts. Returns their time."""
    for pick in picks:
        seconds[facts[pick.entry].account] += pick.seconds
        rows[facts[pick.entry].account] += pick.rows
    return float(picks["seconds"].sum())

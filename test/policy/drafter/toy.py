"""The real sessions and scheduler around a toy model, on a simulated clock.

Its device keeps a table of lanes and KV by slot, as the real runner does, and checks what each row
reads. A slot's *state* stands for all the tokens up to its own, and decides what the model says.
"""

import collections
import itertools

import numpy as np
from policy.simulation.drafter import step_s

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, CostModel, Profile
from sglang_spec.policy.drafter.allowance import Allowance
from sglang_spec.policy.drafter.prefixes import share_prefixes
from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.drafter.steps import LANES, Prefill
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.draft_reqs import UNKNOWN
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.transport import codec

VOCABULARY, MAX_CONTEXT, FINGERPRINT, STATES = m.POOL, 4096, [1], 10007
_LOGITS = 2 * np.random.default_rng(0).standard_normal((STATES, VOCABULARY), np.float32)
# By state, the likeliest first.
RANKED, SCORES = np.argsort(-_LOGITS), -np.sort(-_LOGITS)
_ODDS = np.exp(m.SHARPNESS * SCORES)
CONFIDENCES = _ODDS / _ODDS.sum(1, keepdims=True)


def flat_until(rows, step_s, row_s, key_s=0.0):
    """A step takes `step_s` for up to so many rows, and `row_s` for each further one."""
    seconds = [step_s, step_s, step_s + 4096 * row_s]
    return Profile(FORMAT_VERSION, {}, [1, rows, rows + 4096], seconds, 0.0, key_s, 0.0)


QUICK = flat_until(256, 0.001, 4e-6)


def state_after(state, token):
    """A token that the model lacks is read as 0."""
    return (31 * state + token * (token < VOCABULARY) + 1) % STATES


def candidates_after(state):
    found = RANKED[state, : m.CANDIDATES].tolist(), CONFIDENCES[state, : m.CANDIDATES].tolist()
    return dict(zip(*found, strict=True))


class Text:
    """A request's, as its target has it, less the tokens that the drafter's excerpt skips."""

    def __init__(self, tokens, skipped):
        self.tokens, self.states, self.skipped, self.sent = [], [], skipped, len(tokens)
        self.extend(tokens)

    def extend(self, tokens):
        for token in tokens:
            self.states.append(state_after(self.states[-1] if self.states else 0, token))
            self.tokens.append(token)


class ToyDevice:
    vocab_size = VOCABULARY

    def __init__(self, reqs, text_of, cost, lag, most_rows):
        self.lag, self.most_rows, self.masked_widths = lag, most_rows, {}
        self._reqs, self._text_of, self.cost, self.clock = reqs, text_of, cost, 1.0
        self.table = np.zeros((LANES, MAX_CONTEXT + m.MAX_PATH), np.int32)
        self._positions, self._states = np.full((2, len(reqs.kv.table)), -1)
        self.unborrowed = np.arange(1, len(reqs.kv.table))
        self.unread, self.ranked, self._last_tokens = collections.deque(), [], None
        self.work, self.seen = [], collections.Counter()
        self.queued_step_s = cost.time([0], [0])
        self.stall_s = self.mask_s = 0.0  # that each step, or each masked one, takes longer

    def now(self):
        return self.clock

    def free_slots(self):
        return self._reqs.kv.spare + len(self.unborrowed)

    def borrow(self, count):
        assert count <= self.free_slots()
        slots, self.unborrowed = np.split(self.unborrowed, [max(0, count - self._reqs.kv.spare)])
        self._reqs.kv.add_spare(slots.copy())

    def give_back(self):
        """The server's own users then write over those slots."""
        slots = self._reqs.kv.remove_spare()
        self._positions[slots], self.unborrowed = -1, np.concatenate((self.unborrowed, slots))

    def load(self, steps):
        self._last_step = steps[-1]
        self.seen.update(passes=1)

    def launch(self, step):
        self.clock += step_s(self.cost, step) + self.stall_s + self.mask_s * bool(step.seen.size)
        self.compute(step)

    def compute(self, step):
        assert 0 < len(step.tokens) <= self.most_rows
        self._begin(step)
        tokens, passed = step.tokens.copy(), step.sources >= 0
        if passed.any():
            tokens[passed] = self._last_tokens.take(step.sources[passed])
        read = {row: self._read_by(step, row) for row in step.slots.nonzero()[0]}
        for row, slots in read.items():
            assert (slots[-1], len(slots)) == (step.slots[row], step.lengths[row])
            self._write(slots[-2:], tokens[row], len(slots) - 1)
        for row, slots in read.items():
            self._check(entry := step.entries[row], slots)
            assert step.their_positions[row] == len(slots) - 1 + self._text_of(entry).skipped
        states = self._states[step.slots]
        self._last_tokens = RANKED[states]
        self.ranked.append((SCORES[states], self._last_tokens))
        if step is self._last_step:
            self._copy_out()
        self.seen.update(rows=len(tokens), passed=int(passed.sum()), masked=len(step.contexts) > 0)

    def _read_by(self, step, row):
        """The slots. Those that a mask hides must have been written too."""
        lane, (_, width, window) = self.table[step.lanes[row]], step.seen.shape
        if not width:
            return lane[: step.lengths[row]]
        assert len(step.contexts) <= self.masked_widths[width]
        end, own = step.contexts[row // width] + width, step.slots.reshape(-1, width)[row // width]
        last = lane[end - window : end]
        assert last[-width:].tolist() == own.tolist()
        assert (np.isin(last, own) | (self._positions[last] >= 0)).all()
        return np.concatenate((lane[: end - window], last[step.seen[divmod(row, width)]]))

    def prefill(self, task):
        self._begin(task)
        self.clock += self.cost.time(task.contexts, task.counts - 1)
        new = zip(task.tokens.tolist(), task.slots.tolist(), strict=True)
        for entry, lane, start, count in zip(*task[:4], strict=True):
            slots = self.table[lane, : start + count]
            for position, (token, slot) in enumerate(itertools.islice(new, count), start):
                assert slots[position] == slot
                self._write(slots[: position + 1], token, position)
            self._check(entry, slots)
        self.seen.update(prefills=1)

    def _copy_out(self):
        self.unread.append(self.ranked)
        self.ranked = []

    def read(self):
        if not self.unread:
            self._copy_out()
            self.seen.update(interrupted=1)
        return tuple(map(np.concatenate, zip(*self.unread.popleft(), strict=True)))

    def _begin(self, work):
        lanes, columns, slots = work.cells
        # A real device writes its cells in any order.
        assert len(set(zip(lanes.tolist(), columns.tolist(), strict=True))) == len(slots)
        own = work.slots[work.slots > 0] if len(getattr(work, "seen", ())) else work.slots
        assert len(set(own.tolist())) == len(own)
        assert (self._reqs.kv.holders[own] == 1).all()
        assert (work.tokens < VOCABULARY).all()
        self.table[lanes, columns] = slots
        self.work.append(work)

    def _write(self, slots, token, position):
        before = self._states[slots[-2]] if position else 0
        self._positions[slots[-1]], self._states[slots[-1]] = position, state_after(before, token)

    def _check(self, entry, slots):
        """A lane lists the text, and then a node's path."""
        positions, text = self._positions[slots], self._text_of(entry)
        assert positions.tolist() == list(range(len(slots)))
        assert self._reqs.kv.holders[slots].all()
        own = positions < (length := self._reqs["length"][entry])  # an ask may lie unread
        assert self._states[slots[own]].tolist() == [text.states[n] for n in positions[own]]
        nodes = self._reqs.nodes[entry, : self._reqs["size"][entry]]
        node, state = 0, text.states[length - 1]
        for slot in slots[~own]:
            [child] = (nodes["slot"] == slot).nonzero()[0]
            token = RANKED[state, child - nodes["child"][node]]
            assert nodes["parent"][child] == node
            assert nodes["token"][child] in (token, UNKNOWN)
            node, state = child, state_after(state, token)
            assert self._states[slot] == state
        self.seen.update(paths=int(node > 0))


class ToyDrafter:
    """It takes the turns of the real service. Its own `users` only decode."""

    def __init__(
        self,
        profile=QUICK,
        *,
        lag=0,
        most_rows=256,
        slots=4000,
        requests=16,
        prefills=None,
        **options,
    ):
        capacity, cost = Capacity(requests, MAX_CONTEXT, 0, 0, slots + 1), CostModel(profile)
        self.sessions = DraftSessions("toy", FINGERPRINT, capacity)
        self.reqs, self.targets, self.stats = self.sessions.reqs, {}, Stats()
        self.device = ToyDevice(self.reqs, self._text_of, cost, lag, most_rows)
        self.allowance = Allowance(Options(**options), 2 * lag, cost.time([0], [0]))
        self.scheduler = DraftScheduler(
            self.sessions, cost, self.allowance, self.device, self.stats, prefills
        )
        self.users, self.users_join, self.decoded = 0, True, None
        self.inbox = collections.deque()

    def _text_of(self, entry):
        return self.targets[self.sessions.session_of[entry].id].texts[self.reqs["id"][entry]]

    def turn(self, **news):
        """Gives the work that it did for targets."""
        device, drafts, done = self.device, self.scheduler, len(self.device.work)
        device.clock += 1e-6
        now, users = device.clock, self.users
        self.allowance.note_turn(now, users > 0, self.decoded, is_asked=drafts.is_asked, **news)
        if not ((drafts.is_unfinished and users and self.users_join) or drafts.leaves_unread):
            drafts.finish_pass()
            drafts.collect()
            self.deliver()
            drafts.choose(now, users if users and self.users_join else None)
            self.answer()
            if drafts.run():
                self.allowance.note_work(device.clock - now)
        elif not users:
            if drafts.interrupt():
                self.answer()
            device.clock += 0.001  # it naps
        self.decoded = users or None
        if users:
            drafts.note_users_step()
            step, seconds = drafts.ride(users) or (None, 0.0)
            device.clock += device.cost.time([0] * users, [0] * users) + seconds
            if step:
                assert users + len(step.tokens) <= device.most_rows
                device.compute(step)
                self.allowance.note_work(seconds)
        return device.work[done:]

    def deliver(self):
        self.scheduler.finish_pass()
        while self.inbox:
            self.scheduler.describe(self.device.clock)
            peer, data = self.inbox.popleft()
            self.sessions.receive(peer, codec.DRAFTER.decode(data), self.device.clock)
        share_prefixes(self.sessions)

    def answer(self):
        self.scheduler.describe(self.device.clock)
        for peer, reply in self.sessions.outgoing(self.device.clock):
            self.targets[peer].receive(codec.TARGET.decode(codec.encode(reply)))

    def run_all(self):
        """Gives the work that it took to meet every ask."""
        done = []
        for _ in range(20_000):
            done += self.turn()
            if not (self.scheduler.is_asked or self.scheduler.is_working):
                return done
        raise AssertionError("an ask is never met")

    def flush(self):
        self.sessions.drop_all("flush")
        self.scheduler.forget()
        self.device.unread.clear()
        self.device.ranked.clear()
        self.device.table[:, :512] = 0
        self.device.give_back()

    def steps(self, kind):
        return self.stats.counters["drafter_steps", kind]


class ToyTarget:
    """It writes its own asks, and checks that each tree has the model's own candidates."""

    def __init__(self, drafter, peer=0):
        self._drafter, self.peer, self._ids = drafter, peer, itertools.count()
        self.texts, self.trees = {}, {}  # by request. A tree has each path's confidence.
        self.limit, self.nodes = "", 0
        drafter.targets[peer] = self
        drafter.inbox.append((peer, codec.encode(m.Hello(peer, [m.VERSION], "t", FINGERPRINT))))
        drafter.deliver()

    @property
    def entries(self):
        """On the drafter, by request."""
        return self._drafter.sessions.sessions[self.peer].entries

    def send(self, **fields):
        """The drafter reads it in its next turn."""
        update = m.TreeUpdate(self.peer, self._drafter.device.clock, 600.0, **fields)
        self._drafter.inbox.append((self.peer, codec.encode(update)))

    def open(self, *texts, salt=0, skipped=0):
        opens = [m.Open(next(self._ids), len(text) + skipped, text, None, salt) for text in texts]
        self.texts |= {opened.req: Text(opened.tokens, skipped) for opened in opens}
        self.send(opens=opens)
        self._drafter.deliver()

    def ask(self, depth=4, floor=0.05, branch=True, outcomes=0, pending=None, due_s=0.0):
        """For all requests, with what their texts have gained. `pending` has a chain for each."""
        asks, tokens, chains = [], [], []
        for req in self.entries:
            text, chain = self.texts[req], (pending or {}).get(req, [])
            start, new = text.sent + text.skipped, text.tokens[text.sent :]
            asks.append((req, start, len(new), floor, depth, branch, outcomes, len(chain)))
            tokens, text.sent = tokens + new, len(text.tokens)
            chains += enumerate(chain)
            if new:
                self.trees.pop(req, None)
        self.send(
            due_s=due_s,
            asks=np.array(asks, m.ASK).tobytes(),
            tokens=np.array(tokens, m.TOKEN).tobytes(),
            pending=np.array([token for _, token in chains], m.TOKEN).tobytes(),
            pending_parents=np.array([parent for parent, _ in chains], m.PARENT).tobytes(),
        )

    def receive(self, message):
        if not isinstance(message, m.Trees):
            return
        trees, self.limit = np.frombuffer(message.trees, m.TREE), message.limit
        forest = Forest.read(trees["nodes"], message.parents, message.tokens, message.confidences)
        nodes = zip(*(column.tolist() for column in forest[1:]), strict=True)
        for req, length, count, _ in trees.tolist():
            text, tree = self.texts[req], {}
            paths, states = [()], [text.states[length - text.skipped - 1]]
            for parent, token, confidence in itertools.islice(nodes, count):
                assert abs(candidates_after(states[parent])[token] - confidence) < 1e-5
                paths.append((*paths[parent], token))
                states.append(state_after(states[parent], token))
                tree[paths[-1]] = confidence
            assert len(tree) == count
            if tree:
                self.trees[req], self.nodes = tree, self.nodes + count


def random_text(rng, length):
    return rng.choices(range(VOCABULARY), k=length)


def chunks_of(work):
    return [len(task.tokens) for task in work if isinstance(task, Prefill)]

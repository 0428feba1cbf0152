"""Targets and a drafter joined in memory, by a network that misbehaves as it is told."""

import collections
import dataclasses
import heapq
import itertools
import random

import numpy as np
from protocol.garbling import garble

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel, Profile
from sglang_spec.policy.drafter.allowance import Allowance
from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.draft_reqs import UNKNOWN
from sglang_spec.protocol.link import Link
from sglang_spec.protocol.remote_reqs import NO_LINK, REMOTE, RemoteReqs
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.protocol.slots import NO_SLOT
from sglang_spec.transport import codec
from sglang_spec.transport.over_grpc import protobuf

VOCAB = 4  # so small that drafts are often right
FINGERPRINT = [11, 22, 33]
LEASE_S = 3.0
TICK_S = 0.05
ENCODINGS = {"msgpack": codec, "protobuf": protobuf}


def hello(session=0, versions=(m.VERSION,), vocabulary=FINGERPRINT, tokenizer=None):
    return m.Hello(session, list(versions), "large", list(vocabulary), bool(tokenizer), tokenizer)


def make_sessions(requests=6, max_context=60, backlog=100, tokens=10_000, slots=2000):
    capacity = Capacity(requests, max_context, backlog, tokens, slots, step_s=0.01, prefill_s=0.001)
    return DraftSessions("small", FINGERPRINT, capacity)


def over_the_wire(message, encoding=codec):
    """Raises if the message is out of bounds."""
    if isinstance(message, m.ToDrafter):
        return encoding.DRAFTER.decode(encoding.TARGET.encode(message))
    return encoding.TARGET.decode(encoding.DRAFTER.encode(message))


def paths_in(forest):
    """A single tree as it travels, as the confidence of each path of tokens."""
    paths = [()]
    for parent, token in zip(forest.parents.tolist(), forest.tokens.tolist(), strict=True):
        paths.append((*paths[parent], token))
    assert len(set(paths)) == len(paths)
    return dict(zip(paths[1:], forest.confidences.tolist(), strict=True))


def candidates_after(text, position):
    """The drafter's model. Its confidences give away the text that it was shown."""
    first = (sum(text[-2:]) + position) % VOCAB
    return {first: 0.5 + hash((*text[-3:], position)) % 128 / 1024, (first + 1) % VOCAB: 0.25}


class Target:
    """A link and its table, driven as the planner drives them."""

    def __init__(self, first_session=1, capacity=8, vocab_size=VOCAB, **greeting):
        self.reqs = RemoteReqs(capacity, 1024, vocab_size)
        self.link = Link(1, self.reqs, hello(**greeting), itertools.count(first_session))

    def open(self, text, excerpt=None, sampling=None, salt=0):
        entry = self.reqs.add(np.array(text))
        self.link.open(entry, list(excerpt or text), sampling, salt)
        return entry

    def ask(self, entry, depth, floor=0.0, branch=False, outcomes=0, pending=(), parents=()):
        req, size = self.reqs.facts[entry], len(pending)
        req["depth"], req["is_done"], req["outcomes"] = depth, depth == 0, outcomes
        req["floor"], req["branch"], req["pending_count"] = floor, branch, size
        req["pending"][:size], req["pending_parents"][:size] = pending, parents
        req["asked_length"], req["is_unsent"] = req["length"], True

    def commit(self, entry, *tokens):
        self.reqs.append(entry, list(tokens))

    def close(self, entry):
        if self.is_open(entry):
            self.link.close(entry)
        self.reqs.remove(entry)

    def is_open(self, entry):
        return self.reqs["link"][entry] != NO_LINK

    def receive(self, message, now, promptly=True):
        self.link.receive(message, now, promptly=promptly)

    def tree(self, entry):
        """The confidence of each path of tokens that is on offer from the end of the text."""
        nodes, found = self.reqs.nodes[entry], {}
        unvisited = [((), nodes["child"][self.reqs["cursors"][entry, REMOTE]])]
        for before, node in unvisited:
            if node:
                token, confidence, child, sibling = nodes[node].item()
                assert (*before, token) not in found
                found[*before, token] = confidence
                unvisited += (before, sibling), ((*before, token), child)
        return found


class Device:
    """`kv` has the text that each slot was last computed from."""

    vocab_size = 2**18

    def __init__(self, reqs, model, lag, most_rows):
        self._reqs, self._model, self.lag, self.most_rows = reqs, model, lag, most_rows
        self.kv, self._lanes, self._results = {}, {}, collections.deque()
        self._last_tokens = self.last_step = None
        self.masked_widths = {}

    def now(self):
        return 1.0

    def free_slots(self):
        return self._reqs.kv.spare

    def borrow(self, count):
        assert count <= self._reqs.kv.spare

    def load(self, steps):
        assert len(steps) == 1

    def read(self):
        return self._results.popleft()

    def _write(self, cells):
        self._lanes.update({(lane, column): slot for lane, column, slot in cells.T.tolist()})

    def _compute(self, lane, position, token, slot):
        """As attention does, a token finds its text through the slots that its lane lists."""
        assert self._lanes[lane, position] == slot
        before = self.kv[self._lanes[lane, position - 1]] if position else ()
        assert len(before) == position
        self.kv[slot] = (*before, token)
        return self.kv[slot]

    def prefill(self, task):
        self._write(task.cells)
        new = zip(task.tokens.tolist(), task.slots.tolist(), strict=True)
        for lane, context, count in zip(task.lanes, task.contexts, task.counts, strict=True):
            for position in range(context, context + count):
                self._compute(lane, position, *next(new))

    def launch(self, step):
        self._write(step.cells)
        shape = len(step.tokens), m.POOL
        tokens, chances = np.zeros(shape, np.int64), np.full(shape, 1e-30)
        rows = step.lanes, step.lengths - 1, step.tokens, step.slots, step.sources
        for row, (lane, position, token, slot, source) in enumerate(np.transpose(rows).tolist()):
            token = token if source < 0 else int(self._last_tokens.flat[source])
            text = self._compute(lane, position, token, slot)
            found = self._model(text, int(step.their_positions[row]) + 1)
            others = [token for token in range(m.CANDIDATES) if token not in found]
            tokens[row, : m.CANDIDATES] = [*found, *others][: m.CANDIDATES]
            chances[row, : len(found)] = list(found.values())
            chances[row, m.CANDIDATES :] = (1 - sum(found.values())) / (m.POOL - m.CANDIDATES)
        self._last_tokens, self.last_step = tokens, step
        self._results.append(((np.log(chances) / m.SHARPNESS).astype(np.float32), tokens))


class Drafter:
    """Sessions and their scheduler. With `lag`, a step is laid out before the last has ended."""

    def __init__(self, rows=16, sessions=None, model=candidates_after, lag=0, **capacity):
        self.sessions = sessions or make_sessions(**capacity)
        self.reqs = self.sessions.reqs
        self.reqs.kv.add_spare(np.arange(1, self.sessions.capacity.slots))
        self.device = Device(self.reqs, model, lag, rows)
        cost = CostModel(Profile(1, {}, [1, 64], [0.01, 0.02], 0.0, 0.0, 0.0))
        allowance = Allowance(Options(), 0, 0.01)
        self._scheduler = DraftScheduler(self.sessions, cost, allowance, self.device, Stats())

    @property
    def slots_in_use(self):
        return self.sessions.capacity.slots - 1 - self.reqs.kv.spare

    def step(self, now):
        """One turn of the scheduler. Returns whether there is more to do."""
        self._scheduler.collect()
        self._scheduler.choose(now, None)
        self._scheduler.run()
        return self._scheduler.is_asked or self._scheduler.is_working

    def finish(self, now):
        assert not all(self.step(now) for _ in range(2000))

    def settle(self, now):
        self.sessions.expire(now)
        return self.sessions.outgoing(now)

    def text(self, entry):
        return tuple(self.reqs.texts[entry, : self.reqs["length"][entry]].tolist())

    def nodes(self, entry):
        """Each one's path of tokens, and its slot."""
        nodes, paths = self.reqs.nodes[entry, 1 : self.reqs["size"][entry]], [()]
        for parent, token in nodes[["parent", "token"]].tolist():
            paths.append((*paths[parent], token))
        return list(zip(paths[1:], nodes["slot"].tolist(), strict=True))

    def check_slots(self):
        """Every slot is spare or has one owner, and then holds the KV of the text up to that."""
        reqs, kv, owned = self.reqs, self.device.kv, []
        for entry in self.sessions.session_of:
            text = tuple(token * (token < Device.vocab_size) for token in self.text(entry))
            slots, nodes = reqs.slots[entry, : reqs["cached"][entry]].tolist(), self.nodes(entry)
            assert [kv[slot] for slot in slots] == [text[: i + 1] for i in range(len(slots))]
            assert bool(nodes) == (len(slots) == len(text))
            for path, slot in nodes:
                if slot != NO_SLOT:
                    assert UNKNOWN in path or kv[slot] == text + path
                    slots.append(slot)
            owned += slots
        assert sorted(owned) == (1 + reqs.kv.holders[1:].nonzero()[0]).tolist()
        assert len(owned) == reqs.kv.holders[1:].sum() == self.slots_in_use


class BusyTarget(Target):
    """Takes, continues and finishes requests at random. `texts` has each one's, by entry."""

    def __init__(self, rng, opened):
        super().__init__(rng.getrandbits(62))
        self.texts, self._rng, self._opened = {}, rng, opened

    def play(self, busy):
        rng = self._rng
        if busy and len(self.texts) < 3:
            text = rng.choices(range(VOCAB), k=rng.randint(3, 40))
            self.texts[self.reqs.add(np.array(text))] = text
        for entry in list(self.texts):
            if busy and rng.random() < 0.03:
                self.finish(entry)
            elif not self.is_open(entry) and self.link.accepts_more:
                self._hand_over(entry)
            elif busy and rng.random() < 0.4:
                self._decode(entry)

    def finish(self, entry):
        del self.texts[entry]
        self.close(entry)

    def _hand_over(self, entry):
        text = self.texts[entry]
        excerpt = list(text) if len(text) < 30 else text[:5] + text[-20:]
        self.link.open(entry, excerpt, None, len(self._opened))
        self._opened.append((text, excerpt, len(text)))
        self.ask(entry, 3)

    def _decode(self, entry):
        rng, text = self._rng, self.texts[entry]
        for _ in range(rng.randint(1, 3)):
            likely = next(iter(candidates_after(text, len(text))))
            text.append(likely if rng.random() < 0.7 else rng.randrange(VOCAB))
            self.commit(entry, text[-1])
        if self.is_open(entry):
            wanted = rng.randint(1, 4), rng.random() / 4, rng.random() < 0.5, rng.choice([0, 3])
            pending = rng.choices(range(VOCAB), k=2 if wanted[-1] else 0)
            self.ask(entry, *wanted, pending, range(len(pending)))


@dataclasses.dataclass(frozen=True)
class Faults:
    """Chances: the first three and the lies for each message, the rest for each tick."""

    loss: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    lies_to_target: float = 0.0
    lies_to_drafter: float = 0.0
    drafter_restart: float = 0.0
    target_restart: float = 0.0
    partition: float = 0.0


class World:
    """Each of its two targets has an encoding of its own."""

    def __init__(self, seed, faults=Faults(), lag=0):
        self.faults, self.now, self._lag = faults, 1.0, lag
        self.opened = []  # by salt: the target's text, the excerpt sent, and the length then
        self._rng, self._order = random.Random(seed), itertools.count()
        self.drafter, self.targets = Drafter(lag=lag), [self._target(), self._target()]
        self._encodings = self._rng.sample(list(ENCODINGS.values()), 2)
        self._in_flight, self._cut_until = [], 0.0

    def _target(self):
        return BusyTarget(self._rng, self.opened)

    def tick(self, busy=True):
        self.now += TICK_S
        self._upset()
        while self._in_flight and self._in_flight[0][0] <= self.now:
            _, _, peer, message = heapq.heappop(self._in_flight)
            if isinstance(message, m.ToDrafter):
                self.drafter.sessions.receive(peer, message, self.now)
            else:
                self.targets[peer].link.receive(message, self.now, promptly=True)
        for peer, message in self.drafter.settle(self.now):
            self._send(peer, message, self.faults.lies_to_target)
        self.drafter.step(self.now)
        for peer, target in enumerate(self.targets):
            target.play(busy)
            if message := target.link.outgoing(self.now, LEASE_S):
                self._send(peer, message, self.faults.lies_to_drafter)

    def run(self, seconds, busy=True):
        for _ in range(round(seconds / TICK_S)):
            self.tick(busy)

    def _upset(self):
        rng, faults = self._rng, self.faults
        if rng.random() < faults.drafter_restart:
            self.drafter = Drafter(lag=self._lag)
        if rng.random() < faults.target_restart:
            peer = rng.randrange(2)
            self.targets[peer] = self._target()
        if rng.random() < faults.partition:
            self._cut_until = self.now + rng.uniform(0, 1.5 * LEASE_S)

    def _send(self, peer, message, lies):
        rng, faults, encoding = self._rng, self.faults, self._encodings[peer]
        message = over_the_wire(message, encoding)
        if rng.random() < lies:
            try:
                message = over_the_wire(garble(rng, message), encoding)
            except codec.MalformedError:
                return
        if rng.random() < faults.loss or self.now < self._cut_until:
            return
        for _ in range(1 + (rng.random() < faults.repeat)):
            delay = rng.expovariate(2) if rng.random() < faults.delay else 0
            heapq.heappush(self._in_flight, (self.now + delay, next(self._order), peer, message))

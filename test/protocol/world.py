"""Targets and a drafter joined in memory, by a network that misbehaves as it is told."""

import dataclasses
import heapq
import itertools
import random

import numpy as np
from protocol.garbling import garble

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel, Profile
from sglang_spec.policy.drafter.passes import CANDIDATES, PassResult
from sglang_spec.policy.drafter.scheduler import Device, DraftScheduler, Prefill
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.draft_reqs import NO_SLOT
from sglang_spec.protocol.link import Link
from sglang_spec.protocol.remote_reqs import NO_LINK, RemoteReqs
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.transport import codec
from sglang_spec.transport.over_grpc import protobuf

VOCAB = 4  # so small that drafts are often right
FINGERPRINT = [11, 22, 33]
LEASE_S = 3.0
TICK_S = 0.05
ENCODINGS = {"msgpack": codec, "protobuf": protobuf}


def hello(session=0, versions=m.VERSIONS, vocabulary=FINGERPRINT, tokenizer=None):
    return m.Hello(session, list(versions), "large", list(vocabulary), bool(tokenizer), tokenizer)


def make_sessions(requests=6, max_context=60, backlog=100, tokens=10_000):
    capacity = Capacity(requests, max_context, backlog, tokens, step_s=0.01, prefill_s=0.001)
    return DraftSessions("small", FINGERPRINT, capacity)


def over_the_wire(message, encoding=codec):
    """Raises if the message is out of bounds."""
    if isinstance(message, m.ToDrafter):
        return encoding.DRAFTER.decode(encoding.TARGET.encode(message))
    return encoding.TARGET.decode(encoding.DRAFTER.encode(message))


def paths_in(forest, owner, among=None):
    """A request's tree, as the confidence of each path of tokens. Parents come first."""
    paths, found = {-1: ()}, {}
    for node in (forest.owner == owner).nonzero()[0].tolist():
        paths[node] = (*paths[int(forest.parent[node])], int(forest.token[node]))
        assert paths[node] not in found
        if among is None or among[node]:
            found[paths[node]] = float(forest.confidence[node])
    return found


def candidates_after(text, position):
    """The drafter's model. Its confidences give away the text that it was shown."""
    first = (sum(text[-2:]) + position) % VOCAB
    return {first: 0.5 + hash((*text[-3:], position)) % 128 / 1024, (first + 1) % VOCAB: 0.25}


class Target:
    """A link and its table, driven as the dispatcher drives them."""

    def __init__(self, first_session=1, capacity=8, vocab_size=VOCAB, **greeting):
        self.reqs = RemoteReqs(capacity, 1024, vocab_size)
        self.link = Link(0, self.reqs, hello(**greeting), itertools.count(first_session))

    def open(self, text, excerpt=None, sampling=None, salt=0):
        row = self.reqs.add(np.array(text))
        self.link.open(row, list(excerpt or text), sampling, salt)
        return row

    def ask(self, row, depth, floor=0.0, branch=False, outcomes=0, pending=(), parents=()):
        reqs, size = self.reqs, len(pending)
        reqs.depth[row], reqs.done[row], reqs.outcomes[row] = depth, depth == 0, outcomes
        reqs.floor[row], reqs.branch[row], reqs.pending_count[row] = floor, branch, size
        reqs.pending[row, :size], reqs.pending_parents[row, :size] = pending, parents
        reqs.asked_length[row], reqs.unsent[row] = reqs.length[row], True

    def commit(self, row, *tokens):
        self.reqs.append(np.array([row]), np.array([len(tokens)]), np.array(tokens))

    def close(self, row):
        if self.is_open(row):
            self.link.close(row)
        self.reqs.remove(row)

    def is_open(self, row):
        return self.reqs.link[row] != NO_LINK

    def receive(self, message, now, promptly=True):
        self.link.receive(message, now, promptly=promptly)
        self.reqs.merge()

    def tree(self, row):
        return paths_in(self.reqs.drafts(np.array([row])), 0)


class Drafter:
    """Sessions and their scheduler. `kv` has the text that each slot in use was computed from."""

    def __init__(self, rows=8, sessions=None, model=candidates_after, **capacity):
        self.sessions, self._model = sessions or make_sessions(**capacity), model
        self.kv, self._slots = {}, itertools.count(1)
        self.reqs = self.sessions.reqs
        cost = CostModel(Profile(1, {}, [1, 64], [0.01, 0.02], 0.0, 0.0, 0.0))
        device = Device(most_steps=1, most_requests=rows, most_rows=2 * rows, trees=True)
        self._scheduler = DraftScheduler(self.sessions, cost, TenantBudget(Options(), 0), device)

    def plan(self, now):
        self._scheduler.refresh()
        return self._scheduler.plan(10_000, self._take, None, now)

    def step(self, now):
        """Returns whether there was anything to compute."""
        if work := self.plan(now):
            compute = self._prefill if isinstance(work.task, Prefill) else self._draft
            self._scheduler.finish(work, compute(work.task), work.predicted_s, now)
        return bool(work)

    def settle(self, now):
        self.sessions.expire(now)
        self._scheduler.refresh()
        self.free()
        return self.sessions.outgoing(now)

    def free(self):
        while self.reqs.released:
            for slot in self.reqs.released.pop().tolist():
                del self.kv[slot]  # raises if it is freed twice

    def text(self, row):
        return tuple(self.reqs.at(row, np.arange(self.reqs.length[row])).tolist())

    def check_slots(self):
        """Every slot has one owner, and holds the KV of the text that leads to that owner."""
        self.free()
        reqs, owned = self.reqs, []
        for row in self.sessions.session_of:
            text, slots = self.text(row), reqs.slots[row, : reqs.cached[row]].tolist()
            assert [self.kv[slot] for slot in slots] == [text[: i + 1] for i in range(len(slots))]
            tree = paths_in(reqs.forest, row)
            assert bool(tree) == (len(slots) == len(text))
            for path, slot in zip(tree, reqs.node_slots[reqs.forest.owner == row], strict=True):
                if slot != NO_SLOT:
                    assert self.kv[slot] == text + path
                    slots.append(slot)
            owned += slots
        assert sorted(owned) == sorted(self.kv)

    def _take(self, count):
        return np.fromiter(self._slots, np.int64, count)

    def _cached_text(self, row, context):
        return self.kv[self.reqs.slots[row, context - 1]] if context else ()

    def _prefill(self, task):
        new = zip(task.tokens.tolist(), task.slots.tolist(), strict=True)
        for row, context, count in zip(task.rows, task.contexts, task.counts, strict=True):
            text = self._cached_text(row, context)
            for token, slot in itertools.islice(new, count):
                text = self.kv[slot] = (*text, token)

    def _draft(self, task):
        """As attention does, a node finds its text through the slots that its mask shows."""
        shape = (*task.tokens.shape, CANDIDATES)
        tokens, confidences = np.zeros(shape, int), np.zeros(shape)
        for i, node in np.argwhere(task.nodes >= 0):
            *above, slot = task.slots[i, task.seen[i, node]].tolist()
            text = self._cached_text(task.rows[i], task.contexts[i])
            text += (*(self.kv[s][-1] for s in above), int(task.tokens[i, node]))
            assert task.positions[i, node] == len(text) - 1
            self.kv[slot] = text
            found = self._model(text, len(text) + int(task.offsets[i]))
            tokens[i, node, : len(found)] = list(found)
            confidences[i, node, : len(found)] = list(found.values())
        return PassResult(tokens, confidences)


class BusyTarget(Target):
    """Takes, continues and finishes requests at random. `texts` has each one's, by row."""

    def __init__(self, rng, opened, versions):
        super().__init__(rng.getrandbits(62), versions=versions)
        self.texts, self._rng, self._opened = {}, rng, opened

    def play(self, busy):
        rng = self._rng
        if busy and len(self.texts) < 3:
            text = rng.choices(range(VOCAB), k=rng.randint(3, 40))
            self.texts[self.reqs.add(np.array(text))] = text
        for row in list(self.texts):
            if busy and rng.random() < 0.03:
                self.finish(row)
            elif not self.is_open(row) and self.link.accepts_more:
                self._hand_over(row)
            elif busy and rng.random() < 0.4:
                self._decode(row)

    def finish(self, row):
        del self.texts[row]
        self.close(row)

    def _hand_over(self, row):
        text = self.texts[row]
        excerpt = list(text) if len(text) < 30 else text[:5] + text[-20:]
        self.link.open(row, excerpt, None, len(self._opened))
        self._opened.append((text, excerpt, len(text)))
        self.ask(row, 3)

    def _decode(self, row):
        rng, text = self._rng, self.texts[row]
        for _ in range(rng.randint(1, 3)):
            likely = next(iter(candidates_after(text, len(text))))
            text.append(likely if rng.random() < 0.7 else rng.randrange(VOCAB))
            self.commit(row, text[-1])
        if self.is_open(row):
            wanted = rng.randint(1, 4), rng.random() / 4, rng.random() < 0.5, rng.choice([0, 3])
            pending = rng.choices(range(VOCAB), k=2 if wanted[-1] else 0)
            self.ask(row, *wanted, pending, range(len(pending)))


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
    """Each of its two targets speaks one of `versions`, in an encoding of its own."""

    def __init__(self, seed, faults=Faults(), versions=(2, 2)):
        self.faults, self.now, self._versions = faults, 1.0, versions
        self.opened = []  # by salt: the target's text, the excerpt sent, and the length then
        self._rng, self._order = random.Random(seed), itertools.count()
        self.drafter, self.targets = Drafter(), [self._target(0), self._target(1)]
        self._encodings = self._rng.sample(list(ENCODINGS.values()), 2)
        self._in_flight, self._cut_until = [], 0.0

    def _target(self, peer):
        return BusyTarget(self._rng, self.opened, [self._versions[peer]])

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
            target.reqs.merge()
            target.play(busy)
            if message := target.link.outgoing(self.now, LEASE_S):
                self._send(peer, message, self.faults.lies_to_drafter)

    def run(self, seconds, busy=True):
        for _ in range(round(seconds / TICK_S)):
            self.tick(busy)

    def _upset(self):
        rng, faults = self._rng, self.faults
        if rng.random() < faults.drafter_restart:
            self.drafter = Drafter()
        if rng.random() < faults.target_restart:
            peer = rng.randrange(2)
            self.targets[peer] = self._target(peer)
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

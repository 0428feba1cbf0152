"""The real sessions, scheduler and beam around a toy model, on a simulated clock.

The model's logits depend on exactly the tokens, each with its position, whose KV slots a row sees.
So a wrong mask, slot or position gives other drafts than `logits_after` does.
"""

import numpy as np
import torch

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, CostModel, Profile
from sglang_spec.policy.drafter.passes import DraftPass
from sglang_spec.policy.drafter.scheduler import Device, DraftScheduler
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.draft_reqs import NO_SLOT
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.transport import codec
from sglang_spec.verify.beam import Beam

VOCABULARY, MAX_CONTEXT, FINGERPRINT = 16, 4096, [1]
_RANDOM = np.random.default_rng(0)
LOGITS = 2 * _RANDOM.standard_normal((10007, VOCABULARY), np.float32)  # by state
_KEYS = _RANDOM.integers(1, len(LOGITS), (VOCABULARY, 2 * MAX_CONTEXT))  # by token and position
GPU = Device(most_steps=8, most_requests=256, most_rows=512, trees=True)
CPU, CHAINS = GPU._replace(most_steps=1), GPU._replace(trees=False)


def flat_until(rows, step_s, row_s):
    """A step takes `step_s` for up to so many rows, and `row_s` for each further one."""
    seconds = [step_s, step_s, step_s + 4096 * row_s]
    return Profile(FORMAT_VERSION, {}, [1, rows, rows + 4096], seconds, 0.0, 0.0, 0.0)


QUICK = flat_until(256, 0.001, 4e-6)


def state_of(text):
    return _KEYS[text, np.arange(len(text))].sum() % len(LOGITS)


def logits_after(text):
    return torch.from_numpy(LOGITS[state_of(text)][None])


class ToyModel:
    """With its pool of KV slots, which refuses to give or to free one twice."""

    def __init__(self, slots, trees):
        self.kv, self.references = np.zeros((2, slots + 1), np.int64)
        self._trees = trees

    @property
    def free(self):
        return int((self.references[1:] == 0).sum())

    def take(self, count):
        slots = (self.references[1:] == 0).nonzero()[0][:count] + 1
        assert len(slots) == count
        self.references[slots], self.kv[slots] = 1, -1
        return slots

    def release(self, parts):
        while parts:
            np.subtract.at(self.references, parts.pop(), 1)
        assert self.references.min() >= 0

    def write(self, slots, tokens, positions):
        assert (self.references[slots] == 1).all()
        assert (self.kv[slots] == -1).all()
        self.kv[slots] = _KEYS[tokens, positions]

    def prefill(self, task):
        spans = zip(task.contexts, task.contexts + task.counts, strict=True)
        self.write(task.slots, task.tokens, np.concatenate([np.arange(*span) for span in spans]))

    def step(self, reqs, beam):
        """The logits of the beam's next step."""
        plan, step = beam.plan, beam.next_step()
        seen, positions, slots = step.seen.numpy(), step.positions.numpy(), step.slots.numpy()
        real = np.arange(seen.shape[1]) < step.counts[:, None]
        window, used = plan.slots[:, : seen.shape[2]], slots != NO_SLOT
        if not self._trees:  # an ordinary decode step, which sees every slot
            assert real.shape[1] == 1
            assert real.all()
            seen = (window != NO_SLOT)[:, None]
            positions = plan.contexts + seen.sum((1, 2)) - 1
        self.write(slots[used], step.tokens.numpy()[used], positions[used])
        longest = plan.contexts.max()
        texts = self.kv[reqs.slots[plan.rows, :longest]]
        states = (texts * (np.arange(longest) < plan.contexts[:, None])).sum(1, keepdims=True)
        states = states + (seen * self.kv[window][:, None]).sum(2)
        return torch.from_numpy(LOGITS[states[real] % len(LOGITS)])


class ToyDrafter:
    def __init__(self, device=GPU, profile=QUICK, widths=(), slots=4000, requests=16, **options):
        self.sessions = DraftSessions("toy", FINGERPRINT, Capacity(requests, MAX_CONTEXT, 0, 0))
        self.reqs, self.budget = self.sessions.reqs, TenantBudget(Options(**options), lag=0)
        cost, self.cost = CostModel(profile, widths), CostModel(profile, widths)
        self.scheduler = DraftScheduler(self.sessions, cost, self.budget, device)
        self.model, self.now = ToyModel(slots, device.trees), 1.0

    def receive(self, peer, data):
        self.scheduler.describe(self.model.free, self.now)
        self.sessions.receive(peer, codec.decode_to_drafter(data), self.now)
        if self.sessions.new_rows:
            np.add.at(self.model.references, self.scheduler.share_prefixes(), 1)
        self.refresh()

    def refresh(self):
        self.scheduler.refresh()
        self.model.release(self.reqs.released)

    def outgoing(self):
        self.scheduler.describe(self.model.free, self.now)
        return [(peer, codec.encode(reply)) for peer, reply in self.sessions.outgoing(self.now)]

    def plan(self, joinable=None):
        if not self.scheduler.has_work:
            return None
        return self.scheduler.plan(self.model.free, self.model.take, joinable, self.now)

    def compute(self, task, steps=None):
        """Gives a pass's result, unless it is to stop after some of its `steps`."""
        if not isinstance(task, DraftPass):
            return self.model.prefill(task)
        beam = Beam(task, "cpu", VOCABULARY)
        while not beam.is_finished and beam.step != steps:
            beam.advance(self.model.step(self.reqs, beam))
        return beam.unpack(beam.packed()) if beam.is_finished else None

    def run(self, work):
        """Work that has steps of its own. Gives the time that it took."""
        seconds = work.predicted_s * getattr(work.task, "steps", 1)
        result, self.now = self.compute(work.task), self.now + seconds
        self.scheduler.finish(work, result, seconds, self.now)
        self.refresh()
        return seconds

    def run_all(self):
        """Gives the work that it took to meet every ask."""
        done = []
        while work := self.plan():
            self.run(work)
            done.append(work)
            assert len(done) < 1000, "an ask is never met"
        return done


class ToyTarget:
    """It writes its own asks, and knows its requests' texts."""

    def __init__(self, drafter, peer=0):
        self._drafter, self.peer, self.texts, self._sent = drafter, peer, {}, {}
        self._opened = 0
        drafter.receive(peer, codec.encode(m.Hello(peer, [2], "target", FINGERPRINT)))

    @property
    def rows(self):
        """On the drafter, by request."""
        return self._drafter.sessions.sessions[self.peer].rows

    def send(self, **fields):
        update = m.TreeUpdate(self.peer, self._drafter.now, 600.0, **fields)
        self._drafter.receive(self.peer, codec.encode(update))

    def open(self, *texts, sampling=None, salt=0):
        opens = [
            m.Open(req, len(text), text, sampling, salt)
            for req, text in enumerate(texts, self._opened)
        ]
        for opened in opens:
            self.texts[opened.req], self._sent[opened.req] = list(opened.tokens), opened.length
        self._opened += len(opens)
        self.send(opens=opens)

    def ask(self, depth=4, floor=0.05, branch=True, outcomes=0, pending=None, due_s=0.0):
        """For all requests, with what their texts have gained. `pending` has a chain for each."""
        asks, tokens, chains = [], [], []
        for req in self.rows:
            start, chain = self._sent[req], (pending or {}).get(req, [])
            new, self._sent[req] = self.texts[req][start:], len(self.texts[req])
            asks.append((req, start, len(new), floor, depth, branch, outcomes, len(chain)))
            tokens += new
            chains += enumerate(chain)
        self.send(
            due_s=due_s,
            asks=np.array(asks, m.ASK).tobytes(),
            tokens=np.array(tokens, m.TOKEN).tobytes(),
            pending=np.array([token for _, token in chains], m.TOKEN).tobytes(),
            pending_parents=np.array([parent for parent, _ in chains], m.PARENT).tobytes(),
        )


def random_text(rng, length):
    return rng.choices(range(VOCABULARY), k=length)


def paths_of(forest):
    """The tokens from the text to each node."""
    paths = []
    for parent, token in zip(forest.parent.tolist(), forest.token.tolist(), strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths

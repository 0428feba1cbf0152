"""The host's work in a round, in calls of Python and C functions. It must not grow with the batch.

The real controller talks through the codec to the real sessions, scheduler and beam. Only the
models and the clock are made up, and their calls are not counted.
"""

import collections
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from policy.drafter import toy
from policy.drafter.toy import ToyDrafter, flat_until, random_text

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.controller import Controller
from sglang_spec.policy.target.dispatch import Dispatcher
from sglang_spec.policy.target.pool import Pool
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.policy.target.round import Outcome
from sglang_spec.protocol.messages import MAX_COUNT, VERSIONS, Hello
from sglang_spec.transport import codec

BATCHES, WARM_ROUNDS, ROUNDS = (1, 64, 256), 5, 5
# For the busiest round, with some 30% of room. "target" includes "gap". A round of the mode `auto`
# is one of these two, which differ in whether the gap waits for drafts and then chooses again.
CEILINGS = {
    "parallel": {"gap": 365, "target": 1700, "drafter": 2950},
    "ordinary": {"gap": 1700, "target": 2400, "drafter": 3700},
}
GROWTH = 1.5  # a larger batch takes a few more branches, and may take one more draft step
TESTS = str(Path(__file__).parents[1])
# The target mostly agrees with the drafter.
PICKS = (toy.LOGITS + np.random.default_rng(1).normal(0, 0.7, toy.LOGITS.shape)).argmax(1)


class Calls:
    """Each call counts for the innermost of the `counted` functions that it is made in."""

    def __init__(self):
        self.counts, self._part = collections.Counter(), None

    def counted(self, part, function):
        def wrapper(*args, **keywords):
            outer, self._part = self._part, part
            try:
                return function(*args, **keywords)
            finally:
                self._part = outer

        return wrapper

    def note(self, frame, event, _argument):
        if event in ("call", "c_call") and not frame.f_code.co_filename.startswith(TESTS):
            self.counts[self._part] += 1


class Network:
    """With no delay. The drafter catches up with the target's clock when the target listens."""

    def __init__(self, pool, drafter):
        self._pool, self._drafter, self.time = pool, drafter, drafter.now
        self._sent, self._replies = collections.deque(), collections.deque()
        pool.add("drafter")

    def now(self):
        return self.time

    def send(self, next_step_s=None, due_s=0.0):
        self.time += 1e-6
        for _, message in self._pool.outgoing(self.time, next_step_s, due_s):
            self._sent.append((self.time, codec.encode(message)))

    def receive(self, timeout_s=0.0, *, promptly=True):
        deadline = self.time + timeout_s + 1e-6
        while (timeout_s == 0 or not self._replies) and self.drafters_turn(deadline):
            pass
        self.time = min(deadline, max(self.time, self._replies[0][0] if self._replies else np.inf))
        while self._replies and self._replies[0][0] <= self.time:
            message = codec.decode_to_target(self._replies.popleft()[1])
            self._pool.receive("drafter", message, self.time, promptly=promptly)
        self._pool.requests.merge()

    def drafters_turn(self, deadline):
        drafter = self._drafter
        if drafter.now > deadline or not (self._sent or drafter.scheduler.has_work):
            return False
        if not drafter.scheduler.has_work:
            drafter.now = max(drafter.now, self._sent[0][0])
        drafter.budget.note_turn(drafter.now, False, None)
        while self._sent and self._sent[0][0] <= drafter.now:
            drafter.receive(0, self._sent.popleft()[1])
        if work := drafter.plan():
            drafter.run(work)
        self._replies += [(drafter.now, data) for _, data in drafter.outgoing()]
        return True


class Pair:
    """A target and a drafter whose steps have room for drafts at every batch."""

    def __init__(self, batch, mode):
        self.calls, rng = Calls(), random.Random(0)
        device = toy.GPU._replace(most_rows=4 * batch)
        drafter = ToyDrafter(device, flat_until(1024, 0.002, 1e-6), slots=50_000, requests=256)
        table = RequestTable(batch, toy.VOCABULARY)
        pool = Pool(table, Hello(0, list(VERSIONS), "target", toy.FINGERPRINT), seed=0)
        self.network, self.cost = Network(pool, drafter), CostModel(flat_until(2048, 0.02, 1e-5))
        options, dispatcher = Options(mode=mode), Dispatcher(pool, (), Stats())
        self.controller = Controller(
            options, CostModel(self.cost.profile), dispatcher, self.network
        )
        self._texts = [random_text(rng, 30) for _ in range(batch)]
        self._rows = np.array(
            [table.admit(TargetReq(np.array(t), 30, MAX_COUNT)) for t in self._texts]
        )
        self._plan, self._ends_at = None, 0.0
        self._outcome = Outcome(np.zeros((batch, 1), int), np.zeros(batch, int), 0.0, 0.0)
        for part, owner, names in (
            ("target", self, ["round"]),
            ("gap", self, ["_gap"]),
            ("drafter", self.network, ["drafters_turn"]),
            (None, self, ["_verify"]),
            (None, drafter.model, ["step", "prefill", "take", "release"]),
        ):
            for name in names:
                setattr(owner, name, self.calls.counted(part, getattr(owner, name)))

    def round(self):
        """In the order of the worker's."""
        controller, network = self.controller, self.network
        network.receive(promptly=False)
        network.send()
        round_ = controller.begin(self._rows, np.full(len(self._rows), MAX_COUNT))
        controller.is_worth_a_gap(round_, self._ends_at)
        network.time = max(network.time, self._ends_at)
        plan = controller.ask_during(self._gap(round_))
        if self._plan:
            controller.account(self._plan, self._outcome)
        self._plan, self._outcome = plan, self._verify(plan)
        self._ends_at = network.time + self._outcome.step_s

    def _gap(self, round_):
        self.controller.commit(self._rows, self._outcome.tokens, self._outcome.counts)
        self.network.receive(promptly=False)
        return self.controller.choose(round_)

    def _verify(self, plan):
        tokens = np.zeros((len(self._rows), plan.round.options.num_draft_tokens), int)
        counts, trees = np.zeros_like(self._rows), plan.trees
        for n, (text, size) in enumerate(zip(self._texts, plan.verified, strict=True)):
            rows = {(trees.parents[n, i], trees.tokens[n, i]): i + 1 for i in range(size)}
            row = 0
            while row is not None:
                text.append(PICKS[toy.state_of(text)])
                tokens[n, counts[n]], row = text[-1], rows.get((row, text[-1]))
                counts[n] += 1
        return Outcome(tokens, counts, self.cost.time(plan.round.contexts, plan.verified), 1e-4)


def most_calls_in_a_round(batch, mode):
    pair, most = Pair(batch, mode), collections.Counter()
    for _ in range(WARM_ROUNDS):
        pair.round()
    counters, counts = pair.controller.stats.counters, pair.calls.counts
    counters.clear()
    for _ in range(ROUNDS):
        counts.clear()
        sys.setprofile(pair.calls.note)
        try:
            pair.round()
        finally:
            sys.setprofile(None)
        most |= counts + collections.Counter(target=counts["gap"])
    accepted = sum(counters["source_tokens", name, "accepted"] for name in ("remote", "both"))
    assert accepted > 0.5 * batch * ROUNDS, "rounds with few drafts would show nothing"
    return most


@pytest.mark.parametrize("mode", CEILINGS)
def test_the_calls_of_a_round_hardly_grow_with_the_batch(mode):
    measured = [most_calls_in_a_round(batch, mode) for batch in BATCHES]
    for part, ceiling in CEILINGS[mode].items():
        one, many, most = counts = [calls[part] for calls in measured]
        assert 0 < max(counts) < ceiling, (part, counts)
        assert many < GROWTH * one, (part, counts)
        assert most < 1.1 * many, (part, counts)

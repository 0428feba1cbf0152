"""Which turns of its users' loop a drafter looks at. Each look takes some of their time."""

from types import SimpleNamespace
from unittest import mock

import pytest

from sglang_spec.config.options import Options
from sglang_spec.policy.drafter.allowance import QUIET_TURNS, Allowance
from sglang_spec.srt.drafter import service

STEP_S = 0.001


class Loop(service.DraftService):
    """Its users' steps are quick, and its one ask never gets any work."""

    def __init__(self):
        self.now, self.looks, self.batch = 1.0, 0, SimpleNamespace(reqs=[])
        self._scheduler = SimpleNamespace(waiting_queue=[], running_batch=self.batch)
        self._allowance, self._stats = Allowance(Options(), 2, STEP_S), None
        idle = dict.fromkeys(("is_working", "has_riders", "is_riding"), False)
        self._drafts = SimpleNamespace(is_asked=True, note_users_step=lambda: None, **idle)
        self._network = SimpleNamespace(has_mail=lambda: False)
        self._runner = SimpleNamespace(now=lambda: self.now)
        self._ranks = SimpleNamespace(share=lambda told: (self.now, *told[1:]))
        self._announcements = SimpleNamespace(take=lambda: False)
        self._rides, self._decoded, self._turns, self._quiet_turns = [], None, 0, 0
        self.is_host_bound = False
        event = SimpleNamespace(record=lambda: None, query=lambda: self.is_host_bound)
        self._probe = service.tenants.LaunchProbe(lambda: event)

    def _serve(self, _users, _now):
        self.looks += 1
        return False

    def steps(self, count, decoded):
        """Returns the looks before them. A prefill decodes for no user."""
        before = self.looks
        for _ in range(count):
            self.turn()
            self.batch.reqs, mode = [None] * decoded, SimpleNamespace(is_decode=lambda: decoded > 0)
            self.forward(SimpleNamespace(batch_size=decoded, forward_mode=mode), lambda _: None)
            self.now += STEP_S
        return self.looks - before


@pytest.fixture
def loop():
    with mock.patch.object(service.tenants, "active_requests", return_value={1}):
        loop = Loop()
        loop.steps(50, 4)
        yield loop


def test_an_ask_that_gets_no_work_is_not_looked_at_in_every_turn(loop):
    assert 5 <= loop.steps(10 * QUIET_TURNS, 4) <= 10


def test_a_prefill_is_never_timed_together_with_a_decode_step(loop):
    """Its time would be taken for what drafting has cost the users."""
    loop.batch.reqs, loop._decoded, loop._turns = [], 0, 0
    assert loop.steps(1, 4) == 1


@pytest.mark.parametrize("is_host_bound", [False, True])
def test_the_allowance_learns_whether_the_device_waits_for_the_host(loop, is_host_bound):
    loop.is_host_bound = is_host_bound
    loop.steps(30 * QUIET_TURNS, 4)
    assert loop._allowance._host_bound == pytest.approx(int(is_host_bound), abs=0.01)

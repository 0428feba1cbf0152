"""A drafter whose own users never pause, and whose target always wants more. Simulated."""

import math
import random

import pytest
from policy.simulated import GPU_PLAIN_S, gpu_scenario, play, scenario
from policy.simulation.target import Target

from sglang_spec.config.options import Options
from sglang_spec.policy.drafter.allowance import Allowance

STEP_S = 0.02


class Loop:
    """A scheduler's loop, which drafts whenever the allowance lets it."""

    def __init__(self, lag=0, noise=0.0, **options):
        self.allowance, self.now = Allowance(Options(**options), lag, STEP_S), 1.0
        self._rng, self._noise = random.Random(0), noise
        self._late_s = [0.0] * lag  # work that has yet to delay a turn

    def run(self, turns, work_s, told=1.0, batch=4, step_s=STEP_S, announced=False):
        """Gives the users' slowdown. The allowance is `told` this share of what the work costs."""
        own_s = lost_s = 0.0
        for turn in range(turns):
            is_coming = announced and not turn
            self.allowance.note_turn(self.now, True, batch, is_asked=True, is_user_coming=is_coming)
            self._late_s.append(work_s * self.allowance.has_credit)
            if self._late_s[-1]:
                self.allowance.note_work(told * work_s)
            step, lost = step_s * self._rng.lognormvariate(0, self._noise), self._late_s.pop(0)
            self.now, own_s, lost_s = self.now + step + lost, own_s + step, lost_s + lost
        return lost_s / own_s


@pytest.mark.parametrize("lag", [0, 2], ids=["plain", "overlap"])
@pytest.mark.parametrize("limit", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("work_s", [0.002, 0.02, 0.1])
def test_the_users_lose_no_more_than_the_limit_and_drafts_get_much_of_it(limit, work_s, lag):
    slowdown = Loop(lag, tenant_slowdown=limit).run(4000, work_s)
    assert min(limit, work_s / STEP_S) / 3 < slowdown <= limit


@pytest.mark.parametrize("lag", [0, 2], ids=["plain", "overlap"])
@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize("told", [0.6, 1.0, 5.0])
def test_the_loss_is_measured_whatever_the_work_was_thought_to_cost(told, noise, lag):
    assert 0.04 < Loop(lag, noise, tenant_slowdown=0.1).run(4000, 0.01, told) <= 0.1


def test_the_limit_holds_while_the_users_batch_changes():
    loop = Loop(tenant_slowdown=0.1)
    batches = random.Random(0).choices([1, 2, 8, 32], k=200)
    lost = [loop.run(10, 0.01, batch=n, step_s=STEP_S + n / 1000) for n in batches]
    own = [STEP_S + n / 1000 for n in batches]
    assert 0.03 < sum(share * s for share, s in zip(lost, own, strict=True)) / sum(own) <= 0.1


def test_a_stall_with_another_cause_does_not_stop_drafting_for_long():
    loop = Loop(tenant_slowdown=0.1)
    loop.run(200, 0.001)
    loop.run(1, 0.001, step_s=30.0)
    assert loop.run(100, 0.001) > 0.03


def test_with_no_slowdown_allowed_not_even_old_credit_buys_drafts():
    loop = Loop(tenant_slowdown=1)
    assert loop.run(100, 0.001) > 0
    loop.allowance.options = Options(tenant_slowdown=0)
    assert loop.run(100, 0.001) == 0


def test_a_server_drafts_freely_once_its_users_have_left_and_not_come_straight_back():
    loop = Loop(tenant_slowdown=0)
    loop.run(3000, 0.001)
    assert (loop.allowance.busy_share > 0.9, loop.allowance.has_credit) == (True, False)
    loop.allowance.note_turn(loop.now, False, 4, is_asked=True)
    loop.allowance.note_turn(loop.now + 0.01, False, None, is_asked=True)
    assert not loop.allowance.has_credit
    loop.allowance.note_turn(loop.now + 0.1, False, None, is_asked=True)
    assert loop.allowance.has_credit
    loop.allowance.note_turn(loop.now + 10, False, None, is_asked=True)
    assert loop.allowance.busy_share < 0.1


def test_the_users_time_is_dear_while_drafting_wants_more_of_it_and_free_once_they_have_left():
    scarce, ample = Loop(tenant_slowdown=0.1), Loop(tenant_slowdown=0.1)
    scarce.run(500, 0.02)
    ample.run(500, 1e-5)
    assert scarce.allowance.price > 10 * ample.allowance.price > 0
    scarce.allowance.note_turn(scarce.now, False, 4, is_asked=True)
    assert scarce.allowance.price == 0


def test_work_is_kept_short_only_where_a_user_may_come_at_any_time():
    loop = Loop(tenant_slowdown=0.1)
    assert loop.allowance.longest_s == math.inf
    loop.run(500, 0.0)
    loop.run(1, 0.0, batch=0)  # a prefill
    loop.allowance.note_turn(loop.now, False, 4, is_asked=True)
    assert 0 < loop.allowance.longest_s < STEP_S
    loop.allowance.note_turn(loop.now + 3600, False, None, is_asked=True)
    assert loop.allowance.longest_s == math.inf


@pytest.mark.parametrize(("lag", "share"), [(0, 0.05), (2, 0.1)], ids=["plain", "overlap"])
def test_a_user_who_arrives_meets_no_more_work_on_average_than_the_limit_allows(lag, share):
    loop = Loop(lag, tenant_slowdown=0.1)
    loop.run(500, 0.0)
    loop.allowance.note_turn(loop.now, False, 4, is_asked=True)
    assert loop.allowance.longest_s / 2 == pytest.approx(share * STEP_S)


@pytest.mark.parametrize("limit", [0.05, 0.3])
@pytest.mark.parametrize(
    ("make", "users", "tenants"), [(scenario, 1, 1), (gpu_scenario, 1, 1), (gpu_scenario, 16, 8)]
)
def test_steady_users_neither_lose_too_much_nor_stop_the_drafting(make, users, tenants, limit):
    options = {"tenant_slowdown": limit, "lookup": "off"}
    target = Target(make(users, tenants=tenants, options=options))
    [drafter], counters = target.drafters.values(), target.stats.counters
    play(target, 50)
    accepted = counters["draft_tokens", "accepted"]
    play(target, 50)
    assert drafter.device.busy_s <= limit * drafter.users_s
    assert counters["draft_tokens", "accepted"] - accepted > 15


def test_a_drafter_that_is_short_of_time_has_its_target_rest_and_not_wait():
    options = {"tenant_slowdown": 0.05, "lookup": "off"}
    target = Target(gpu_scenario(16, tenants=4, options=options, host_s=0.003 / 16))
    [drafter], counters = target.drafters.values(), target.stats.counters
    play(target, 100)
    before, asks, send = counters.copy(), [], drafter.send
    drafter.send = lambda message, now: (asks.append(bool(message.asks)), send(message, now))
    speed, waits = play(target, 200)
    assert 10 < sum(asks) < 100
    assert waits < 0.05
    assert counters["round_seconds", "gap"] - before["round_seconds", "gap"] < 0.6 * 200 * 0.003
    assert speed > 1.03 * 16 / GPU_PLAIN_S
    assert drafter.device.busy_s <= 0.05 * drafter.users_s


def test_drafting_makes_way_for_an_announced_user_but_not_for_ever():
    allowance = Allowance(Options(), 0, STEP_S)

    def has_credit_at(now):
        allowance.note_turn(now, False, None, is_asked=True, is_user_coming=now == 5.0)
        return allowance.has_credit

    assert has_credit_at(1.0)
    assert [has_credit_at(now) for now in (5.0, 5.02, 5.04)] == [False, False, True]


@pytest.mark.parametrize(("step_s", "pause_s"), [(0.002, 0.012), (0.02, 0.03)])
def test_drafting_makes_way_briefly_for_users_who_may_come_straight_back(step_s, pause_s):
    loop = Loop(tenant_slowdown=0.1)
    loop.run(500, 0.0, step_s=step_s)
    allowance, credits = loop.allowance, []
    for share, decoded in ((0, 4), (0.9, None), (1.1, None)):
        allowance.note_turn(loop.now + share * pause_s, False, decoded, is_asked=True)
        credits.append(allowance.has_credit)
    assert credits == [False, False, True]


def test_the_wait_for_an_announced_first_token_neither_rests_targets_nor_earns_credit():
    loop = Loop(tenant_slowdown=0.1)
    loop.run(40, 0.0, step_s=0.002)
    loop.run(1, 0.0, batch=0, step_s=0.002, announced=True)
    credit_s = loop.allowance.credit_s
    assert 0 < credit_s < loop.allowance.bank_s
    loop.run(5, 0.0, batch=0, step_s=0.002)
    assert (loop.allowance.credit_s, loop.allowance.rest_s) == (credit_s, 0)


def test_a_slower_host_leaves_less_of_the_allowance_to_drafts():
    def slowdown(look_s, is_late=False):
        loop = Loop(tenant_slowdown=0.1)
        for _ in range(30):
            loop.allowance.note_launch(is_late=is_late)
        loop.allowance.note_look(look_s)
        return loop.run(20_000, 0.001, step_s=0.002)

    assert slowdown(1e-4) == pytest.approx(0.08, abs=0.002)
    assert slowdown(3e-4) == pytest.approx(0.06, abs=0.002)
    # A device that has to wait for the host hides none of its time.
    assert slowdown(1e-4, is_late=True) == pytest.approx(0.065, abs=0.002)
    assert slowdown(3e-4, is_late=True) == pytest.approx(0.0225, abs=0.002)


def test_quick_users_who_leave_and_come_back_cost_no_credit():
    loop = Loop(tenant_slowdown=0.1)
    loop.run(500, 0.0, step_s=0.002)
    allowance, credit_s = loop.allowance, loop.allowance.credit_s
    allowance.note_work(0.001)
    allowance.note_turn(loop.now + 0.01, False, 4, is_asked=True)
    allowance.note_work(0.01)
    allowance.note_turn(loop.now + 0.02, True, None, is_asked=True)
    assert allowance.credit_s == pytest.approx(credit_s, abs=1e-3)


def test_drafting_makes_way_until_an_announced_user_has_a_first_token_and_no_longer():
    loop = Loop(tenant_slowdown=0.1)
    loop.run(500, 0.0, step_s=0.002)
    assert loop.run(5, 0.001, batch=0, step_s=0.002, announced=True) == 0
    assert loop.run(1, 0.001, step_s=0.002) > 0

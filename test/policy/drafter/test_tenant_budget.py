"""A drafter whose own users never pause, and whose target always wants more. Simulated."""

import random

import pytest
from policy.simulated import gpu_scenario, play, scenario

from sglang_spec.config.options import Options
from sglang_spec.policy.drafter.tenant_budget import TenantBudget
from sglang_spec.policy.simulation.target import Target

STEP_S = 0.02


class Loop:
    """A scheduler's loop, which drafts whenever the budget lets it."""

    def __init__(self, lag=0, noise=0.0, **options):
        self.budget, self.now = TenantBudget(Options(**options), lag), 1.0
        self._rng, self._noise = random.Random(0), noise
        self._late_s = [0.0] * lag  # work that has yet to delay a turn

    def run(self, turns, work_s, told=1.0, batch=4, step_s=STEP_S):
        """Gives the users' slowdown. The budget is `told` this share of what the work costs."""
        own_s = lost_s = 0.0
        for _ in range(turns):
            self.budget.note_turn(self.now, True, batch)
            self._late_s.append(work_s * self.budget.has_credit)
            if self._late_s[-1]:
                self.budget.note_work(told * work_s)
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
    loop.budget.options = Options(tenant_slowdown=0)
    assert loop.run(100, 0.001) == 0


def test_a_server_drafts_freely_once_its_users_have_left_and_not_come_straight_back():
    loop = Loop(tenant_slowdown=0)
    loop.run(3000, 0.001)
    assert (loop.budget.busy_share > 0.9, loop.budget.has_credit) == (True, False)
    loop.budget.note_turn(loop.now, False, 4)
    loop.budget.note_turn(loop.now + 0.01, False, None)
    assert not loop.budget.has_credit
    loop.budget.note_turn(loop.now + 0.1, False, None)
    assert loop.budget.has_credit
    loop.budget.note_turn(loop.now + 10, False, None)
    assert loop.budget.busy_share < 0.1


@pytest.mark.parametrize(
    ("options", "most"), [({"max_draft_priority_steps": 3}, 3), ({"draft_priority": False}, 0)]
)
def test_draft_steps_in_a_row_are_capped(options, most):
    budget = TenantBudget(Options(**options), 0)
    budget.note_turn(1.0, True, 4)
    assert budget.steps_alone == most
    budget.note_steps_alone(most)
    budget.note_turn(1.1, True, None)
    assert budget.steps_alone == 0
    budget.note_turn(1.2, True, 4)
    assert budget.steps_alone == most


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
    assert drafter.busy_s <= limit * drafter.tenant_s
    assert counters["draft_tokens", "accepted"] - accepted > 15

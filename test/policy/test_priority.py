"""A drafter whose own users never pause, and whose targets always want more. Simulated."""

import pytest

from sglang_spec.config.options import Options
from sglang_spec.policy.priority import Priority

STEP_S = 0.02


def contend(tenant_step_s=STEP_S, row_s=0.001, **options):
    """Gives the users' slowdown, the rows drafted, and the most draft steps in a row."""
    priority, now, rows, streak, steps = Priority(Options(**options)), 0.0, 0, 0, 2000
    for _ in range(steps):
        priority.note_turn(now, busy=True)
        alone = 0
        while priority.may_step_alone():
            now, alone = now + STEP_S, alone + 1
            priority.note_draft_step(STEP_S, 0)
        shared = priority.shared_rows(4)
        seconds = tenant_step_s + shared * row_s
        now, rows, streak = now + seconds, rows + alone + shared, max(streak, alone)
        priority.note_tenant_step(seconds, 4, bool(shared))
    return now / (steps * tenant_step_s) - 1, rows, streak


@pytest.mark.parametrize("limit", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("row_s", [0.0002, 0.002, 0.02])
def test_the_users_are_slowed_by_no_more_than_the_limit_and_drafts_get_some_of_it(limit, row_s):
    slowdown, rows, _ = contend(tenant_slowdown=limit, row_s=row_s)
    assert slowdown <= limit
    assert rows * row_s > limit / 10 * 2000 * STEP_S or rows > 2000


def test_a_limit_of_nothing_drafts_nothing_while_there_are_users():
    assert contend(tenant_slowdown=0)[1] == 0


def test_draft_steps_in_a_row_are_capped():
    assert contend(tenant_slowdown=100, max_draft_priority_steps=3)[2] == 3
    assert contend(tenant_slowdown=100, draft_priority=False)[2] == 0


def test_an_idle_server_drafts_freely_and_a_saturated_one_says_so():
    priority = Priority(Options(tenant_slowdown=0))
    for second in range(60):
        priority.note_turn(second, busy=True)
    assert (priority.is_saturated, priority.may_step_alone()) == (True, False)
    for second in range(60, 65):
        priority.note_turn(second, busy=False)
    assert (priority.is_saturated, priority.may_step_alone()) == (False, True)


def test_one_stall_hardly_moves_the_step_time_but_a_lasting_slowdown_does():
    priority = Priority(Options())
    for seconds in (STEP_S, 30.0):
        priority.note_draft_step(seconds, 0)
    assert priority.expected_step_s < 1.5 * STEP_S
    for _ in range(50):
        priority.note_draft_step(1.0, 0)
    assert priority.expected_step_s > 0.9


def test_with_no_slowdown_allowed_neither_old_credit_nor_a_quick_step_buys_rows():
    priority = Priority(Options(tenant_slowdown=1))
    priority.note_turn(0.0, busy=True)
    priority.note_draft_step(0.01, 0)
    priority.note_tenant_step(0.05, 1, shared=False)
    assert priority.shared_rows(1) > 0
    priority.options = Options(tenant_slowdown=0)
    priority.note_tenant_step(0.01, 1, shared=True)
    assert (priority.shared_rows(1), priority.may_step_alone()) == (0, False)

import random
import types
from unittest import mock

import pytest

from sglang_spec.policy.target.wait import MAX_WAIT_STEPS, Deadline, Outlook, Switch


def waits(switch, gain):
    return switch.should_wait(gain, cost=1.0, full_yield=4)


def test_noise_around_the_threshold_does_not_flap_the_switch():
    switch, rng = Switch(), random.Random(0)
    for clear_gain, expected in ((3.0, True), (0.2, False), (3.0, True)):
        assert waits(switch, clear_gain) == expected
        assert {waits(switch, rng.uniform(0.96, 1.04)) for _ in range(100)} == {expected}


@pytest.mark.parametrize(("batch", "length"), [(1, 1.5), (16, 3.0)])
def test_the_threshold_is_the_rollback_share_at_which_both_modes_are_equally_fast(batch, length):
    verify_s, wait_s, switch = 0.02, 0.006, Switch()
    ordinary = batch * length / (verify_s + wait_s)
    switch.should_wait(0, ordinary * wait_s, batch * (length - 1))
    share = switch.threshold
    assert batch * ((1 - share) * length + share) / verify_s == pytest.approx(ordinary)


def test_probes_of_the_round_trip_happen_but_take_little_time():
    switch, wait_s, probes = Switch(), 0.05, 0
    for _ in range(10_000):
        probes += (due := switch.is_probe_due(wait_s))
        switch.note_round(0.02, waited=due)
    assert 0 < probes * wait_s < 0.02 * 10_000 * 0.02


def test_waits_that_take_longer_than_foreseen_are_priced_so_until_that_is_forgotten():
    switch, round_ = Switch(), types.SimpleNamespace(rate=100.0, plain_s=0.02)
    foreseen = Outlook(gain=0.0, wait_s=0.004, awaited=None, drafters=[], any_empty=True)
    for _ in range(200):
        switch.note_wait(foreseen, round_, profit=0.0, seconds=0.007)
    assert switch.overrun_s == pytest.approx(0.003, rel=0.01)
    for _ in range(2000):
        switch.note_round(0.02, waited=False)
    assert switch.overrun_s < 1e-4


def test_a_drafter_that_claims_to_be_slow_cannot_hold_a_round_for_long():
    plan = mock.Mock(**{"round.plain_s": 0.02, "round.rate": 50.0, "round.options.num_steps": 4})
    drafter = mock.Mock(**{"link.round_trip_s": 0.001, "link.step_s": 30.0})
    deadline = Deadline(plan, 0.0)
    for turn in range(3):
        plan.choice.profit = 100.0 * turn
        deadline.move(plan, Outlook(1.0, 30.0, None, [drafter], True), True, 0.05 * turn)
        assert deadline.at == MAX_WAIT_STEPS * 0.02

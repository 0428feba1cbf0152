"""Every time here is simulated."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from policy.simulated import PLAIN_S, gpu_scenario, play, profile, scenario
from policy.simulation.scenario import Workload
from policy.simulation.target import Target

from sglang_spec.policy.target.round_stats import RoundStats
from sglang_spec.policy.target.wait import MAX_WAIT_STEPS, Outlook, due_s

ALWAYS_WAITS = {"mode": "ordinary", "verify_budget": "full", "lookup": "off"}


@pytest.mark.parametrize(("batch", "length"), [(1, 1.5), (16, 3.0)])
def test_the_threshold_is_the_rollback_share_at_which_both_modes_are_equally_fast(batch, length):
    verify_s, wait_s, planner = 0.02, 0.006, Target(scenario(drafters=0)).planner
    ordinary = batch * length / (verify_s + wait_s)
    stats, round_ = RoundStats(planner.cost, planner.drafters), SimpleNamespace(rate=ordinary)
    stats._accept_length, round_.entries = length, range(batch)
    stats.note_outlook(round_, Outlook(0.0, wait_s, None, [], False))
    share = planner.stats.gauges["rollback_threshold",]
    assert batch * ((1 - share) * length + share) / verify_s == pytest.approx(ordinary)


def test_a_quick_drafter_is_waited_for_and_a_distant_one_is_not():
    near, far = (
        play(Target(scenario(draft_step_s=0.002, round_trip_s=seconds)), 60)[1]
        for seconds in (0.0, 3 * PLAIN_S)
    )
    assert near > 0.1 > far


@pytest.mark.parametrize(
    ("crowded", "batch", "slack_s"), [(0, 64, 0), (9, 16, 0.0005), (9, 256, 0.002)]
)
def test_a_drafter_with_users_has_up_to_a_step_of_slack_for_our_rows(crowded, batch, slack_s):
    drafter = SimpleNamespace(link=SimpleNamespace(step_s=0.002), crowded=crowded)
    seen = Outlook(1.0, 0.006, range(batch), [drafter], True)
    assert due_s(seen) == pytest.approx(0.006 + slack_s)


@pytest.mark.parametrize(("batch", "is_waited_for"), [(8, True), (96, False)])
def test_a_busy_drafter_is_waited_for_only_if_it_has_rows_for_much_of_the_batch(
    batch, is_waited_for
):
    drafter = profile([1, 256, 1024], [0.0015, 0.0015, 0.003], per_key_s=3e-8)
    workload, options = Workload(batch, ((1000, 600),)), {"prompt_keep": 1.0, "lookup": "off"}
    server = profile([1, 256, 1024], [0.02, 0.02, 0.03])
    target = Target(
        gpu_scenario(target=server, drafter=drafter, workload=workload, options=options)
    )
    play(target, 30)
    target.drafters["0"].users = np.full(4, 1000)
    play(target, 10)
    speed, waits = play(target, 30)
    assert (waits > 0.5, speed > 1.05 * batch / 0.02) == (is_waited_for, True)


def test_a_drafters_prefill_is_never_waited_for():
    workload = Workload(1, ((2000, 200),), warm_cache=True)
    target = Target(scenario(workload=workload, options=ALWAYS_WAITS | {"prompt_keep": 1.0}))
    assert play(target, 10)[1] == 0
    assert target.stats.counters["fallbacks", "drafter_prefill"] == 9  # the last is in flight
    assert play(target, 30)[1] > 0


def test_a_drafter_that_claims_to_be_slow_cannot_hold_a_round_for_long():
    target = Target(scenario(options=ALWAYS_WAITS))
    play(target, 10)
    target.drafters["0"]._next_turn = lambda: math.inf
    target.planner.drafters.by_address["0"].link.step_s = 30.0
    target.turn()
    plan = target._unaccounted[0]
    assert plan.waited_s == pytest.approx(MAX_WAIT_STEPS * plan.round.plain_s, rel=0.001)
    assert target.stats.counters["missed_deadlines",] == 1

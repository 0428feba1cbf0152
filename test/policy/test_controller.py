import math

import pytest
from policy.simulated import PLAIN_S, Misled, play, profile, scenario, speedup

from sglang_spec.cli.plan.bound import Ideal
from sglang_spec.cli.plan.language import Language
from sglang_spec.cli.plan.target import Target
from sglang_spec.policy.overlap import Overlap


@pytest.mark.parametrize("users", [1, 4, 16])
def test_a_drafter_that_is_always_wrong_costs_next_to_nothing(users):
    assert speedup(Misled(scenario(users, tokens=300 * users))) >= 0.97


def test_a_fixed_length_does_lose_to_such_a_drafter():
    fixed = {"verify_budget": "full", "mode": "ordinary"}
    assert speedup(Misled(scenario(4, options=fixed, tokens=100))) < 0.5


def test_a_wrong_drafter_is_mostly_left_alone_and_is_used_again_once_it_is_right():
    target = Misled(scenario())
    play(target, 100)
    [drafter] = target.drafters.values()
    busy_s = drafter.busy_s
    play(target, 200)
    assert drafter.busy_s - busy_s < 0.15 * 200 * PLAIN_S
    target.wrong = False
    play(target, 200)
    assert play(target, 60)[0] > 1.8 / PLAIN_S


def test_a_target_with_no_compute_to_spare_asks_for_nothing():
    target = Target(scenario(8, target=profile([1, 2], [0.04, 0.08])))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.drafter_busy_share == 0
    assert target.stats.counters["prompt_tokens", "sent"] == 0


@pytest.mark.parametrize("users", [1, 2, 8])
def test_auto_comes_near_the_bound(users):
    case = scenario(users, draft_step_s=0.005, tokens=500)
    assert 0.88 <= speedup(Target(case)) / speedup(Ideal(case)) <= 1.03


@pytest.mark.parametrize(("users", "steps"), [(1, 3), (4, 1)])
def test_auto_matches_the_best_fixed_length(users, steps):
    fixed = scenario(users, options={"verify_budget": "full", "num_steps": steps})
    assert speedup(Target(scenario(users))) >= 0.97 * speedup(Target(fixed))


@pytest.mark.parametrize("round_trip_s", [0.0, 2 * PLAIN_S])
def test_auto_matches_the_better_fixed_mode(round_trip_s):
    auto, *fixed = (
        speedup(Target(scenario(options={"mode": mode}, round_trip_s=round_trip_s)))
        for mode in ("auto", "ordinary", "parallel")
    )
    assert auto >= 0.95 * max(fixed)


def test_the_switch_follows_the_round_trip_there_and_back():
    target, waits = Target(scenario(options={"guesses": 1})), []
    for round_trip_s, rounds_to_notice in ((0.001, 10), (PLAIN_S, 40), (0.001, 250)):
        target.drafters["0"].round_trip_s = round_trip_s
        play(target, rounds_to_notice)
        waits.append(play(target, 60)[1])
    near, far, near_again = waits
    assert min(near, near_again) > 0.25
    assert far < 0.05


def test_the_fixed_modes_never_wait_and_always_wait():
    assert play(Target(scenario(options={"mode": "parallel"})), 40)[1] == 0
    assert play(Target(scenario(options={"mode": "ordinary"})), 40)[1] > 0.8


def test_a_frozen_drafter_is_soon_not_waited_for_and_is_used_again_when_it_thaws(monkeypatch):
    target = Target(scenario())
    play(target, 20)
    with monkeypatch.context() as frozen:
        frozen.setattr(target.drafters["0"], "_next_turn", lambda: math.inf)
        speed, waits = play(target, 250)
        target.drafters["0"]._inbox.clear()
    assert speed >= 0.97 / PLAIN_S
    assert waits <= 0.03
    play(target, round(5 / PLAIN_S))
    assert play(target, 40)[0] > 1.8 / PLAIN_S


def test_a_drafter_that_keeps_delivering_a_long_draft_misses_no_deadline(monkeypatch):
    monkeypatch.setattr(Overlap, "in_next_round", False)
    target = Target(scenario(hit_rate=0.9, draft_step_s=PLAIN_S / 5, tokens=1000))
    assert speedup(target) > 2
    assert target.stats.counters["missed_deadlines",] == 0


def test_lookup_drafts_with_no_drafter_at_all():
    language = Language(0.85, lookup_share=0.6)
    assert speedup(Target(scenario(language=language, drafters=0))) > 1.3
    off = scenario(language=language, drafters=0, options={"lookup": "off"})
    assert speedup(Target(off)) == pytest.approx(1, abs=1e-3)


def test_a_paused_target_sends_no_prompt():
    target = Target(scenario(options={"state": "paused"}))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.drafter_busy_share == 0


def test_a_shadowing_target_decodes_plainly_and_estimates_what_it_would_gain():
    target = Target(scenario(options={"state": "shadow"}))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.stats.gauges[("speedup",)] > 1.5


def test_drafts_stay_within_the_kv_that_is_spare():
    target = Target(scenario(2))
    target.turn()
    for spare in (1, 0):
        before = target.totals.drafted_rounds
        for _ in range(10):
            for request in target.running:
                request.spare_slots = spare
            target.turn()
            assert target.stats.gauges[("verify_budget_tokens",)] <= 2 * spare
        assert (target.totals.drafted_rounds > before) == bool(spare)

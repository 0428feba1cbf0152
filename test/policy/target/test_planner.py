"""The real policies of both roles, on a simulated clock."""

import contextlib
import itertools
import math
from unittest import mock

import numpy as np
import pytest
from policy.simulated import (
    GPU_PLAIN_S,
    PLAIN_S,
    Misled,
    gpu_scenario,
    play,
    profile,
    scenario,
    speedup,
)
from policy.simulation.bound import Ideal
from policy.simulation.language import Language
from policy.simulation.target import Target

from sglang_spec.policy.target.interference import Interference
from sglang_spec.policy.target.planner import PROBE_PERIOD, Planner


@pytest.mark.parametrize(
    "case",
    [scenario(1), scenario(4, tokens=800), gpu_scenario(1), gpu_scenario(16, tokens=3000)],
    ids=["cpu-1", "cpu-4", "gpu-1", "gpu-16"],
)
def test_a_drafter_that_is_always_wrong_costs_next_to_nothing(case):
    assert speedup(Misled(case)) >= 0.97


def test_a_fixed_length_does_lose_to_such_a_drafter():
    fixed = {"verify_budget": "full", "mode": "ordinary"}
    assert speedup(Misled(scenario(4, options=fixed, tokens=100))) < 0.5


def test_a_wrong_drafter_is_mostly_left_alone_and_is_used_again_once_it_is_right():
    target = Misled(scenario())
    play(target, 100)
    [drafter] = target.drafters.values()
    busy_s = drafter.device.busy_s
    play(target, 200)
    assert drafter.device.busy_s - busy_s < 0.15 * 200 * PLAIN_S
    target.wrong = False
    play(target, PROBE_PERIOD + 10)
    assert play(target, 30)[0] > 1.8 / PLAIN_S


@pytest.mark.parametrize("backend", ["cpu", "padded"])
def test_a_target_with_no_compute_to_spare_asks_for_nothing(backend):
    target = Target(scenario(8, target=profile([1, 2], [0.04, 0.08]), backend=backend))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.drafter_busy_share == 0
    assert target.stats.counters["prompt_tokens", "sent"] == 0


@pytest.mark.parametrize("users", [1, 2, 8])
def test_auto_comes_near_the_bound(users):
    case = scenario(users, draft_step_s=0.005, backend="ragged", tokens=500)
    assert 0.88 <= speedup(Target(case)) / speedup(Ideal(case)) <= 1.03


@pytest.mark.parametrize(("users", "steps"), [(1, 3), (4, 1)])
def test_auto_matches_the_best_fixed_length(users, steps):
    fixed = scenario(users, options={"verify_budget": "full", "num_steps": steps})
    assert speedup(Target(scenario(users))) >= 0.97 * speedup(Target(fixed))


@pytest.mark.parametrize("round_trip_s", [0.0, 2 * GPU_PLAIN_S])
def test_auto_matches_the_better_fixed_mode(round_trip_s):
    auto, *fixed = (
        speedup(Target(gpu_scenario(options={"mode": mode}, round_trip_s=round_trip_s)))
        for mode in ("auto", "ordinary", "parallel")
    )
    assert auto >= 0.95 * max(fixed)


def test_drafts_that_come_a_whole_step_late_still_pay():
    assert speedup(Target(gpu_scenario(round_trip_s=1.5 * GPU_PLAIN_S))) > 1.5


def test_the_switch_follows_the_round_trip_there_and_back():
    target, waits = Target(scenario(options={"guesses": 1})), []
    for round_trip_s, rounds_to_notice in ((0.001, 10), (PLAIN_S, 40), (0.001, 250)):
        target.drafters["0"].round_trip_s = round_trip_s
        play(target, rounds_to_notice)
        waits.append(play(target, 60)[1])
    near, far, near_again = waits
    assert min(near, near_again) > 0.25
    assert far < 0.05


def test_trees_are_listened_for_until_the_device_has_ended_its_step_and_no_longer():
    target = Target(gpu_scenario(round_trip_s=10 * GPU_PLAIN_S))
    play(target, 60)
    now, round_ = target.network.now, target.planner.latest
    ends_at = now() + GPU_PLAIN_S / 10
    target.planner.listen(round_, now(), lambda: now() >= ends_at)
    assert now() == pytest.approx(ends_at, abs=1e-4)


def test_the_fixed_modes_never_wait_and_always_wait():
    assert play(Target(scenario(options={"mode": "parallel"})), 40)[1] == 0
    assert play(Target(scenario(options={"mode": "ordinary"})), 40)[1] > 0.8


@pytest.mark.parametrize(
    ("mode", "begins"), [("ordinary", ["ask", "plan"]), ("parallel", ["plan"])]
)
def test_a_target_that_keeps_waiting_asks_once_and_before_it_plans(mode, begins):
    target, events = Target(gpu_scenario(8, options={"mode": mode})), []
    play(target, 10)
    send, propose = target.network.send, target.planner.known.propose

    def sending(next_step_s=None, due_s=0.0):
        events.extend(["ask"] * bool(due_s and not next_step_s))
        send(next_step_s, due_s)

    target.network.send = sending
    target.planner.known.propose = lambda *args: (events.append("plan"), propose(*args))
    play(target, 5)
    assert events == 5 * begins


@contextlib.contextmanager
def paused(target, drafter):
    with mock.patch.object(drafter.sessions.capacity, "requests", 0):
        drafter.sessions.drop_all("paused")
        yield


@contextlib.contextmanager
def overloaded(target, drafter):
    """With so many users that one of its steps takes longer than one of the target's."""
    drafter.device.clock = max(drafter.device.clock, target.network.now())
    with mock.patch.object(drafter, "users", np.full(1000, 100)):
        yield
    last_step_ends_at = drafter.device.ends_at
    while target.ends_at < last_step_ends_at:
        target.turn()


def cut_off(target, drafter):
    return mock.patch.object(drafter, "send")


@contextlib.contextmanager
def stalled(target, drafter):
    with mock.patch.object(drafter, "_next_turn", return_value=math.inf):
        yield
    drafter.device.clock = max(drafter.device.clock, target.network.now())


@pytest.mark.parametrize("trouble", [paused, overloaded, cut_off, stalled])
@pytest.mark.parametrize(
    ("case", "plain_s"),
    [(scenario(), PLAIN_S), (gpu_scenario(8), GPU_PLAIN_S)],
    ids=["cpu", "gpu"],
)
def test_a_drafter_in_trouble_costs_next_to_nothing_and_is_soon_used_again(case, plain_s, trouble):
    target, plain = Target(case), case.workload.users / plain_s
    play(target, 10)
    with trouble(target, target.drafters["0"]):
        play(target, 2)  # on the drafts that had come
        speed, waits = play(target, 300)
    assert 0.97 * plain <= speed <= 1.02 * plain
    assert waits <= 0.03
    play(target, max(6, round(1 / plain_s)))
    assert play(target, 12)[0] > 1.8 * plain


@pytest.mark.parametrize(
    "case",
    [
        lambda **changes: scenario(2, tenants=2, **changes),
        lambda **changes: gpu_scenario(8, tenants=4, tokens=1000, **changes),
        lambda **changes: gpu_scenario(4, tenants=32, tokens=600, **changes),
    ],
    ids=["cpu", "gpu", "crowded-gpu"],
)
def test_more_allowance_gives_more_drafts_and_tenants_lose_no_more_than_it(case):
    speedups = []
    for allowance in (0, 0.02, 0.05, 0.1, 0.2, 0.5, 3):
        target = Target(case(options={"tenant_slowdown": allowance}))
        speedups.append(speedup(target))
        [drafter] = target.drafters.values()
        assert drafter.device.busy_s <= allowance * drafter.users_s
    gains = [after - before for before, after in itertools.pairwise(speedups)]
    assert speedups[0] == pytest.approx(1, abs=1e-3)
    assert speedups[-1] > 1.5
    assert min(gains) > -0.15
    assert max(gains) < 0.7 * sum(gains)


def test_a_drafter_that_keeps_delivering_a_long_draft_misses_no_deadline(monkeypatch):
    monkeypatch.setattr(Interference, "in_next_round", False)
    target = Target(scenario(hit_rate=0.9, draft_step_s=PLAIN_S / 5, tokens=600))
    assert speedup(target) > 2
    assert target.stats.counters["missed_deadlines",] == 0


def test_lookup_drafts_with_no_drafter_at_all():
    language = Language(0.85, lookup_share=0.6)
    assert speedup(Target(scenario(language=language, drafters=0))) > 1.3
    off = scenario(language=language, drafters=0, options={"lookup": "off"})
    assert speedup(Target(off)) == pytest.approx(1, abs=1e-3)


def test_a_target_that_has_no_drafts_does_not_keep_its_device_waiting():
    idle = gpu_scenario(8, drafters=0, host_s=1e-3)
    assert speedup(Target(idle)) > 0.98


def test_a_paused_target_sends_no_prompt():
    target = Target(scenario(options={"state": "paused"}))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.drafter_busy_share == 0


def test_a_shadowing_target_decodes_plainly_and_estimates_what_it_would_gain():
    target = Target(gpu_scenario(options={"state": "shadow"}, tokens=100))
    assert speedup(target) == pytest.approx(1, abs=1e-3)
    assert target.stats.gauges[("speedup",)] > 1.5


@pytest.mark.parametrize("spare", [0, 1])
def test_drafts_stay_within_the_kv_that_is_spare(spare):
    target = Target(scenario(2))
    begin = target.planner.begin
    target.planner.begin = lambda entries, _: begin(entries, target.contexts + spare)
    for _ in range(15):
        target.turn()
        assert target.stats.gauges.get(("verify_budget_tokens",), 0) <= 2 * spare
    assert bool(target.totals.drafted_rounds) == bool(spare)


@pytest.mark.parametrize("users", [1, 16])
def test_most_steps_run_as_they_were_staged_and_lose_nothing_by_it(users):
    case = gpu_scenario(users, tokens=1500, backend="padded")
    with mock.patch.object(Planner, "stage", lambda _planner, round_: round_):
        unstaged = speedup(Target(case))
    target = Target(case)
    with mock.patch.object(
        target.planner.round_stats, "note", wraps=target.planner.round_stats.note
    ) as note:
        assert speedup(target) >= 0.98 * unstaged
    plans = [call.args[0] for call in note.call_args_list if call.args[0].verified.any()]
    assert np.mean([plan.choice.size == plan.round.staged for plan in plans]) > 0.8
    assert all((plan.rows >= plan.verified).all() for plan in plans)

import random
from types import SimpleNamespace

import pytest
from policy.simulated import gpu_scenario, play, profile
from policy.simulation.scenario import Workload
from policy.simulation.target import Target

from sglang_spec.policy.target.compression import (
    MIN_EXCERPT,
    ROWS_A_ROUND,
    TimeToRead,
    excerpt,
    excerpt_size,
)

START = -1  # of a turn


def test_an_excerpt_has_its_size_and_keeps_both_ends_in_order():
    rng = random.Random(0)
    for _ in range(300):
        length = rng.randint(1, 3000)
        size, prompt_length = rng.randint(1, 1500), rng.randint(1, length)
        markers = set(rng.choices(range(length), k=rng.randint(0, 4)))
        kept = excerpt(list(range(length)), prompt_length, size, markers)
        assert len(kept) == min(size, length)
        assert kept == sorted(set(kept))
        assert kept[-1] == length - 1
        assert kept[0] == 0 or size < 20


def test_the_frame_of_a_chat_survives():
    system, question = [START, *range(100, 130)], [START, *range(200, 230)]
    ending = [*range(300, 330), START, 400, 401]
    text = [*system, START, *[1] * 3000, *question, *[2] * 3000, *ending]
    kept = excerpt(text, len(text), 400, {START})
    assert kept[: len(system)] == system
    assert kept[kept.index(200) - 1 :][: len(question)] == question
    assert kept[-len(ending) :] == ending


def test_the_size_follows_the_setting_the_drafters_speed_and_its_window():
    link = SimpleNamespace(prefill_s=0.001, key_s=0.0, max_context=100_000)
    assert excerpt_size(10_000, 0.25, link, TimeToRead(1.0, 1.0)) == 2500
    assert excerpt_size(10_000, 1.0, link, TimeToRead(1.0, 1.0)) == 10_000
    assert excerpt_size(10_000, "auto", link, TimeToRead(2.0, 1.0)) == 2000
    assert excerpt_size(100, 0.01, link, TimeToRead(0.0, 1.0)) == 100
    link.max_context = 2000
    assert 1000 < excerpt_size(10_000, 1.0, link, TimeToRead(1.0, 1.0)) < 2000


def test_a_drafter_with_little_time_for_each_request_gets_shorter_excerpts():
    link = SimpleNamespace(prefill_s=1e-6, key_s=1e-6 / ROWS_A_ROUND, max_context=100_000)
    sizes = [excerpt_size(5000, "auto", link, TimeToRead(1.0, s)) for s in (1.0, 1e-3, 1e-5)]
    assert sizes == pytest.approx([5000, 1000, MIN_EXCERPT], abs=1)
    assert excerpt_size(5000, 1.0, link, TimeToRead(1.0, 1e-5)) == 5000


def test_a_drafter_gets_the_whole_of_each_text_once_its_users_have_left():
    workload = Workload(16, ((1000, 600),))
    dear_keys = profile([1, 1024], [0.0015, 0.003], per_key_s=6e-8)
    target = Target(gpu_scenario(drafter=dear_keys, workload=workload, tenants=4))
    skipped = target.planner.requests["skipped"]
    play(target, 40)
    early = skipped[:8].tolist()  # of the requests that outlast these rounds
    play(target, 40)
    assert min(skipped[entry] for entry in target.planner.requests.arrived_as) > 500
    assert skipped[:8].tolist() == early
    target.drafters["0"].users = target.drafters["0"].users[:0]
    play(target, 40)
    assert not skipped.any()


@pytest.mark.parametrize("tenants", [0, 4])
def test_a_long_answer_is_cut_again_only_for_a_drafter_whose_users_stay(tenants):
    dear_keys = profile([1, 1024], [0.0015, 0.003], per_key_s=6e-8)
    workload = Workload(16, ((200, 2000),))
    target = Target(gpu_scenario(drafter=dear_keys, workload=workload, tenants=tenants))
    requests = target.planner.requests
    play(target, 300)
    lengths, skipped = requests["length"][:16], requests["skipped"][:16]
    assert lengths.max() > 1500
    assert (lengths - skipped).max() < 700 if tenants else not skipped.any()

import itertools

import numpy as np
import pytest
from policy.simulated import play, scenario
from policy.simulation.target import Target
from policy.target.planted import commit, plant

from sglang_spec.policy.target.compression import TimeToRead
from sglang_spec.policy.target.drafters import Breaker
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.protocol.messages import MAX_COUNT, Sampling
from sglang_spec.protocol.remote_reqs import REMOTE


def pool_of(count):
    pool = Target(scenario(50, drafters=count)).planner.drafters
    for drafter in pool:
        drafter.link.credit = MAX_COUNT
    return pool


def place(pool, texts):
    for text in texts:
        entry = pool.requests.admit(TargetReq(np.array(text), len(text), MAX_COUNT))
        if drafter := pool.pick(entry):
            drafter.link.open(entry, text, None, 0)
    return loads(pool)


def loads(pool):
    return [len(drafter.link.entries) for drafter in pool]


def score(pool, drafter, hits):
    """Its first choices are right so many times in ten."""
    requests = pool.requests
    entry = requests.admit(TargetReq(np.array([1]), 1, MAX_COUNT))
    requests["link"][entry] = drafter.link.number
    for count in range(300):
        plant(requests, REMOTE, {entry: [(0, 1, 0.5)]})
        commit(requests, pool.calibration, {entry: [int(count % 10 < hits)]})
    requests.remove(entry)


def unrelated(count):
    return [[i] * 300 for i in range(count)]


def test_requests_spread_evenly_over_equal_drafters():
    assert place(pool_of(3), unrelated(12)) == [4, 4, 4]


def test_no_drafter_is_given_more_than_its_room():
    pool = pool_of(2)
    pool.by_address["0"].link.room, pool.by_address["1"].link.room = 0, 5
    assert place(pool, unrelated(12)) == [0, 5]


def test_the_drafter_that_is_right_more_often_gets_more():
    pool = pool_of(2)
    for drafter, hits in zip(pool, (4, 8), strict=True):
        score(pool, drafter, hits)
    poor, good = place(pool, unrelated(20))
    assert good > 2 * poor


def test_a_better_drafter_gets_less_if_it_is_too_slow_to_draft_deep():
    pool = pool_of(2)
    list(pool.outgoing(0.0, next_step_s=0.1, due_s=0.08))
    for drafter, hits, step_s in zip(pool, (7, 8), (0.01, 0.07), strict=True):
        score(pool, drafter, hits)
        drafter.link.step_s = step_s
    quick, slow = place(pool, unrelated(20))
    assert quick > 1.5 * slow > 0


def test_parse_gets_no_whole_answer_from_a_drafter_that_translates():
    pool = pool_of(1)
    pool.by_address["0"].link.is_translated = True
    requests = (TargetReq(np.array([1]), 1, 9, is_whole_answer=whole) for whole in (False, True))
    picked = [pool.pick(pool.requests.admit(request)) for request in requests]
    assert picked == [pool.by_address["0"], None]


def test_requests_with_one_prefix_keep_together_until_that_is_too_uneven():
    pool = pool_of(2)
    place(pool, unrelated(4))
    family = ([99] * 300 + [i] for i in itertools.count())
    assert sorted(place(pool, itertools.islice(family, 4))) == [2, 6]
    assert min(place(pool, itertools.islice(family, 30))) > 10


def test_requests_stay_on_their_drafter_and_move_when_it_goes():
    target = Target(scenario(2, drafters=2))
    pool = target.planner.drafters
    play(target, 3)
    held = [dict(drafter.link.entries) for drafter in pool]
    play(target, 5)
    assert [drafter.link.entries for drafter in pool] == held
    assert loads(pool) == [1, 1]
    pool.remove("0")
    play(target, 10)
    assert loads(pool) == [2]


def pause_after_a_miss(breaker):
    breaker.note_wait(in_time=False)
    for rounds in range(10_000):
        if not breaker.is_open:
            return rounds
        breaker.note_round()
    raise AssertionError("the breaker never closes")


def test_the_breaker_pauses_for_longer_with_each_miss_up_to_a_limit_and_forgives():
    breaker = Breaker()
    pauses = [pause_after_a_miss(breaker) for _ in range(30)]
    assert pauses == sorted(pauses)
    assert 0 < 10 * pauses[1] < pauses[-2] == pauses[-1]
    for _ in range(20):
        breaker.note_wait(in_time=True)
    assert pause_after_a_miss(breaker) == pauses[0]


def test_a_drafter_that_reconnects_is_judged_afresh():
    pool = pool_of(1)
    drafter = pool.by_address["0"]
    score(pool, drafter, hits=0)
    assert pool.hit_rate(drafter) < 0.01
    pool.reset("0", "disconnected")
    assert pool.hit_rate(drafter) == 1


@pytest.mark.parametrize(("is_whole_answer", "temperature"), [(False, 0.6), (True, 0.9)])
def test_only_guesses_are_drawn_at_a_lower_temperature(is_whole_answer, temperature):
    pool, sampling = pool_of(1), Sampling(7, 0.9, 20, 0.95, 0)
    request = TargetReq(np.arange(9), 9, 99, sampling=sampling, is_whole_answer=is_whole_answer)
    pool.place(np.array([pool.requests.admit(request)]), "auto", TimeToRead(1, 1), now=0)
    ((_, message),) = pool.outgoing(0)
    assert message.opens[0].sampling == Sampling(7, pytest.approx(temperature), 20, 0.95, 0)

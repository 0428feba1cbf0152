"""What the drafter computes for whom. Every time here is simulated."""

import collections
import random

import numpy as np
import pytest
from policy.drafter import toy
from policy.drafter.toy import ToyDrafter, ToyTarget, flat_until, random_text

from sglang_spec.config.limits import OF_A_DRAFTER
from sglang_spec.policy.drafter.scheduler import Prefill
from sglang_spec.transport import codec


def connected(drafter, counts, length=4):
    """Targets with so many requests each."""
    rng, targets = random.Random(0), [ToyTarget(drafter, peer) for peer in range(len(counts))]
    for target, count in zip(targets, counts, strict=True):
        target.open(*(random_text(rng, length) for _ in range(count)))
        assert len(target.rows) == count
    return targets


def contend(drafter, targets, rounds):
    """Every target wants more than there is. Gives the steps that each got for its requests."""
    steps, rng = collections.Counter(), random.Random(0)
    for _ in range(rounds):
        for target in targets:
            for text in target.texts.values():
                text += random_text(rng, 1)
            target.ask(depth=8, floor=0.0)
        for _ in range(4):
            drafter.run(work := drafter.plan())
            for row in work.task.rows:
                steps[drafter.sessions.session_of[row].id] += getattr(work.task, "steps", 1)
    return np.array([steps[target.peer] for target in targets])


def crowded():
    return ToyDrafter(toy.GPU._replace(most_requests=24, most_rows=24), slots=20_000, requests=256)


@pytest.mark.parametrize("counts", [[16] * 16, [136] + [8] * 15], ids=["equal", "one has most"])
def test_16_targets_with_256_requests_get_equal_shares(counts):
    drafter = crowded()
    steps = contend(drafter, connected(drafter, counts), rounds=10)
    assert steps.min() > 0.85 * steps.max()


def test_what_one_target_does_not_want_goes_to_the_others():
    drafter = crowded()
    modest, greedy = contend(drafter, connected(drafter, [1, 100]), rounds=5)
    assert greedy > 20 * modest > 0


def test_a_target_that_was_idle_does_not_shut_the_others_out():
    drafter = crowded()
    steady, idle = connected(drafter, [30, 30])
    contend(drafter, [steady], rounds=30)
    contend(drafter, [steady, idle], rounds=4)
    steps = contend(drafter, [steady, idle], rounds=4)
    assert steps.min() > 0.7 * steps.max()


def chunks(profile, busy=False, length=3000):
    """The sizes of the prefill steps for one prompt, but for the last."""
    drafter = ToyDrafter(profile=profile)
    [target] = connected(drafter, [1], length)
    target.ask()
    sizes = []
    while drafter.reqs.cached.max() < length - 1 and drafter.now < 1000:
        drafter.now += profile.seconds[0] * busy
        drafter.budget.note_turn(drafter.now, busy, decoded=1 if busy else None)
        if work := drafter.plan():
            drafter.budget.note_work(drafter.run(work))
            sizes += [work.rows] if isinstance(work.task, Prefill) else []
    assert sum(sizes) > length - 20
    return sizes[:-1]


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "with users"])
@pytest.mark.parametrize("free_rows", [64, 512])
def test_a_prefill_chunk_has_at_least_the_rows_that_cost_nothing(free_rows, busy):
    assert min(chunks(flat_until(free_rows, 0.004, 0.004 / free_rows), busy)) >= free_rows


def test_a_prefill_chunk_is_smaller_where_rows_are_dear_and_where_users_wait():
    dear, cheap = (flat_until(2, 0.004, row_s) for row_s in (1e-4, 1e-5))
    assert 16 < max(chunks(dear)) < min(chunks(cheap)) / 5
    assert max(chunks(cheap, busy=True)) < min(chunks(cheap))


def test_a_long_prompt_does_not_keep_the_other_requests_from_their_drafts():
    drafter = ToyDrafter(profile=flat_until(2, 0.004, 1e-4))
    [target] = connected(drafter, [1])
    target.open(random_text(random.Random(0), 3000))
    target.ask()
    first = [type(work.task) for work in drafter.run_all()[:2]]
    assert first.count(Prefill) == 1


def test_kv_is_shared_only_within_a_session_and_a_salt():
    drafter, start = ToyDrafter(), random_text(random.Random(0), 100)
    ours, theirs = ToyTarget(drafter, 0), ToyTarget(drafter, 1)
    ours.open([*start, 1, 2])
    ours.ask()
    drafter.run_all()
    ours.open([*start, 3, 4])
    ours.open([*start, 3, 4], salt=7)
    theirs.open([*start, 3, 4])
    rows = [ours.rows[1], ours.rows[2], theirs.rows[0]]
    assert drafter.reqs.cached[rows].tolist() == [100, 0, 0]


def limit(drafter, target):
    """As the target hears it."""
    target.send()
    cause = codec.decode_to_target(drafter.outgoing()[-1][1]).limit
    assert cause in ("", *OF_A_DRAFTER)
    return cause


@pytest.mark.parametrize(
    ("cause", "setup"),
    [
        ("", {}),
        ("cap", {"requests": 2}),
        ("kv", {"slots": 100}),
        ("users", {"tenant_slowdown": 0.0}),
    ],
)
def test_the_limit_that_is_named_is_the_true_one_and_only_while_it_holds(cause, setup):
    drafter = ToyDrafter(**setup)
    [target] = connected(drafter, [2])
    drafter.budget.note_turn(drafter.now, cause == "users", None)
    for text in target.texts.values():
        text += [1] * 80
    target.ask()
    drafter.run_all()
    assert limit(drafter, target) == cause
    target.send(closes=[1])
    drafter.budget.note_turn(drafter.now, False, None)
    drafter.now += 10
    assert limit(drafter, target) == ""


def test_a_pause_is_named_at_once_and_ends_at_once():
    drafter = ToyDrafter()
    target = ToyTarget(drafter)
    for requests, cause in ((0, "paused"), (16, "")):
        drafter.sessions.capacity.requests = requests
        assert limit(drafter, target) == cause


def test_one_stall_hardly_moves_the_step_time_but_a_lasting_slowdown_does():
    drafter = ToyDrafter(toy.CPU, flat_until(64, 0.002, 1e-4))
    [target] = connected(drafter, [1])

    def step_s_after(seconds):
        target.texts[0] += [1, 1]
        target.ask()
        work = drafter.plan()
        drafter.run(work._replace(predicted_s=seconds))
        drafter.outgoing()
        return drafter.sessions.capacity.step_s

    assert step_s_after(0.002) == pytest.approx(0.002)
    assert step_s_after(30.0) < 0.004
    assert [step_s_after(0.1) for _ in range(50)][-1] > 0.09


def test_a_profile_from_a_busy_launch_does_not_make_the_drafter_look_slow_for_good():
    drafter, rng = ToyDrafter(), random.Random(0)
    [target], capacity = connected(drafter, [1]), drafter.sessions.capacity
    at_launch = capacity.step_s
    for _ in range(30):
        target.texts[0] += random_text(rng, 1)
        target.ask(depth=4, floor=0.0)
        while work := drafter.plan():
            seconds = at_launch / 3 * getattr(work.task, "steps", 1)
            drafter.scheduler.finish(work, drafter.compute(work.task), seconds, drafter.now)
    drafter.now += 10  # it forgets its latest steps
    for _ in range(2):
        drafter.outgoing()
    assert capacity.step_s < at_launch / 2

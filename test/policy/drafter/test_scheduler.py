"""What the drafter computes for whom. Every time here is simulated."""

import random

import numpy as np
import pytest
from policy.drafter.toy import VOCABULARY, ToyDrafter, ToyTarget, chunks_of, flat_until, random_text

from sglang_spec.config.limits import OF_A_DRAFTER
from sglang_spec.protocol.draft_reqs import MOST_UNREAD


def connected(drafter, counts, length=4):
    """Targets with so many requests each."""
    rng, targets = random.Random(0), [ToyTarget(drafter, peer) for peer in range(len(counts))]
    for target, count in zip(targets, counts, strict=True):
        target.open(*(random_text(rng, length) for _ in range(count)))
        assert len(target.entries) == count
    return targets


def contend(drafter, targets, rounds):
    """Every target wants more than there is. Gives the rows that each got for its requests."""
    rows, rng = np.zeros(len(drafter.targets)), random.Random(0)
    for _ in range(rounds):
        for target in targets:
            for text in target.texts.values():
                text.extend(random_text(rng, 1))
            target.ask(depth=8, floor=0.0, branch=False)
        for step in (step for _ in range(16) for step in drafter.turn()):
            np.add.at(rows, [drafter.sessions.session_of[entry].id for entry in step.entries], 1)
    return rows[[target.peer for target in targets]]


def crowded(step_s=0.004):
    return ToyDrafter(flat_until(256, step_s, 4e-6), most_rows=24, slots=20_000, requests=256)


@pytest.mark.parametrize("counts", [[16] * 16, [136] + [8] * 15], ids=["equal", "one has most"])
def test_16_targets_with_256_requests_get_equal_shares(counts):
    drafter = crowded()
    rows = contend(drafter, connected(drafter, counts), rounds=10)
    assert rows.min() > 0.85 * rows.max()


def test_beside_users_a_target_that_takes_drafts_at_any_price_does_not_shut_another_out():
    drafter = ToyDrafter(flat_until(256, 0.001, 4e-6, key_s=1e-6), slots=20_000, requests=64)
    targets, rng = connected(drafter, [24, 24], length=30), random.Random(0)
    drafter.users = 2
    for turn in range(1200):
        for target, floor in zip(targets, (0.0, 0.05), strict=True):
            if turn % 20 == 0:
                for text in target.texts.values():
                    text.extend(random_text(rng, 1))
                target.ask(depth=8, floor=floor, branch=False)
        drafter.turn()
    sessions = drafter.sessions
    insistent, modest = (sessions.rows_drafted[s.account] for s in sessions.sessions.values())
    assert modest > 0.5 * insistent > 0


def test_what_one_target_does_not_want_goes_to_the_others():
    drafter = crowded()
    modest, greedy = contend(drafter, connected(drafter, [1, 100]), rounds=5)
    assert greedy > 20 * modest > 0


def test_a_target_that_was_idle_does_not_shut_the_others_out():
    drafter = crowded()
    steady, idle = connected(drafter, [30, 30])
    contend(drafter, [steady], rounds=30)
    contend(drafter, [steady, idle], rounds=4)
    rows = contend(drafter, [steady, idle], rounds=4)
    assert rows.min() > 0.7 * rows.max()


def chunks(profile, busy=False, length=3000, prefills=None):
    """The sizes of the prefill steps for one prompt, but for the last."""
    drafter = ToyDrafter(profile, prefills=prefills)
    [target], drafter.users = connected(drafter, [1], length), int(busy)
    target.ask(floor=0.0)
    sizes = chunks_of(drafter.run_all())
    assert sum(sizes) >= length - MOST_UNREAD
    return sizes[:-1]


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "with users"])
@pytest.mark.parametrize("free_rows", [64, 512])
def test_a_prefill_chunk_has_at_least_the_rows_that_cost_nothing(free_rows, busy):
    assert min(chunks(flat_until(free_rows, 0.004, 0.004 / free_rows), busy)) >= free_rows


def test_a_prefill_chunk_is_smaller_where_rows_are_dear_and_where_users_wait():
    dear, cheap = (flat_until(2, 0.004, row_s) for row_s in (1e-4, 1e-5))
    assert 16 < max(chunks(dear)) < min(chunks(cheap)) / 5
    assert max(chunks(cheap, busy=True)) < min(chunks(cheap))


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "with users"])
def test_where_any_prefill_takes_several_steps_a_chunk_has_the_tokens_that_add_little(busy):
    profile, prefills = flat_until(2, 0.0016, 2e-5), {16: 0.007, 1024: 0.007, 2048: 0.014}
    assert max(chunks(profile, busy)) < 300
    assert 1024 < min(chunks(profile, busy, prefills=prefills)) < 1500


@pytest.mark.parametrize(("lag", "is_held_back"), [(1, True), (0, False)])
def test_nothing_comes_between_a_users_prefill_and_the_sending_of_its_token(lag, is_held_back):
    drafter = ToyDrafter(lag=lag)
    [target], drafter.users = connected(drafter, [1], 100), 1
    for _ in range(200):
        drafter.turn()
    target.ask(floor=0.0)
    drafter.decoded = 0
    assert (drafter.turn() == []) == is_held_back
    assert drafter.turn()


def test_a_long_prompt_does_not_keep_the_other_requests_from_their_drafts():
    drafter = ToyDrafter(profile=flat_until(2, 0.004, 1e-4))
    [target] = connected(drafter, [1])
    target.open(random_text(random.Random(0), 3000))
    target.ask()
    assert len(chunks_of(drafter.run_all()[:2])) == 1


def with_users(users, length=4, **setup):
    """A drafter and its target, which has kept asking."""
    drafter, rng = ToyDrafter(**{"tenant_slowdown": 1.0} | setup), random.Random(0)
    [target], drafter.users = connected(drafter, [2], length), users
    for turn in range(200):
        if turn % 5 == 0:
            for text in target.texts.values():
                text.extend(random_text(rng, 1))
            target.ask()
        drafter.turn()
    return drafter, target


def test_drafts_ride_the_users_steps_and_with_no_priority_get_none_of_their_own():
    drafter, target = with_users(2, length=100, draft_priority=False)
    assert drafter.steps("shared") > 50
    assert drafter.steps("alone") == drafter.steps("prefill") == 0
    assert target.nodes > 50


@pytest.mark.parametrize(("step_s", "is_quick"), [(0.001, True), (0.02, False)])
def test_beside_quick_steps_a_pass_has_several_and_is_read_once(step_s, is_quick):
    drafter, _ = with_users(2, profile=flat_until(256, step_s, 4e-6), draft_priority=False)
    steps_a_pass = drafter.steps("shared") / drafter.device.seen["passes"]
    assert steps_a_pass > 2 if is_quick else steps_a_pass == 1


@pytest.mark.parametrize(
    ("step_s", "had_users", "queues"),
    [(0.02, True, False), (0.02, False, True), (0.001, True, True)],
)
def test_no_slow_step_is_queued_behind_another_where_a_user_may_come(step_s, had_users, queues):
    drafter = ToyDrafter(flat_until(256, step_s, 4e-6), lag=1)
    [target] = connected(drafter, [2])
    for now, has_users in ((0.1, had_users), (0.8, False), (1.0, False)):
        drafter.allowance.note_turn(now, has_users, None, is_asked=False)
    target.ask()
    assert drafter.turn()
    assert (drafter.scheduler.passes_to_collect == 0) == queues


@pytest.mark.parametrize("lag", [0, 1])
def test_an_announced_user_does_not_wait_for_our_last_step_to_be_read(lag):
    drafter = ToyDrafter(lag=lag)
    [target] = connected(drafter, [2])
    target.ask()
    assert drafter.turn()
    for drafter.users in (0, 1):
        assert not drafter.turn(is_user_coming=not drafter.users)
        assert len(drafter.device.unread) == lag
    drafter.run_all()
    assert len(target.trees) == 2


def interrupted():
    """A drafter whose users have left after two steps of a pass, and its target."""
    drafter, target = with_users(2, profile=flat_until(256, 0.001, 4e-6), lag=1)
    drafter.run_all()
    for text in target.texts.values():
        text.extend([VOCABULARY + 1])
    target.ask(depth=6, floor=1e-6, branch=False)
    assert len(drafter.turn() + drafter.turn()) == 2
    drafter.users = 0
    assert not drafter.turn()
    return drafter, target


def test_when_users_leave_in_a_pass_its_target_gets_what_there_is_and_nothing_more_runs():
    drafter, target = interrupted()
    assert [max(map(len, tree)) for tree in target.trees.values()] == [2, 2]
    assert (drafter.scheduler.is_asked, drafter.scheduler.is_unfinished) == (False, True)


@pytest.mark.parametrize("users", [0, 1], ids=["none returns", "one returns"])
def test_the_rest_of_such_a_pass_waits_for_a_returning_users_first_token(users):
    drafter, _ = interrupted()
    drafter.users, kind = users, "shared" if users else "alone"
    before = drafter.steps(kind)
    drafter.allowance.note_turn(drafter.device.clock, users > 0, None, is_asked=False)
    drafter.decoded, drafter.device.clock = 0 if users else None, drafter.device.clock + 0.002
    assert not drafter.turn()
    assert len(drafter.run_all()) == drafter.steps(kind) - before == 4


def test_where_only_a_few_rows_are_free_drafts_keep_to_those_and_read_prompts_in_them():
    drafter, target = with_users(1, length=60, profile=flat_until(4, 0.012, 0.003))
    rides = [work for work in drafter.device.work if hasattr(work, "sources")][:40]
    assert (drafter.steps("prefill"), target.nodes > 20) == (0, True)
    assert max(len(step.tokens) for step in rides) == 3


@pytest.mark.parametrize("users", [0, 2])
def test_texts_that_have_run_far_ahead_are_caught_up_with_by_one_prefill_unless_time_is_scarce(
    users,
):
    drafter = ToyDrafter(flat_until(256, 0.001, 4e-6, key_s=3e-8), slots=20_000)
    [target] = connected(drafter, [16], length=1000)
    target.ask()
    drafter.run_all()
    drafter.users = users
    for _ in range(200):
        drafter.turn()
    for more, chunks in ((2, []), (12, [] if users else [16 * 11])):
        for text in target.texts.values():
            text.extend([VOCABULARY + 1] * more)  # which no tree has
        target.ask()
        assert chunks_of(drafter.run_all()) == chunks


@pytest.mark.parametrize("users", [7, 8, 9, 20])
def test_drafts_take_only_the_rows_that_the_users_step_has_left(users):
    drafter, _ = with_users(users, most_rows=8, draft_priority=False)
    assert (drafter.steps("shared") > 0) == (users < 8)


@pytest.mark.parametrize("users", [8, 20])
def test_drafts_get_steps_of_their_own_where_the_users_step_is_full(users):
    drafter, target = with_users(users, most_rows=8, tenant_slowdown=0.2)
    assert (drafter.steps("shared"), target.nodes > 0) == (0, True)


@pytest.mark.parametrize(
    ("options", "most"), [({"max_draft_priority_steps": 3}, 3), ({"draft_priority": False}, 0)]
)
def test_draft_steps_in_a_row_are_capped(options, most):
    drafter = ToyDrafter(tenant_slowdown=10.0, **options)
    [target], drafts, drafter.users = connected(drafter, [1]), drafter.scheduler, 1
    for _ in range(100):
        drafter.turn()
    target.ask(depth=20, floor=0.0, branch=False)
    drafter.deliver()
    for streaks in (1, 2):
        for _ in range(10):
            drafts.collect()
            drafts.choose(drafter.device.clock, None)
            drafts.run()
        assert drafter.steps("alone") == streaks * most
        drafts.note_users_step()


def limit(drafter, target):
    """As the target hears it."""
    target.send()
    drafter.turn()
    assert target.limit in ("", *OF_A_DRAFTER)
    return target.limit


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
    drafter.users = int(cause == "users")
    for text in target.texts.values():
        text.extend([1] * 80)
    target.ask()
    for _ in range(10):
        drafter.turn()
    assert limit(drafter, target) == cause
    target.send(closes=[1])
    drafter.users = 0
    drafter.turn()
    drafter.device.clock += 10
    assert limit(drafter, target) == ""


def test_a_pause_is_named_at_once_and_ends_at_once():
    drafter = ToyDrafter()
    target = ToyTarget(drafter)
    for requests, cause in ((0, "paused"), (16, "")):
        drafter.sessions.capacity.requests = requests
        assert limit(drafter, target) == cause


def step_s_after(drafter, target, seconds):
    """As targets are told, after one step that takes so long."""
    drafter.device.stall_s = seconds - drafter.device.cost.time([0], [0])
    target.texts[0].extend([1])
    target.ask(depth=1)
    assert len(drafter.run_all()) == 1
    return drafter.sessions.capacity.step_s


def test_one_stall_hardly_moves_the_step_time_but_a_lasting_slowdown_does():
    drafter = ToyDrafter(flat_until(64, 0.002, 1e-4))
    [target] = connected(drafter, [1])
    assert step_s_after(drafter, target, 0.002) == pytest.approx(0.002, rel=1e-3)
    assert step_s_after(drafter, target, 30.0) < 0.004
    assert [step_s_after(drafter, target, 0.1) for _ in range(50)][-1] > 0.09


def test_a_profile_from_a_busy_launch_does_not_make_the_drafter_look_slow_for_good():
    drafter = ToyDrafter()
    [target], capacity = connected(drafter, [1]), drafter.sessions.capacity
    at_launch = capacity.step_s
    for _ in range(120):
        step_s_after(drafter, target, at_launch / 3)
    drafter.device.clock += 10  # it forgets its latest steps
    drafter.turn()
    assert capacity.step_s < at_launch / 2

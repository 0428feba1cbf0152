"""Getting a whole draft, against a simulated drafter and clock."""

import math

from policy.simulated import PLAIN_S, scenario

from sglang_spec.cli.plan.target import Target
from sglang_spec.policy.author import PATIENCE_STEPS, Author
from sglang_spec.policy.dispatch import Dispatcher

LENGTH = 100


def write(target, longest=1000, meanwhile=lambda author: None, model=None):
    """The author when it is done, and the time that it took."""
    request = target.running[0] if target.running else target._arrivals()[0]
    target.running = [request]
    dispatcher = Dispatcher(target.pool, (), target.stats)
    author, began = Author(request, dispatcher, longest, model), target.now
    first = target.scripts[request.salt].text[request.prompt_length]
    author.prepare(target.now)
    while not (author.is_complete or author.failure):
        target._send()
        target._await(target.now + PLAIN_S)
        meanwhile(author)
        author.poll(
            first, lambda draft, _: LENGTH if len(draft) >= LENGTH else None, PLAIN_S, target.now
        )
    assert not any(drafter.link.tracks for drafter in target.pool.drafters.values())
    return author, target.now - began


def test_a_whole_draft_comes_at_the_drafters_own_pace():
    author, seconds = write(Target(scenario(draft_step_s=0.01)))
    assert (len(author.draft), author.failure) == (LENGTH, None)
    assert seconds < 1.3 * LENGTH * 0.01


def test_an_overlong_draft_is_given_up():
    assert write(Target(scenario()), longest=50)[0].failure == "overlong"


def test_a_drafter_that_is_lost_midway_is_not_waited_for():
    target = Target(scenario(draft_step_s=0.01))
    author, seconds = write(target, meanwhile=lambda a: a.draft and target.pool.reset("0", "gone"))
    assert (author.failure, seconds < PLAIN_S) == ("drafter_lost", True)


def test_with_no_drafter_that_has_room_nothing_is_waited_for():
    target = Target(scenario())
    target.pool.drafters["0"].link.room = 0
    target.drafters["0"]._next_turn = lambda: math.inf
    author, seconds = write(target)
    assert (author.failure, seconds <= 1.01 * PLAIN_S) == ("no_drafter", True)


def test_only_the_calibrated_model_writes_the_draft():
    target = Target(scenario(draft_step_s=0.01, drafters=2))
    for name, model in (("0", "org/other"), ("1", "/models/Small")):
        target.pool.drafters[name].link.model = model
    assert write(target, model="org/small")[0].is_complete
    assert [drafter.busy_s > 0 for drafter in target.drafters.values()] == [False, True]
    author, seconds = write(target, model="org/third")
    assert (author.failure, seconds <= 1.01 * PLAIN_S) == ("no_drafter", True)


def test_a_drafter_slower_than_the_target_is_given_up_and_then_left_alone():
    target = Target(scenario(draft_step_s=2 * PLAIN_S))
    (first, waited), (second, again) = write(target), write(target)
    assert first.failure == second.failure == "drafter_slow"
    assert again <= 1.01 * PLAIN_S < waited < 2.5 * PATIENCE_STEPS * PLAIN_S


def test_missed_deadlines_of_single_rounds_do_not_bar_a_drafter_from_whole_drafts():
    target = Target(scenario(draft_step_s=0.01))
    for _ in range(8):
        target.pool.drafters["0"].breaker.note_wait(in_time=False)
    author, _ = write(target)
    assert (len(author.draft), author.failure) == (LENGTH, None)

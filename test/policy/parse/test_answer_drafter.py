"""Getting a whole draft, against a simulated drafter and clock."""

import math
import random

import numpy as np
from policy.simulated import PLAIN_S, scenario
from policy.simulation.language import Script
from policy.simulation.target import Target

from sglang_spec.policy.parse.answer_drafter import PATIENCE_STEPS, AnswerDrafter
from sglang_spec.policy.target.requests import TargetReq

PROMPT, LENGTH = 40, 100


def ending(draft, _checked):
    return LENGTH if len(draft) >= LENGTH else None


def drafters(target):
    return target.planner.drafters.by_address


def write(target, longest=1000, meanwhile=lambda author: None, model=None):
    """The `AnswerDrafter` when it is done, and the time that it took."""
    network, began = target.network, target.network.now()
    target.scripts.append(script := Script(target.scenario.language, PROMPT, 200, random.Random(0)))
    request = TargetReq(np.array(script.text[:PROMPT]), PROMPT, len(script.text))
    author = AnswerDrafter(request, target.planner.drafters, longest, model)
    author.prepare(began)
    while not (author.is_complete or author.failure):
        network.send()
        network.receive(PLAIN_S)
        meanwhile(author)
        author.poll(script.text[PROMPT], ending, PLAIN_S, network.now())
    assert not target.planner.requests["depth"].any()
    author.close()
    assert not any(drafter.link.entries for drafter in drafters(target).values())
    assert len(target.planner.requests) == 0
    return author, network.now() - began


def test_a_whole_draft_comes_at_the_drafters_own_pace():
    author, seconds = write(Target(scenario(draft_step_s=0.01)))
    assert (len(author.draft), author.failure) == (LENGTH, None)
    assert seconds < 1.3 * LENGTH * 0.01


def test_an_overlong_draft_is_given_up():
    assert write(Target(scenario()), longest=50)[0].failure == "overlong"


def test_a_drafter_that_is_lost_midway_is_not_waited_for():
    target = Target(scenario(draft_step_s=0.01))
    pool = target.planner.drafters
    author, seconds = write(target, meanwhile=lambda a: a.draft and pool.reset("0", "gone"))
    assert (author.failure, seconds < PLAIN_S) == ("drafter_lost", True)


def test_with_no_drafter_that_has_room_nothing_is_waited_for():
    target = Target(scenario())
    drafters(target)["0"].link.room = 0
    target.drafters["0"]._next_turn = lambda: math.inf
    author, seconds = write(target)
    assert (author.failure, seconds <= 1.01 * PLAIN_S) == ("no_drafter", True)


def test_only_the_calibrated_model_writes_the_draft():
    target = Target(scenario(draft_step_s=0.01, drafters=2))
    for name, model in (("0", "org/other"), ("1", "/models/Small")):
        drafters(target)[name].link.model = model
    assert write(target, model="org/small")[0].is_complete
    assert [drafter.device.busy_s > 0 for drafter in target.drafters.values()] == [False, True]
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
        drafters(target)["0"].breaker.note_wait(in_time=False)
    author, _ = write(target)
    assert (len(author.draft), author.failure) == (LENGTH, None)

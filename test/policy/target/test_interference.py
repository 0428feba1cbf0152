import math
import random

import pytest
from policy.simulated import PLAIN_S, play, scenario
from policy.simulation.scenario import Workload
from policy.simulation.target import Target

from sglang_spec.policy.target.interference import LONGEST_GAP, STALE_AFTER, Interference
from sglang_spec.policy.target.planner import PROBE_ROUNDS


def overlapped_share(overlap, slowdown, rounds, noise=0.05):
    rng, count = random.Random(0), 0
    for _ in range(rounds):
        count += (overlapped := overlap.in_next_round)
        overlap.note_step(overlapped, rng.lognormvariate(0, noise) * (1 + slowdown * overlapped), 1)
    return count / rounds


def test_it_follows_the_interference_there_and_back():
    overlap = Interference()
    for slowdown, rounds_to_notice, share in (
        (0.6, 16, 0),
        (0, 400, 1),
        (0.6, 200, 0),
    ):
        overlapped_share(overlap, slowdown, rounds_to_notice)
        assert overlapped_share(overlap, slowdown, 500) == pytest.approx(share, abs=0.03)


def test_a_core_that_becomes_shared_is_noticed_soon_after_the_next_trial():
    overlap = Interference()
    overlapped_share(overlap, 0, 500)
    overlapped_share(overlap, 1, LONGEST_GAP + 16)
    assert not overlap.pays


def test_noise_alone_does_not_stop_the_overlap():
    assert overlapped_share(Interference(), 0.03, 20_000, noise=0.08) > 0.96


def test_even_steps_are_seldom_given_up_for_a_trial():
    assert overlapped_share(Interference(), 0, 20_000, noise=0.02) > 0.998


def test_a_trial_that_tells_nothing_is_put_off():
    overlap = Interference()
    while overlap.in_next_round:
        overlap.note_step(True, 1, 1)
    overlap.note_step(None, 1, 1)
    assert overlap.in_next_round


def test_a_verdict_that_cannot_be_tested_lapses():
    overlap = Interference()
    overlapped_share(overlap, 0.6, 50)
    assert not overlap.pays
    for _ in range(STALE_AFTER + 1):
        overlap.note_step(None, 1, 1)
    assert overlap.pays


class Crowded(Target):
    """A verify takes 60% longer while the drafter works. Simulated."""

    def decode(self):
        def time(*shape):
            busy = self.planner.latest.overlaps and self.planner.latest.wants_drafts
            return type(self.true_cost).time(self.true_cost, *shape) * (1.6 if busy else 1)

        self.true_cost.time = time
        super().decode()


def test_auto_takes_turns_with_a_drafter_that_slows_the_verify():
    auto, ordinary, parallel = (
        play(Crowded(scenario(options={"mode": mode})), 300)[0]
        for mode in ("auto", "ordinary", "parallel")
    )
    assert auto > 0.95 * ordinary > 1.2 * parallel


@pytest.mark.parametrize(
    ("draft_step_s", "lengths", "is_sent"),
    [(0.19, (40, 200), False), (0.01, (40, 200), True), (0.01, (2000, 10), False)],
)
def test_on_a_shared_processor_a_prompt_is_sent_only_to_a_drafter_that_repays_its_time(
    draft_step_s, lengths, is_sent
):
    target = Target(scenario(draft_step_s=draft_step_s, workload=Workload(1, (lengths,))))
    target.planner.drafters.add("one that is down, and so has named no costs")
    target.planner._interference.pays = False
    target.planner._rounds = PROBE_ROUNDS  # a probe is sent in any case
    play(target, 3)
    assert (target.stats.counters["prompt_tokens", "sent"] > 0) == is_sent


def test_a_drafter_that_takes_turns_is_waited_for_if_one_step_of_it_pays():
    """Nothing else would bring drafts, or correct a step time that dates from a crowded moment."""
    target = Target(scenario(draft_step_s=0.4 * PLAIN_S, options={"lookup": "off"}))
    play(target, 30)
    interference, planner = target.planner._interference, target.planner
    interference.pays, interference._until_trial = False, 1
    interference.note_step = lambda *_: None
    planner._surplus_s = lambda *_: math.inf
    assert play(target, 30)[1] > 0.5

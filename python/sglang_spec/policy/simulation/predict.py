"""The questions that are put to the simulation."""

import dataclasses

import msgspec

from sglang_spec.policy.simulation.bound import Ideal
from sglang_spec.policy.simulation.language import Language
from sglang_spec.policy.simulation.plain import PlainTarget
from sglang_spec.policy.simulation.scenario import Scenario
from sglang_spec.policy.simulation.target import Target

ENOUGH = 0.95  # of the speedup with all the drafters that are tried
MIN_HIT_RATE, MAX_HIT_RATE = 0.01, 0.99
_FIT_STEPS = 4


class Predicted(msgspec.Struct):
    plain_tokens_per_s: float
    speedup: float
    bound: float
    accept_length: float
    waiting_share: float  # of the time of decoding
    drafter_busy_share: float
    drafters_needed: int | None = None
    speedup_with_needed: float | None = None
    tenant_slowdown: float | None = None  # on the drafter whose users lose most


def predict(scenario: Scenario, most_drafters: int = 0) -> Predicted:
    """With `most_drafters`, also finds how many of them are worth having."""
    plain, target = PlainTarget(scenario).run().tokens_per_s, Target(scenario)
    totals = target.run()
    prediction = Predicted(
        plain_tokens_per_s=plain,
        speedup=totals.tokens_per_s / plain,
        bound=Ideal(scenario).run().tokens_per_s / plain,
        accept_length=totals.accept_length,
        waiting_share=target.stats.counters["round_seconds", "wait"] / totals.seconds,
        drafter_busy_share=target.drafter_busy_share,
    )
    losses = (d.device.busy_s / d.users_s for d in target.drafters.values() if d.users_s)
    prediction.tenant_slowdown = max(losses, default=None)
    if most_drafters:
        count, speed = _drafters_needed(scenario, totals.tokens_per_s, most_drafters)
        prediction.drafters_needed, prediction.speedup_with_needed = count, speed / plain
    return prediction


def _drafters_needed(scenario: Scenario, known_speed: float, most: int) -> tuple[int, float]:
    speeds = {scenario.drafters: known_speed}

    def speed(count: int) -> float:
        if count not in speeds:
            speeds[count] = Target(dataclasses.replace(scenario, drafters=count)).run().tokens_per_s
        return speeds[count]

    # A request stays on one drafter, so more drafters than users bring nothing.
    low, high = 0, min(most, scenario.workload.users)
    goal = ENOUGH * speed(high)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if speed(middle) >= goal else (middle + 1, high)
    return high, speed(high)


def fit(scenario: Scenario, accepted_per_draft: float) -> Language:
    """The hit rate at which the simulated target accepts as much of a draft as the real one did.

    The real one's hit rate cannot be read off, because it verifies only the drafts that it likes.
    """

    def language(odds: float) -> Language:
        hit_rate = min(MAX_HIT_RATE, max(MIN_HIT_RATE, odds / (1 + odds)))
        return dataclasses.replace(scenario.language, hit_rate=hit_rate)

    # An endless chain would yield the odds of a hit, so these are scaled by the shortfall.
    odds, tried = accepted_per_draft, []
    for _ in range(_FIT_STEPS):
        run = Target(dataclasses.replace(scenario, language=language(odds))).run()
        shortfall = (accepted_per_draft + 0.01) / (run.accepted_per_draft + 0.01)
        tried.append((abs(shortfall - 1), odds))
        if tried[-1][0] < 0.01:
            break
        odds *= min(4.0, shortfall**1.8)
    return language(min(tried)[1])

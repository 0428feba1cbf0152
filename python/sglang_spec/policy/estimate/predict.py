"""The questions that are put to the formula."""

import bisect
import dataclasses
import heapq
from typing import NamedTuple

import msgspec

from sglang_spec.policy.estimate.rounds import Alone, Drafted, Scenario

ENOUGH = 0.95  # of the speed with all the drafters that are tried
WORTHWHILE = 1.05  # a smaller lead does not pay for another model or another server
HIT_RATES = [percent / 100 for percent in range(1, 100)]


class Sides(NamedTuple):
    ours: Scenario
    standalone: Scenario  # has the drafter as it runs on the target, and the batch that then fits


class Predicted(msgspec.Struct):
    plain_tokens_per_s: float
    speedup: float
    bound: float
    accept_length: float
    waiting_share: float  # of the time of decoding
    drafter_busy_share: float
    drafters_needed: int | None = None
    speedup_with_needed: float | None = None
    tenant_slowdown: float | None = None
    standalone_speedup: float | None = None  # None if the target has no room for that drafter
    running: int | None = None  # requests: the others wait for KV
    standalone_running: int | None = None


def predict(sides: Sides, most_drafters: int = 0, fill: float = 1.0) -> Predicted:
    """`fill` is the mean batch with drafts, over that of plain decoding."""
    scenario, standalone = sides
    alone, best = Alone(scenario), Drafted(scenario).best()
    plain = alone.plain.rate
    predicted = Predicted(
        plain_tokens_per_s=scenario.batch * plain,
        speedup=fill * best.rate / plain,
        bound=alone.bound().rate / plain,
        accept_length=best.tokens,
        waiting_share=best.wait_s / best.seconds,
        drafter_busy_share=min(1.0, best.drafter_s / best.seconds),
        running=scenario.batch,
        standalone_running=standalone.batch,
    )
    if scenario.tenants:
        predicted.tenant_slowdown = best.drafter_s / (best.seconds - best.drafter_s)
    if standalone.batch:
        tokens_per_s = fill * standalone.batch * Alone(standalone).standalone().rate
        predicted.standalone_speedup = tokens_per_s / predicted.plain_tokens_per_s
    if most_drafters:
        count, rate = _drafters_needed(scenario, most_drafters)
        predicted.drafters_needed, predicted.speedup_with_needed = count, rate / plain
    return predicted


def _drafters_needed(scenario: Scenario, most: int) -> tuple[int, float]:
    def rate(drafters: int) -> float:
        return Drafted(dataclasses.replace(scenario, drafters=drafters)).best().rate

    count = bisect.bisect_left(range(most), ENOUGH * rate(most), key=rate)
    return count, rate(count)


def better_buy(local: float, remote: float, overall: float) -> str:
    """By their speedups. The last is the remote one's if its drafters' GPUs are counted."""
    stock, speedup = ("local drafter", local) if local > WORTHWHILE else ("plain decoding", 1.0)
    if remote <= WORTHWHILE * speedup:
        return stock
    return "remote drafter" if overall > speedup else f"remote on a spare GPU, else {stock}"


def plain_batch(answers: list[int], users: int) -> float:
    """The mean batch while so many users get answers of those lengths by plain decoding."""
    ends = [0] * users
    for tokens in answers:
        heapq.heapreplace(ends, ends[0] + tokens)
    return sum(answers) / max(ends)


def fit_hit_rate(scenario: Scenario, accept_length: float) -> float:
    """At which the formula gives the accept length of a real run.

    A real target's hit rate cannot be read off, because it verifies only the drafts that it likes.
    """

    def error(hit_rate: float) -> float:
        best = Drafted(dataclasses.replace(scenario, hit_rate=hit_rate)).best()
        return abs(best.tokens - accept_length)

    return min(HIT_RATES, key=error)

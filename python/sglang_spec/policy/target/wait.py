"""Whether a round waits for the drafts that are missing.

With batch B and accepted length L, a batch whose drafts are all there yields B (L - 1) draft
tokens. The rollback share r is the part of those that only waiting would bring. Waiting W seconds
costs `rate` x W tokens, so it pays when r > r* = rate W / (B (L - 1)). docs/how-it-works.md
shows that this is SPECTRE's threshold.
"""

import itertools
from typing import NamedTuple

import numpy as np

from sglang_spec.policy.target.drafters import Drafter, Drafters
from sglang_spec.policy.target.round import Plan
from sglang_spec.policy.target.trees import Drafts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Bools, Ints, compiled
from sglang_spec.protocol.remote_reqs import Facts, is_ready

MAX_WAIT_STEPS = 10  # no drafter's word about its own speed makes us wait longer than this
HOPED = 0.85  # the most that a drafter's first choice is taken to be right
START_STEPS = 1.0  # of the drafter's, that pass before its first one for us begins
ROW_WORTH = 0.55  # the most tokens that waiting adds for each row, where a drafter has few to give
SLACK_REQUESTS = 64  # whose rows take about as long as a step of a drafter's users


class Outlook(NamedTuple):
    """What waiting would bring, if it went on for the best number of draft steps."""

    gain: float  # tokens, net of the cost of verifying them
    wait_s: float
    awaited: Array  # places in the batch
    drafters: list[Drafter]
    any_empty: bool  # one of those requests has no draft at all


def outlook(
    plan: Plan, wanted: Array, drafters: Drafters, waited_s: float | None
) -> Outlook | None:
    """None if nothing could come. The target never waits for a drafter's prefill."""
    round_, requests, entries = plan.round, drafters.requests, plan.round.entries
    prompt = [
        drafter for drafter in drafters if drafter.link.entries and not drafter.breaker.is_open
    ]
    able = wanted & drafters.held_by(prompt, entries)
    awaited, unguessed, any_empty = _gaps(
        requests.facts, entries, plan.drafts, able, waited_s is None
    )
    if not len(awaited):
        return None
    if len(prompt) > 1:
        prompt = [drafters.by_number[n] for n in set(requests["link"][entries[awaited]].tolist())]
    step_s = max(drafter.link.step_s for drafter in prompt)
    is_idle = round_.options.mode == "auto" and not round_.overlaps  # it has left us its processor
    start_s = max(d.link.round_trip_s for d in prompt) + START_STEPS * step_s * (not is_idle)
    hit_rate = min(HOPED, min(map(drafters.hit_rate, prompt)) + 0.05)
    steps, left_s = round_.options.num_steps, max(0.0, start_s - (waited_s or 0.0))
    hopes = itertools.accumulate(unguessed * hit_rate ** (step + 1) for step in range(steps))
    if all(hope < round_.rate * (left_s + step_s * n) for n, hope in enumerate(hopes, 1)):
        # No wait could pay even with free rows, so the gap is spared the budget's forecast.
        return Outlook(unguessed * hit_rate, left_s + step_s, awaited, prompt, any_empty)
    now, *later = round_.budget.forecast(plan.drafts, awaited, hit_rate, steps).tolist()
    best = max(range(steps), key=lambda step: later[step] - round_.rate * step_s * step)
    wait_s = left_s + step_s * (best + 1)
    gain = later[best] - now
    if all(drafter.link.limit == "users" for drafter in prompt):  # it passes requests over
        held = requests.drafters_lengths(entries).mean()
        rows = sum((round_.plain_s + wait_s) / max(1e-9, d.link.key_s * held) for d in prompt)
        gain = min(gain, ROW_WORTH * rows)
    return Outlook(gain, wait_s, awaited, prompt, any_empty)


@compiled
def _gaps(
    facts: Facts, entries: Ints, drafts: Drafts, able: Bools, may_ask: bool
) -> tuple[Array, float, bool]:
    """The places whose drafts could go on, the chance that is unguessed, and if one has none."""
    places, count, total, any_empty = np.empty(len(entries), np.int64), 0, 0.0, False
    for place, entry in enumerate(entries):
        req, unguessed = facts[entry], drafts[place]["unguessed"].sum()
        if able[place] and is_ready(req) and unguessed > 0 and (may_ask or not req.is_done):
            places[count], count, total = place, count + 1, total + unguessed
            any_empty = any_empty or drafts[place, 1].survival == 0
    return places[:count], total, any_empty


def due_s(seen: Outlook) -> float:
    """A drafter with users reports their step's time, to which our rows add. It begins no step
    that would end late, and so needs some slack to take as many as we wait for."""
    step_s = max(d.link.step_s * (d.crowded > 0) for d in seen.drafters)
    return seen.wait_s + step_s * min(1.0, len(seen.awaited) / SLACK_REQUESTS)


def patience_s(seen: Outlook) -> float:
    """For which a wait goes on without its drafts getting any better."""
    return seen.wait_s + 2 * max(d.link.round_trip_s + d.link.step_s for d in seen.drafters)

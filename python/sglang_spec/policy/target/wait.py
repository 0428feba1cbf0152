"""Whether a round waits for the drafts that are missing, and for how long.

With batch B and accepted length L, a batch whose drafts are all there yields B (L - 1) draft
tokens. The rollback share r is the part of those that only waiting would bring. Waiting W seconds
costs `rate` x W tokens, so it pays when r > r* = rate W / (B (L - 1)). docs/how-it-works.md
shows that this is SPECTRE's threshold.
"""

from typing import NamedTuple

import numpy as np

from sglang_spec.policy.target.pool import Drafter, Pool
from sglang_spec.policy.target.round import Plan, Round
from sglang_spec.protocol.arrays import Array

MAX_WAIT_STEPS = 10  # no drafter's word about its own speed makes us wait longer than this
ENOUGH_PROGRESS = 0.5  # of what the time waited is worth
# Near the threshold both modes are equally good, so stay with the last one.
HYSTERESIS = 0.1
# Only a round that waits can time the round trip. Such probes take this share of the time.
PROBE_SHARE = 0.005
# After a step with no draft the outcome is easier to foresee, which makes up for some of the loss.
LASTING_GAIN = 0.8
_OVERRUN_WEIGHT, _OVERRUN_MEMORY = 0.05, 0.997  # for each wait, and for each round without one


class Outlook(NamedTuple):
    """What waiting would bring, if it went on for the best number of draft steps."""

    gain: float  # tokens, net of the cost of verifying them
    wait_s: float
    awaited: Array  # [requests]
    drafters: list[Drafter]
    any_empty: bool  # one of those requests has no draft from its drafter at all


def outlook(
    plan: Plan, wanted: Array, pool: Pool, head_gain: Array | None, now: float
) -> Outlook | None:
    """None if nothing could come. The target never waits for a drafter's prefill."""
    round_, trees, requests, rows = plan.round, plan.trees, pool.requests, plan.round.rows
    # One that is short of time may leave an ask lying, and does more good by drafting ahead.
    prompt = (d for d in pool.drafters.values() if d.link.limit != "users" or not round_.overlaps)
    drafters = [d for d in prompt if d.link.rows and not d.breaker.is_open]
    asked = (requests.asked_length[rows] == plan.lengths) & (requests.outcomes[rows] == 0)
    asked &= requests.depth[rows] > 0
    able = wanted & requests.is_ready(rows) & ~(asked & requests.done[rows])
    able &= pool.held_by(drafters, rows) & (round_.kv_limits > plan.lengths)
    tips = trees.survivals * (trees.unfinished & (trees.survivals >= round_.asking_price))
    # The chance that the text gets to where the drafter has yet to go on from.
    reach = np.where(trees.has_model, tips.sum(1), requests.room(rows) > 0) * able
    if not (awaited := reach > 0).any():
        return None
    numbers = set(requests.link[rows[awaited]].tolist())
    drafters = [pool.by_number[number] for number in numbers]
    step_s = max(d.link.step_s for d in drafters)
    trip_s = max(d.link.round_trip_s for d in drafters)
    if asked[awaited].all():
        trip_s = max(0.0, trip_s - (now - requests.asked_at[rows[awaited]].max()))
    decay = min(0.85, min(map(pool.hit_rate, drafters)) + 0.05)
    gains = _gains_by_steps(plan, reach, tips, decay)
    if head_gain is not None:  # only what waiting adds to the head's drafts is a gain
        gains = gains - np.maximum(0, head_gain - trees.profits(round_.price))[awaited].sum()
    waits = trip_s + step_s * np.arange(1, len(gains) + 1)
    best = (gains - round_.rate * waits).argmax()
    any_empty = not trees.has_model[awaited].all()
    return Outlook(max(0.0, float(gains[best])), float(waits[best]), awaited, drafters, any_empty)


def _gains_by_steps(plan: Plan, reach: Array, tips: Array, decay: float) -> Array:
    round_, trees, options = plan.round, plan.trees, plan.round.options
    steps = np.arange(1, options.num_steps + 1)
    depths = (tips * (trees.depths + 1)).sum(1) / np.maximum(reach, 1e-9)
    hoped = reach[:, None] * decay**steps * (depths[:, None] + steps < options.num_steps + 0.5)
    survivals = -np.sort(-np.concatenate((trees.survivals, hoped), 1))
    survivals = survivals[:, : options.num_draft_tokens - 1]
    total = round_.budget.choose(survivals, round_.share).profit - plan.choice.profit
    # The budget knows how much all the steps bring. Each step gets its part by its tokens' worth.
    parts = np.maximum(0, hoped - round_.asking_price).sum(0).cumsum()
    gains: Array = LASTING_GAIN * max(0.0, total) * parts / max(parts[-1], 1e-9)
    return gains


class Switch:
    """The choice that a round makes first. When drafts arrive, the plain rule decides."""

    def __init__(self) -> None:
        self.rollback_share = self.threshold = 0.0
        self._waited_last = True
        self._unprobed_s = self._overrun_s = 0.0

    @property
    def overrun_s(self) -> float:
        """By how much waits have lately turned out worse than their outlook."""
        return max(0.0, self._overrun_s)

    def note_wait(self, seen: Outlook, round_: Round, profit: float, seconds: float) -> None:
        """A wait that began with this outlook took `seconds`, and added `profit`."""
        overrun_s = seconds - seen.wait_s + (seen.gain - LASTING_GAIN * profit) / round_.rate
        self._overrun_s += _OVERRUN_WEIGHT * (min(overrun_s, round_.plain_s) - self._overrun_s)

    def should_wait(self, gain: float, cost: float, full_yield: float) -> bool:
        """`gain` and `cost` are in tokens, and `full_yield` is B (L - 1)."""
        self.rollback_share, self.threshold = min(1.0, gain / full_yield), cost / full_yield
        self._waited_last = gain > cost * (1 + (-HYSTERESIS if self._waited_last else HYSTERESIS))
        return self._waited_last

    def is_probe_due(self, wait_s: float) -> bool:
        return wait_s < PROBE_SHARE * self._unprobed_s

    def note_round(self, seconds: float, waited: bool) -> None:
        self._unprobed_s = 0.0 if waited else self._unprobed_s + seconds
        self._overrun_s *= 1.0 if waited else _OVERRUN_MEMORY


class Deadline:
    """The end of one round's waiting."""

    def __init__(self, plan: Plan, now: float) -> None:
        self._latest = now + MAX_WAIT_STEPS * plan.round.plain_s
        self.at = self._moved_at = now
        self._profit = -np.inf

    def move(self, plan: Plan, seen: Outlook, pays: bool, now: float) -> None:
        """A drafter whose trees keep earning their time is not late, however long they get."""
        round_, earned = plan.round, plan.choice.profit - self._profit
        if earned <= ENOUGH_PROGRESS * round_.rate * (now - self._moved_at):
            return
        steps = round_.options.num_steps + 1
        longest_s = 2 * max(d.link.round_trip_s + steps * d.link.step_s for d in seen.drafters)
        if pays and round_.share is None and round_.options.mode == "auto":
            longest_s = min(longest_s, round_.plain_s + seen.wait_s)
        self.at = min(self._latest, max(self.at, now + longest_s))
        self._moved_at, self._profit = now, plan.choice.profit

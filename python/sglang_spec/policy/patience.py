"""Whether a round waits for the drafts that are missing, and until when."""

from sglang_spec.policy import budget
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.mode import Outlook, Switch
from sglang_spec.policy.pool import Drafter
from sglang_spec.policy.round import Round
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.tree import profit

MAX_WAIT_STEPS = 10  # no drafter's word about its own speed makes us wait longer than this
ENOUGH_PROGRESS = 0.5  # of what the time waited is worth


class Patience:
    def __init__(self, cost: CostModel, stats: Stats) -> None:
        self._cost, self._stats = cost, stats
        self.switch = Switch()

    def left(self, round_: Round, accept_length: float, now: float) -> float:
        if round_.options.mode == "parallel" or round_.options.state != "on":
            return 0.0
        missing = {i: d for i in range(len(round_.requests)) if (d := _awaited(round_, i))}
        if not missing:
            return 0.0
        outlook = max(
            (self._outlook(round_, missing, steps, now) for steps in (1, 3)),
            key=lambda outlook: outlook.gain / max(outlook.wait_s, 1e-9),
        )
        full_yield = len(round_.requests) * max(0.1, accept_length - 1)
        first = round_.deadline is None
        pays = self.switch.should_wait(outlook, round_.rate, full_yield, first=first)
        if not (pays or self._must_wait(round_, missing, outlook)):
            return 0.0
        drafters = set(missing.values())
        if first:
            round_.awaited = drafters
        if round_.deadline is None or _has_advanced(round_, now):
            deadline = now + _longest_wait(round_, drafters, outlook if pays else None)
            latest = round_.started_at + MAX_WAIT_STEPS * round_.plain_s
            round_.deadline = min(latest, max(deadline, round_.deadline or 0.0))
            round_.progress = now, round_.choice.profit
        if now >= round_.deadline:
            self._stats.count("missed_deadlines")
            for drafter in drafters:
                drafter.breaker.note_wait(in_time=False)
            round_.awaited = round_.awaited - drafters
        return max(0.0, round_.deadline - now)

    def _must_wait(self, round_: Round, missing: dict[int, Drafter], outlook: Outlook) -> bool:
        empty = any(round_.trees[i].frontier[0][1] == 0 for i in missing)
        if round_.options.mode == "ordinary":
            return empty or round_.share is not None
        return empty and self.switch.is_probe_due(outlook)

    def _outlook(
        self, round_: Round, missing: dict[int, Drafter], steps: int, now: float
    ) -> Outlook:
        """What waiting for so many more draft steps would bring."""
        options, wait_s = round_.options, 0.0
        survivals = [tree.survivals for tree in round_.trees]
        for i, drafter in missing.items():
            track = round_.requests[i].track
            assert track is not None
            decay = min(0.85, drafter.calibration.hit_rate + 0.05)
            hoped = [
                survival * decay**step
                for survival, depth, _ in round_.trees[i].frontier
                if survival >= track.wish.floor
                for step in range(1, min(steps, options.num_steps - depth) + 1)
            ]
            survivals[i] = sorted(survivals[i] + hoped, reverse=True)[
                : options.num_draft_tokens - 1
            ]
            in_flight_s = max(0.0, track.asked_at + track.link.round_trip_s - now)
            wait_s = max(wait_s, in_flight_s + steps * track.link.step_s)
        choice = budget.choose(survivals, round_.contexts, self._cost, round_.rate, round_.share)
        # Where the head could draft instead, only what waiting adds to that is a gain.
        instead = sum(
            max(0.0, round_.head_gain - profit(round_.trees[i].survivals, round_.price))
            for i in (missing if round_.head_gain > 0 else ())
        )
        return Outlook(max(0.0, choice.profit - round_.choice.profit - instead), wait_s)


def _awaited(round_: Round, index: int) -> Drafter | None:
    """Whose guesses for a request are on their way. The target never waits for a prefill."""
    track, drafter = round_.requests[index].track, round_.requests[index].drafter
    if not (track and drafter and track.ready and round_.trees[index].frontier):
        return None
    return None if track.done or track.lost or drafter.breaker.is_open else drafter


def _has_advanced(round_: Round, now: float) -> bool:
    """A drafter whose guesses keep earning their time is not late, however long its draft gets."""
    since, profit_then = round_.progress
    return round_.choice.profit - profit_then > ENOUGH_PROGRESS * round_.rate * (now - since)


def _longest_wait(round_: Round, drafters: set[Drafter], paying: Outlook | None) -> float:
    steps = round_.options.num_steps + 1
    usual = max(d.link.round_trip_s + steps * d.link.step_s for d in drafters)
    if paying and round_.share is None and round_.options.mode == "auto":
        return min(2 * usual, round_.plain_s + paying.wait_s)
    return 2 * usual

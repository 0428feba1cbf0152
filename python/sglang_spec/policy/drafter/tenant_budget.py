"""How much time drafting may take from the server's own users, its tenants.

What they lose is measured: it is how much longer the scheduler's loop takes for their steps than
it does when nothing is drafted, so the host's work counts as well as the device's. Each second of
their steps earns drafting `tenant_slowdown` seconds of credit, and what they lose spends it.
"""

import math

from sglang_spec.config.options import Options
from sglang_spec.policy.stats import blend

MARGIN = 0.7  # of the allowance: some costs, such as evicted CPU caches, outlast the measuring
BANK_S, BANK_STEPS = 0.3, 8  # credit is saved up over so much of the tenants' time
SHORT_SHARE = 0.7  # of a full bank
BUSY_MEMORY_S, LONG_MEMORY_S = 4.0, 60.0
EXPECTED_SHARE = 0.01  # with tenants for this much of the last minute, the next may come any time
RETURN_S = 0.05  # a client that asks again at once is back within this, and must find no pass
_BASELINE_PERIOD = 32  # turns, after which drafting pauses to show what a step costs without it


def _size_class(batch: int) -> int:
    """Steps of one class take about as long."""
    return round(8 * math.log(batch))


class TenantBudget:
    def __init__(self, options: Options, lag: int) -> None:
        """With the overlap scheduler, work delays the loop up to `lag` turns later."""
        self.options, self._lag = options, lag
        self.busy = False  # tenants have work
        self.busy_share = self._long_share = 0.0
        self.tenant_s = self.taken_s = 0.0  # running totals
        self.step_s = 0.0  # of the tenants, without drafting
        self.credit_s = 0.0
        self._first_token_s, self._idle_s = 0.0, math.inf
        self._undisturbed_s: dict[int, float] = {}  # a turn, by the class of its decode step
        self._size: int | None = None
        self._turn_at: float | None = None
        self._worked_s = self._recent_work_s = 0.0
        self._disturbed_turns = self._since_baseline = self._streak = 0

    @property
    def allowance(self) -> float:
        return MARGIN * self.options.tenant_slowdown

    @property
    def bank_s(self) -> float:
        return self.allowance * max(BANK_S, BANK_STEPS * self.step_s)

    @property
    def has_credit(self) -> bool:
        if not self.busy:
            return self.credit_s >= 0 and self._idle_s >= RETURN_S
        period = _BASELINE_PERIOD if self._size in self._undisturbed_s else 1
        return self.credit_s > 0 and self._since_baseline < period

    @property
    def is_short(self) -> bool:
        """Drafting has lately spent about all that it has earned."""
        return self.busy and self.credit_s < SHORT_SHARE * self.bank_s

    @property
    def steps_alone(self) -> int:
        """How many more draft steps of their own may go before the tenants' next step."""
        options = self.options
        return (options.max_draft_priority_steps - self._streak) * options.draft_priority

    @property
    def longest_s(self) -> float:
        """For a pass with no tenant here. One who arrives waits for it, on average half of it."""
        if self._long_share < EXPECTED_SHARE:
            return math.inf
        return 2 * self.options.tenant_slowdown * self._first_token_s

    def note_work(self, seconds: float) -> None:
        """Something was done for a target. `seconds` is what it would cost if none was hidden."""
        self._worked_s += seconds
        self._recent_work_s += seconds
        self._disturbed_turns = self._lag + 1

    def note_steps_alone(self, steps: int) -> None:
        self._streak += steps

    def note_turn(self, now: float, busy: bool, decoded: int | None) -> None:
        """`decoded` is the size of the last turn's step: 0 for a prefill, and None for no step."""
        turn_s, self._turn_at = now - (self._turn_at or now), now
        self.busy_share += min(1.0, turn_s / BUSY_MEMORY_S) * (self.busy - self.busy_share)
        self._long_share += min(1.0, turn_s / LONG_MEMORY_S) * (self.busy - self._long_share)
        if self.busy:
            lost_s = self._measure(turn_s, decoded)
            self.tenant_s += turn_s - lost_s
            self._spend(lost_s - self.allowance * (turn_s - lost_s))
            self.taken_s += lost_s
        elif busy:  # they arrived at some time during the last turn's work
            self._spend(self._worked_s / 2)
            self.taken_s += self._worked_s / 2
        else:
            self.credit_s = min(self.credit_s + turn_s, max(0.0, self.credit_s))
        self._disturbed_turns = max(0, self._disturbed_turns - 1)
        if not self._disturbed_turns:
            self._recent_work_s = 0.0
        if decoded is not None or not busy:
            self._streak = 0
        self._idle_s = 0.0 if self.busy else self._idle_s + turn_s
        self.busy, self._worked_s = busy, 0.0

    def _spend(self, seconds: float) -> None:
        self.credit_s = min(self.credit_s - seconds, self.bank_s)

    def _measure(self, turn_s: float, decoded: int | None) -> float:
        """What the tenants lost in the last turn."""
        size = _size_class(decoded) if decoded else None
        steady, self._size = size is not None and size == self._size, size
        usual_s = self._undisturbed_s.get(size or 0, 0.0) if steady else 0.0
        self._since_baseline = self._since_baseline + 1 if self._disturbed_turns else 0
        if decoded == 0:  # with the overlap scheduler, its token is there a turn later
            self._first_token_s = blend(self._first_token_s, turn_s + self.step_s, 0.1)
        if self._disturbed_turns:
            # A stall that is far longer than our work has some other cause.
            lost_s = min(turn_s - usual_s, 2 * self._recent_work_s)
            return lost_s if usual_s else min(self._worked_s, turn_s)
        if steady:
            sample_s = min(turn_s, 1.5 * usual_s or turn_s)
            weight = 0.5 if sample_s < usual_s / 1.5 else 0.1
            self.step_s = self._undisturbed_s[size or 0] = blend(usual_s, sample_s, weight)
        return 0.0

"""On the drafter: how much time drafting may take from the server's own users, its tenants.

Each second of their steps earns drafting `tenant_slowdown` seconds of credit, and everything done
for a target while they are waiting spends it. Rows added to their own decode steps cost least, so
those come first. With less credit drafts get shorter, and with no idle time new ones are refused.
"""

from sglang_spec.config.options import Options
from sglang_spec.policy.stats import blend

MARGIN = 0.7  # of the allowance: some costs, such as evicted CPU caches, cannot be timed
MIN_CHUNK = 16
SATURATED = 0.9  # share of recent time with tenants, above which no new request is taken
BUSY_MEMORY_S = 4.0
TENANT_MEMORY_S = 60.0
_BASELINE_PERIOD = 8  # every so many tenant steps run alone, to show what they cost alone
_MAX_JUMP = 4


def _follow(usual_s: float, seconds: float, weight: float) -> float:
    """One stall must not make us seem too slow to be asked, for then no step would correct it."""
    return blend(usual_s, min(seconds, _MAX_JUMP * usual_s) if usual_s else seconds, weight)


class Priority:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.step_s = self.prefill_s = self.busy_share = 0.0
        self.tenant_s = self.taken_s = 0.0  # running totals
        self._credit_s = 0.0
        self._streak = self._shared_streak = 0
        self._alone_s: dict[int, float] = {}  # a tenant decode step, by batch size
        self._tenant_seen_at = self._clock = -TENANT_MEMORY_S
        self._busy = False

    @property
    def is_saturated(self) -> bool:
        return self.busy_share > SATURATED and self.options.tenant_slowdown < 1

    @property
    def expected_step_s(self) -> float:
        """The time from one draft step to the next, as a target will find it."""
        if not self._busy:
            return self.step_s
        return 1.5 * max(self.step_s, min(self._alone_s.values(), default=0.0))

    def note_turn(self, now: float, busy: bool) -> None:
        """`busy` says that tenants have work."""
        weight = min(1.0, (now - self._clock) / BUSY_MEMORY_S)
        self.busy_share += weight * (self._busy - self.busy_share)
        self._clock, self._busy = now, busy
        if busy:
            self._tenant_seen_at = now
        else:
            self._streak = 0
            self._credit_s = max(self._credit_s, -self.step_s)

    def may_step_alone(self) -> bool:
        if not self._busy:
            return True
        capped = self._streak >= self.options.max_draft_priority_steps
        return self.options.draft_priority and not capped and self._credit_s > 1.5 * self.step_s

    def chunk(self) -> int:
        """Tokens of prefill in one step. A tenant who arrives waits for the step to end."""
        expected = self._clock - self._tenant_seen_at < TENANT_MEMORY_S
        steps = 1.3 if expected else 4
        return max(MIN_CHUNK, int(steps * self.step_s / self.prefill_s) if self.prefill_s else 0)

    def shared_rows(self, batch: int) -> int:
        """Draft rows that may join a tenant decode step of this size."""
        if batch not in self._alone_s or self._shared_streak >= _BASELINE_PERIOD:
            return 0
        return max(0, int(self._credit_s / (0.05 * self._alone_s[batch]) + 0.99))

    def note_tenant_step(self, seconds: float, decoded: int, shared: bool) -> None:
        """`decoded` is the size of a decode step, and 0 for a prefill."""
        own_s = self._alone_s[decoded] if shared else seconds
        if decoded and not shared:
            self._alone_s[decoded] = _follow(self._alone_s.get(decoded, 0.0), seconds, 0.3)
        self._streak, self._shared_streak = 0, self._shared_streak + 1 if shared else 0
        self.tenant_s += own_s
        self.spend(seconds - own_s)
        income = MARGIN * self.options.tenant_slowdown * own_s
        # With no allowance nothing is banked, not even from a step that happened to be quick.
        most_s = max(income, 2 * self.step_s) if self.options.tenant_slowdown else 0.0
        self._credit_s = min(self._credit_s + income, most_s)

    def note_draft_step(self, seconds: float, prefilled: int) -> None:
        self._streak += 1
        if prefilled >= MIN_CHUNK:
            self.prefill_s = _follow(self.prefill_s, seconds / prefilled, 0.2)
        elif not prefilled:
            self.step_s = _follow(self.step_s, seconds, 0.1)
        self.spend(seconds)

    def spend(self, seconds: float) -> None:
        if self._busy:
            self._credit_s -= seconds
            self.taken_s += seconds

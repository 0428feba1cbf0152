"""How much time drafting may take from the server's own users, and what that makes it worth.

What they lose is measured: it is how much longer the scheduler's loop takes for their steps than
it does when nothing is drafted, so the host's work counts as well as the device's. Each second of
their steps earns drafting `tenant_slowdown` seconds of credit, and what they lose spends it. The
price of their time rises while the credit is below half of what may be saved up, and falls above.

A message or a step costs time however little it brings. Beside quick steps that eats the credit,
and a higher price would only buy less for the same overhead. There each pass has a budget, and
the price is the one that has lately filled it. A drafter whose credit runs low *rests*: with its
drafts it tells its targets for how long they should ask for nothing.
"""

import math

from sglang_spec.config.options import Options
from sglang_spec.policy.stats import blend

AIM = 0.9  # of the allowance, which leaves room for the error of measuring
BANK_S, BANK_STEPS = 0.15, 16  # credit is saved up over so much of the users' time
# The price's logarithm: between a full bank and an empty one, and its drift over a bank's time.
PRICE_RANGE, PRICE_DRIFT = 3.0, 1.5
_PRICES = 0.01, 1000.0  # the bounds of the usual one, in tokens for a step of the users
PASS_MEMORY_S = 0.05  # of a pass's price, so that the next does not buy what that one left
BUSY_MEMORY_S, LONG_MEMORY_S = 4.0, 60.0
EXPECTED_SHARE = 0.01  # with users for this much of the last minute, the next may come any time
# Even with nothing to draft, each turn costs the host something that no pause can show. On a slow
# host as on a fast one, that is about this share of a turn that looks for work and finds none.
# A device that takes longer than the host hides most of it.
PRESENCE, HIDDEN_PRESENCE = 0.5, 0.2
QUICK_S = 0.005  # of a step of the users, beside which the host's own work counts
QUIET_TURNS = 16
SHORT, RESTED, OVERDRAFT, LEAST_PASS = 0.75, 0.4, 0.5, 0.15  # of a full bank
ARRIVAL_S = 0.03  # within this, an announced request has its first token
RETURN_STEPS = 6  # after its answer, for which a client that asks again at once is waited for
_BASELINE_PERIOD = 48  # turns, after which drafting pauses to show what a step costs without it


def _size_class(batch: int) -> int:
    """Steps of one class take about as long."""
    return round(8 * math.log(batch))


class Allowance:
    def __init__(self, options: Options, lag: int, step_s: float) -> None:
        """With the overlap scheduler, work delays the loop up to `lag` turns later."""
        self.options, self._lag = options, lag
        self.has_users = False
        self.busy_share = self._long_share = 0.0
        self.users_s = self.taken_s = 0.0  # running totals
        self.step_s = step_s  # of the users, without drafting
        self.credit_s = self._look_s = 0.0
        self._host_bound = 0.0  # the share of the users' steps for which the device has to wait
        self._usual_price, self._pass_price = 1.0, 0.0
        self._first_token_s, self._idle_s = 0.0, math.inf
        self._kept_s = 0.0  # for which the server is still kept free for a user who is expected
        self._last_prefill_s = 0.0  # the last turn, if it was one
        self._undisturbed_s: dict[int, float] = {}  # a turn, by the class of its decode step
        self._size: int | None = None
        self._turn_at: float | None = None
        self._worked_s = self._recent_work_s = 0.0
        self._disturbed_turns = self._since_baseline = 0

    @property
    def share(self) -> float:
        return AIM * self.options.tenant_slowdown

    @property
    def _net_share(self) -> float:
        presence = HIDDEN_PRESENCE + (PRESENCE - HIDDEN_PRESENCE) * self._host_bound
        return max(self.share / 4, self.share - presence * self._look_s / self.step_s)

    @property
    def is_quick(self) -> bool:
        return self.step_s < QUICK_S

    @property
    def is_scarce(self) -> bool:
        """Drafting has only the passes that ride in its users' quick steps."""
        return self.has_users and self.is_quick

    @property
    def expects_users(self) -> bool:
        return self._long_share >= EXPECTED_SHARE

    @property
    def is_shared(self) -> bool:
        """It has users, or has had some too lately to count on their being gone."""
        return self.has_users or self._idle_s < BANK_S

    @property
    def bank_s(self) -> float:
        return self.share * max(BANK_S, BANK_STEPS * self.step_s)

    @property
    def fullness(self) -> float:
        return max(0.0, self.credit_s / self.bank_s) if self.bank_s else 0.0

    @property
    def makes_way(self) -> bool:
        """For a user who is about to come, or who has just come."""
        return self._kept_s > 0

    @property
    def is_short(self) -> bool:
        return self.has_users and self.fullness < SHORT

    @property
    def has_credit(self) -> bool:
        if self.makes_way:
            return False
        if not self.has_users:
            return self.credit_s >= 0
        period = _BASELINE_PERIOD if self._size in self._undisturbed_s else 1
        least_s = -OVERDRAFT * self.bank_s * self.is_quick  # a target may ignore the rests
        return self.credit_s > least_s and self.share > 0 and self._since_baseline < period

    @property
    def rest_s(self) -> float:
        if not (self.is_scarce and self.share):
            return 0.0
        return max(0.0, (RESTED * self.bank_s - self.credit_s) / self._net_share)

    @property
    def quiet_turns(self) -> int:
        """That need not be noted one by one. Beside quick steps even that costs some percent."""
        if self.makes_way or not (self.is_scarce and self._size is not None):
            return 0
        if self._disturbed_turns:
            return self._disturbed_turns - 1
        return QUIET_TURNS if self.has_credit or self.rest_s else 1

    @property
    def price(self) -> float:
        """Tokens that a second of the users' time must bring."""
        if self.is_quick:
            return self.has_users * self._pass_price
        urgency = math.exp(PRICE_RANGE * (0.5 - self.fullness))
        return self.has_users * urgency * self._usual_price / self.step_s

    @property
    def longest_s(self) -> float:
        """For one piece of work. A user who arrives waits for it, on average for half of it."""
        if self.has_users:
            return self.bank_s * (1.0 if self.is_quick else 0.5)
        if not self.expects_users:
            return math.inf
        longest_s = self.options.tenant_slowdown * max(self._first_token_s, self.step_s)
        # With the overlap scheduler, the host prepares their prefill while the device ends ours.
        return longest_s * (2 if self._lag else 1)

    @property
    def pass_s(self) -> float:
        """For the rows of one pass. Were they to cause a long rest, the next pass's time would go
        to catching up with the tokens that the target has decoded meanwhile."""
        if not self.is_scarce:
            return math.inf
        return max(self.credit_s - RESTED * self.bank_s, LEAST_PASS * self.bank_s)

    @property
    def before_prefill_s(self) -> float:
        """For work before a prefill of the users, whose first token gets no use of saved credit."""
        return self.share * self._last_prefill_s

    @property
    def owes_first_token(self) -> bool:
        """The overlap scheduler sends a prefill's token only once it has launched the next step."""
        return self._lag > 0 and self._last_prefill_s > 0 and self.has_users

    def note_pass(self, price: float) -> None:
        """At which its rows were chosen."""
        self._pass_price = price

    def note_work(self, seconds: float) -> None:
        """Something was done for a target. `seconds` is what it would cost if none was hidden."""
        self._worked_s += seconds
        self._recent_work_s += seconds
        self._disturbed_turns = self._lag + 1

    def note_look(self, seconds: float) -> None:
        """A turn has looked for work beside the users, and found none."""
        self._look_s = blend(self._look_s, min(seconds, 2 * self._look_s or math.inf), 0.1)

    def note_launch(self, *, is_late: bool) -> None:
        """Of a plain step of the users. It `is_late` if the device had ended their last one."""
        self._host_bound += 0.2 * (is_late - self._host_bound)

    def note_turn(
        self,
        now: float,
        has_users: bool,
        decoded: int | None,
        *,
        is_asked: bool,
        turns: int = 1,
        is_user_coming: bool = False,
    ) -> None:
        """`decoded` is the size of the last turn's step: 0 for a prefill, and None for no step.

        Several `turns` with steps of that size may be noted at once.
        """
        turn_s, self._turn_at = now - (self._turn_at or now), now
        self.busy_share += min(1.0, turn_s / BUSY_MEMORY_S) * (self.has_users - self.busy_share)
        self._long_share += min(1.0, turn_s / LONG_MEMORY_S) * (self.has_users - self._long_share)
        self._pass_price *= math.exp(-turn_s / PASS_MEMORY_S)
        if self.has_users:
            # Ending their requests takes time that is not ours.
            lost_s = self._measure(turn_s, turns, decoded) if has_users else self._worked_s / 2
            self.users_s += turn_s - lost_s
            # Their later tokens must not pay for what their wait for the first one has earned.
            earned_s = 0.0 if self.makes_way else self._net_share * (turn_s - lost_s)
            self._spend(lost_s, earned_s)
            # A high price ends every ask at once, so it must be able to fall without any.
            if (is_asked or self._usual_price > 1) and self.bank_s and not self.is_quick:
                drift = PRICE_DRIFT * min(1.0, self.share * turn_s / self.bank_s)
                price = self._usual_price * math.exp(drift * (0.5 - self.fullness))
                self._usual_price = min(max(price, _PRICES[0]), _PRICES[1])
        elif has_users:  # they arrived during the last turn's work, unless that is over too soon
            self._spend(self._worked_s / 2 * (not self.is_quick), earned_s=0.0)
            self._size, self._recent_work_s = None, self._worked_s
        else:
            self.credit_s = min(self.credit_s + turn_s, max(0.0, self.credit_s))
        self._disturbed_turns = max(0, self._disturbed_turns - turns)
        if not self._disturbed_turns:
            self._recent_work_s = 0.0
        self._idle_s = 0.0 if self.has_users else self._idle_s + turn_s
        if is_user_coming:
            self._kept_s = ARRIVAL_S
        elif self.has_users and not has_users:
            self._kept_s = min(ARRIVAL_S, RETURN_STEPS * self.step_s)
        else:  # it ends with their first token, or short answers would leave no time for drafts
            self._kept_s = 0.0 if decoded else max(0.0, self._kept_s - turn_s)
        self.has_users, self._worked_s = has_users, 0.0

    def _spend(self, lost_s: float, earned_s: float) -> None:
        self.taken_s += lost_s
        self.credit_s = min(self.credit_s + earned_s - lost_s, self.bank_s)

    def _measure(self, seconds: float, turns: int, decoded: int | None) -> float:
        """What the users lost in the last turns."""
        turn_s = seconds / turns
        size = _size_class(decoded) if decoded else None
        steady, self._size = size is not None and size == self._size, size
        usual_s = self._undisturbed_s.get(size or 0, 0.0) if steady else 0.0
        self._since_baseline = self._since_baseline + turns if self._disturbed_turns else 0
        self._last_prefill_s = turn_s * (decoded == 0)
        if decoded == 0:  # with the overlap scheduler, its token is there a turn later
            self._first_token_s = blend(self._first_token_s, turn_s + self.step_s, 0.1)
        if self._disturbed_turns:
            # A stall that is far longer than our work has some other cause.
            lost_s = min(seconds - turns * usual_s, 2 * self._recent_work_s)
            return lost_s if usual_s else min(self._worked_s, seconds)
        if steady:
            sample_s = min(turn_s, 1.5 * usual_s or turn_s)
            weight = 0.5 if sample_s < usual_s / 1.5 else 0.1
            self.step_s = self._undisturbed_s[size or 0] = blend(usual_s, sample_s, weight)
        return 0.0

"""The records of one round on the target: its terms, what it chose, and what came of that."""

from typing import NamedTuple

from sglang_spec.config.options import Options
from sglang_spec.policy.target.budget import Budget, Choice
from sglang_spec.protocol.arrays import Array

MIN_PRICE = 0.015  # rarer tokens are not worth the host's time, even where rows are free
MAX_PRICE = 0.8  # above this, the few tokens that pay bring less than drafting them costs


class Block(NamedTuple):
    """What a step yields."""

    tokens: Array  # [requests, most]: the accepted drafts and the bonus token
    counts: Array  # of those


class Round(NamedTuple):
    """What is known before the last step's tokens are."""

    options: Options  # as they stood when it began
    entries: Array  # of its requests
    contexts: Array
    kv_limits: Array  # the length that each text and its draft have KV for
    plain_s: float  # this batch's step with no drafts
    rate: float  # tokens a second that time is worth
    budget: Budget
    overlaps: bool  # drafters work on during the verify
    staged: int = 0  # the `Choice.size` that its step has been set up for, if it has

    @property
    def share(self) -> float | None:
        """The fixed share of drafts to verify, if there is one."""
        setting = self.options.verify_budget
        return None if setting == "auto" else 1.0 if isinstance(setting, str) else setting

    @property
    def price(self) -> float:
        """The least survival that could pay."""
        return max(MIN_PRICE, self.budget.price)

    @property
    def floor(self) -> float:
        """What a draft token must be worth. A fixed share is verified at any cost."""
        return min(1.0, self.price) if self.share is None else 0.0

    @property
    def branches(self) -> bool:
        return self.budget.branches

    @property
    def wants_drafts(self) -> bool:
        pays = self.share is not None or self.price <= MAX_PRICE
        return pays and self.budget.size > 0 and self.options.state != "paused"


class Plan(NamedTuple):
    round: Round
    drafts: Array  # see `trees.DRAFT`
    choice: Choice
    verified: Array  # `choice.counts`, or zeros if the step is a plain one all the same
    lengths: Array  # of the texts that the drafts follow
    ahead: int = 0  # requests whose remote drafts were there when the round began
    waited_s: float | None = None  # None if it did not wait
    due_s: float = 0.0  # that it meant to wait
    step_s: float = 0.0  # that its step should take
    shows_interference: bool = False  # its step's time tells whether drafting slows a step

    @property
    def rows(self) -> Array:
        return self.choice.rows if self.verified.any() else self.verified


class Times(NamedTuple):
    step_s: float
    gap_s: float  # for which the device stood idle before the step, but for waits
    head_s: float = 0.0

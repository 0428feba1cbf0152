"""The records of one round on the target: its terms, what it chose, and what came of that."""

import dataclasses
from typing import NamedTuple

import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.target.budget import Budget, Choice
from sglang_spec.policy.target.trees import DraftTrees
from sglang_spec.protocol.arrays import Array

MIN_PRICE = 0.03  # rarer tokens are not worth the host's time, even where rows are free
MAX_PRICE = 0.8  # above this, the few tokens that pay bring less than drafting them costs
_LIKELY = 0.9  # few drafts have a higher survival


@dataclasses.dataclass(frozen=True)
class Round:
    """What is known before the last step's tokens are."""

    options: Options  # as they stood when it began
    rows: Array  # of its requests, in the table
    contexts: Array
    kv_limits: Array  # the length that each text and its draft have KV for
    plain_s: float  # this batch's step with no drafts
    rate: float  # tokens a second that time is worth
    budget: Budget
    overlaps: bool  # drafters work on during the verify
    # Where drafters share our processor: the tokens that drafting one costs us, and reading one.
    toll: float
    reading_toll: float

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
    def asking_price(self) -> float:
        """What a draft token must be worth. A fixed share is verified at any cost."""
        return self.price if self.share is None else 0.0

    def pays_to_read(self, lengths: Array, rooms: Array) -> Array:
        """Whether drafts for the `rooms` tokens to come make up for reading so many."""
        margin = max(0.0, _LIKELY - self.budget.price_for_all - self.toll)
        # Survivals are spread about evenly, so that is how often a draft pays, and twice how much.
        pays: Array = rooms * margin**2 / 2 >= lengths * self.reading_toll
        return pays

    @property
    def wants_drafts(self) -> bool:
        pays = self.share is not None or self.price + self.toll <= MAX_PRICE
        return pays and self.budget.size > 0 and self.options.state != "paused"


class Plan(NamedTuple):
    round: Round
    lengths: Array  # of the texts
    trees: DraftTrees
    choice: Choice
    verified: Array  # `choice.counts`, or zeros if the step is a plain one all the same
    ahead: int = 0  # requests whose drafts were there when the round began
    waited_s: float | None = None  # None if it did not wait
    head_for: Array = np.zeros(0, np.int64)  # the places that the head drafts for behind the step
    head_s: float = 0.0  # that this should take
    shows_interference: bool = False  # its step's time tells whether drafting slows a step


class Outcome(NamedTuple):
    tokens: Array  # [requests, most]: the accepted drafts and the bonus token
    counts: Array  # of those; 0 for a request that had ended already
    step_s: float
    gap_s: float  # for which the device stood idle before the step, but for waits
    head_s: float = 0.0

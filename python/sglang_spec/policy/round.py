"""One round on the target, from its first drafts to what is verified."""

import dataclasses

from sglang_spec.config.options import Options
from sglang_spec.policy.budget import Choice
from sglang_spec.policy.pool import Drafter
from sglang_spec.policy.request import Request
from sglang_spec.policy.tree import Offer, Tree

MAX_PRICE = 0.9  # above this, too few tokens pay to be worth a drafter's time


@dataclasses.dataclass
class Round:
    options: Options  # as they stood when it began
    requests: list[Request]
    contexts: list[int]
    started_at: float
    plain_s: float  # this batch's step with no drafts
    rate: float  # tokens a second that time is worth
    price: float  # the least survival that could pay
    overlaps: bool  # drafters work on during the verify
    toll: float  # tokens that drafting one costs us, where drafters share our processor
    trees: list[Tree] = dataclasses.field(default_factory=list)
    choice: Choice = dataclasses.field(default_factory=lambda: Choice([], 0.0))
    deadline: float | None = None  # set once the round waits
    progress: tuple[float, float] = (0.0, 0.0)  # the time and the profit when that was last set
    awaited: set[Drafter] = dataclasses.field(default_factory=set)
    waited_s: float = 0.0
    head_gain: float = 0.0  # tokens that the DSpark head should bring a request, net of its time
    head_s: float = 0.0
    runners_up: dict[int, Tree] = dataclasses.field(default_factory=dict)  # by place; not verified
    ahead: int = 0  # requests whose drafts were there when the round began
    drafts: list[list[Offer]] = dataclasses.field(default_factory=list)  # what is verified

    @property
    def share(self) -> float | None:
        """The fixed share of drafts to verify, if there is one."""
        setting = self.options.verify_budget
        return None if setting == "auto" else 1.0 if isinstance(setting, str) else setting

    @property
    def asking_price(self) -> float:
        """What a draft token must be worth. A fixed share is verified at any cost."""
        return self.price if self.share is None else 0.0

    @property
    def wants_drafts(self) -> bool:
        pays = self.share is not None or self.price + self.toll <= MAX_PRICE
        return pays and self.options.state != "paused"

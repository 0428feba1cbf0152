"""Everything that a simulated run depends on."""

import dataclasses
from typing import Literal

from policy.simulation.language import Language

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, CostModel, Profile, padded_widths, reach_of

# Our CPU backend verifies any trees. A GPU pads requests to a width, or packs trees or chains.
Backend = Literal["cpu", "padded", "packed", "ragged"]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A closed loop of users."""

    users: int
    lengths: tuple[tuple[int, int], ...]  # of each request's prompt and answer
    warm_cache: bool = False  # the target has the prompts cached; a drafter never has


@dataclasses.dataclass(frozen=True)
class Scenario:
    target: Profile
    drafter: Profile
    language: Language
    workload: Workload
    options: Options = dataclasses.field(default_factory=Options)  # of both roles
    backend: Backend = "cpu"
    drafters: int = 1
    round_trip_s: float = 0.0
    host_s: float = 0.0  # that speculation adds to the target's round, for each request
    tokens: int = 2000  # to simulate, at least
    tenants: int = 0  # steady users of each drafter

    @property
    def is_asynchronous(self) -> bool:
        """The hosts work while the devices do, under SGLang's overlap scheduler."""
        return self.backend != "cpu"

    @property
    def takes_trees(self) -> bool:
        return self.options.tree == "on" and self.backend != "ragged"

    def verify_cost(self) -> CostModel:
        most, packs = self.options.num_draft_tokens, self.backend != "padded"
        widths = padded_widths(most) if self.is_asynchronous else ()
        reaches = [reach_of(width, most, trees=self.takes_trees) for width in widths if packs]
        return CostModel(self.target, widths, reaches=reaches)


def linear_profile(step_s: float, row_s: float) -> Profile:
    """`step_s` for one row, and `row_s` for each further one."""
    return Profile(FORMAT_VERSION, {}, [1, 2], [step_s, step_s + row_s], 0.0, 0.0, 0.0)

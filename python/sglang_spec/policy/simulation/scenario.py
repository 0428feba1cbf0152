"""Everything that a prediction depends on."""

import dataclasses
from typing import Literal

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, CostModel, Profile, padded_widths
from sglang_spec.policy.simulation.language import Language

MAX_USERS, MAX_LENGTH, MAX_ROUND_TRIP_S = 1024, 2**18, 1.0
# Our CPU backend verifies any trees. A GPU pads requests to a width, or takes ragged chains.
Backend = Literal["cpu", "padded", "ragged"]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A closed loop of users."""

    users: int
    lengths: tuple[tuple[int, int], ...]  # of each request's prompt and answer
    endless: bool = True  # otherwise the requests are sent once, and the batch dwindles at the end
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
    seed: int = 0
    tenants: int = 0  # steady users of each drafter

    @property
    def is_asynchronous(self) -> bool:
        """The hosts work while the devices do, under SGLang's overlap scheduler."""
        return self.backend != "cpu"

    @property
    def takes_trees(self) -> bool:
        return self.options.tree == "on" and self.backend != "ragged"

    def verify_cost(self) -> CostModel:
        widths = padded_widths(self.options.num_draft_tokens)
        return CostModel(self.target, widths if self.backend == "padded" else ())


def scaled(profile: Profile, factor: float) -> Profile:
    """The same server on a machine that takes `factor` times as long."""
    slopes = (
        profile.per_request_s,
        profile.per_key_s,
        profile.per_pair_s,
        profile.per_verified_key_s,
    )
    seconds = [factor * time for time in profile.seconds]
    return Profile(
        FORMAT_VERSION, profile.key, profile.rows, seconds, *(factor * s for s in slopes)
    )


def linear_profile(step_s: float, row_s: float) -> Profile:
    """`step_s` for one row, and `row_s` for each further one."""
    return Profile(FORMAT_VERSION, {}, [1, 2], [step_s, step_s + row_s], 0.0, 0.0, 0.0)

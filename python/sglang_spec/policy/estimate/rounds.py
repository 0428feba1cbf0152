"""The expected tokens and time of each shape of round.

The policies look for the round that yields most tokens a second, and so does this.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from sglang_spec.config.options import MAX_DRAFT_TOKENS, MAX_NUM_STEPS, Options
from sglang_spec.policy.cost import MAX_ROWS, VERIFY_ROWS, CostModel, Profile, padded_widths
from sglang_spec.policy.drafter.allowance import AIM
from sglang_spec.policy.drafter.steps import MASKED_WIDTHS, MOST_ROWS
from sglang_spec.policy.estimate.trees import MeanTree, choices, likeliest
from sglang_spec.policy.target.compression import MIN_EXCERPT, ROWS_A_ROUND
from sglang_spec.policy.target.interference import MOST_SLOWDOWN
from sglang_spec.policy.target.wait import START_STEPS

HIT_RATE = 0.74  # SmolLM2-135M's for SmolLM2-1.7B
FORGETTING = 0.37  # right guesses that are lost, over the square of a text's share that is unseen
GAP_S = 0.0017  # for which the target's device stands still, in a round with drafts
HOST_S = 0.0002  # of the drafter's host: for a message with its answer, or for a step

# Our CPU backend verifies any trees. A GPU's step has one of a few widths, whose rows its requests
# share or do not. `ragged` is `packed` with only chains.
Backend = Literal["cpu", "padded", "packed", "ragged"]


class Lengths(NamedTuple):
    """Of the mean request, in tokens."""

    prompt: float
    answer: float

    @property
    def context(self) -> float:
        return self.prompt + self.answer / 2


@dataclasses.dataclass(frozen=True)
class Scenario:
    target: Profile
    drafter: Profile
    options: Options  # of both roles
    backend: Backend
    batch: int
    lengths: Lengths
    tree_width: int = 1  # as in `CostModel`
    hit_rate: float = HIT_RATE  # how often the target's token is the drafter's first choice
    lookup_share: float = 0.0  # of those tokens, the share that lookup proposes too
    drafters: int = 1
    round_trip_s: float = 0.0
    host_s: float = 0.0  # that speculation adds to the gap, for each request
    tenants: int = 0  # steady users of each drafter
    interference: float = 0.0  # by which a drafter that works meanwhile slows a verify

    @property
    def is_packed(self) -> bool:
        return self.backend in ("packed", "ragged")

    @property
    def takes_turns(self) -> bool:
        """The two servers have one processor."""
        return self.interference > MOST_SLOWDOWN


class MeanRound(NamedTuple):
    tokens: float  # of one request
    seconds: float
    wait_s: float = 0.0  # of those seconds
    drafter_s: float = 0.0  # that it takes of each drafter, and so from that drafter's users

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Alone:
    """A target's rounds in which no remote drafter has a part."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, batch = scenario, scenario.batch
        self._cost = CostModel(scenario.target, tree_width=scenario.tree_width)
        self._context = scenario.lengths.context
        contexts = np.full(batch, self._context)
        self._times = self._cost.times(contexts, batch * MAX_DRAFT_TOKENS)
        self.plain = MeanRound(1.0, self.verify_s(0))
        self.branches = scenario.options.tree == "on" and scenario.backend != "ragged"
        self.branches = self.branches and self._cost.affords_trees(contexts)
        widths = padded_widths(scenario.options.num_draft_tokens)
        sizes: list[float] = [width - 1 for width in widths]
        if scenario.backend == "cpu":  # some requests can have a draft while others have none
            sizes = [0, 0.25, 0.5, 0.75, 1, 1.5, *range(2, MAX_DRAFT_TOKENS)]
        rows = MAX_ROWS if scenario.backend == "cpu" else VERIFY_ROWS
        most = min(widths[-1], max(1, rows / batch)) - 1
        self.sizes = [size for size in sizes if size <= most]  # drafts of the mean request

    def verify_s(self, drafts: float) -> float:
        """With so many for the mean request."""
        rows = round(self.scenario.batch * drafts)
        return float(self._times[rows] + self._cost.pair_s * self._context * rows)

    def tokens(self, accepted: float) -> float:
        """The accept length. An answer's last round loses half of its accepted drafts."""
        after_first = max(1.0, self.scenario.lengths.answer - 1)
        return min(after_first, (1 + accepted) * after_first / (after_first + accepted / 2))

    def bound(self) -> MeanRound:
        """Drafts are free and always there."""
        hit_rate, depth = self.scenario.hit_rate, self.scenario.options.num_steps
        trees = (likeliest(hit_rate, size, depth, branches=self.branches) for size in self.sizes)
        return _best(MeanRound(self.tokens(t.accepted), self.verify_s(t.size)) for t in trees)

    def standalone(self) -> MeanRound:
        """Stock SGLang drafts a chain on the target's own device, and then verifies it."""
        contexts = np.full(self.scenario.batch, self._context)
        step_s = CostModel(self.scenario.drafter).time(contexts, np.zeros(len(contexts)))

        def with_chain(size: int) -> MeanRound:
            accepted = likeliest(self.scenario.hit_rate, size, size, branches=False).accepted
            return MeanRound(self.tokens(accepted), self.verify_s(size) + size * step_s)

        return _best(map(with_chain, range(1, MAX_NUM_STEPS + 1)))


class Drafted:
    """The rounds of a target with its drafters."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._options = scenario, scenario.options
        self._target, self._cost = Alone(scenario), CostModel(scenario.drafter)
        self._served = min(scenario.batch, scenario.drafters * self._options.max_batch_size)
        self._each = math.ceil(self._served / max(1, scenario.drafters))  # requests of a drafter
        self._seen = self._excerpt()
        unseen = 1 - self._seen / scenario.lengths.context
        self._hit_rate = scenario.hit_rate * (1 - FORGETTING * unseen**2)
        self._step_s = functools.cache(self._draft_step_s)
        # Of the drafter, for each token of the answers: its part of reading their prompts.
        prompt_s = self._cost.time([0], [int(min(self._seen, scenario.lengths.prompt))])
        self._reading_s = self._each * prompt_s / scenario.lengths.answer

    def best(self) -> MeanRound:
        options, target = self._options, self._target
        if options.verify_budget != "auto":
            share = 1.0 if isinstance(options.verify_budget, str) else options.verify_budget
            size = min(share * options.num_steps, target.sizes[-1])
            chain = likeliest(self._hit_rate, size, options.num_steps, branches=False)
            return _best(self._rounds(chain))
        rounds = [target.plain]
        for size, depth in itertools.product(target.sizes, range(1, options.num_steps + 1)):
            if size and depth < size + 2:
                tree = likeliest(self._hit_rate, size, depth, branches=target.branches)
                rounds += self._rounds(tree)
        return _best(rounds)

    def _rounds(self, tree: MeanTree) -> Iterator[MeanRound]:
        """With each number of outcomes that are drafted ahead, and with and without waiting."""
        scenario, mode = self._scenario, self._options.mode if self._served else "parallel"
        padded = next(size for size in self._target.sizes if size >= tree.size)
        alone_s = self._target.verify_s(padded) + GAP_S + scenario.host_s * scenario.batch
        most_guesses = self._options.guesses if self._served and mode != "ordinary" else 0
        for guesses in range(most_guesses + 1):
            verify_s = alone_s * (1 + scenario.interference * bool(guesses))
            # One step finds the outcomes, and the others go on from each of them.
            ahead_s, cost_s = self._pass(self._each * guesses, 1 + tree.depth)
            if ahead_s > verify_s:
                break
            foreseen = sum(tree.outcomes[:guesses])
            if mode != "ordinary":
                ahead = self._widened(tree, self._ready(tree, guesses))
                tokens = self._tokens(ahead, self._ready(ahead, guesses))
                yield self._rationed(MeanRound(tokens, verify_s, 0.0, cost_s))
            if mode != "parallel":
                rows = math.ceil(self._each * (1 - foreseen)) * math.ceil(tree.size / tree.depth)
                chance = 1 - foreseen**self._served  # that some request has rolled back
                pass_s, more_s = self._pass(rows, tree.depth)
                tokens, cost_s = self._tokens(tree, ready=1.0), cost_s + chance * more_s
                if scenario.takes_turns:  # it starts at once, but reads prompts in our time
                    wait_s = chance * pass_s + tokens * self._reading_s
                else:
                    wait_s = chance * (START_STEPS * self._step_s(rows) + pass_s)
                yield self._rationed(MeanRound(tokens, verify_s + wait_s, wait_s, cost_s))

    def _ready(self, tree: MeanTree, guesses: int) -> float:
        """The share of requests that have a tree, if none is waited for."""
        # A request that has rolled back verifies nothing, so its outcome is one token.
        regained = sum(choices(self._hit_rate)[:guesses])
        return regained / (regained + 1 - sum(tree.outcomes[:guesses]))

    def _widened(self, tree: MeanTree, ready: float) -> MeanTree:
        """In a packed step, the requests that have a tree get the rows of the others too."""
        if not self._scenario.is_packed or self._options.verify_budget != "auto":
            return tree
        size = round(tree.size / max(0.5, ready), 1)
        return likeliest(self._hit_rate, size, tree.depth, branches=self._target.branches)

    def _tokens(self, tree: MeanTree, ready: float) -> float:
        """If that share of the drafters' requests have their trees. Lookup fills in for others."""
        drafted = ready * self._served / self._scenario.batch
        looked_up = (1 - drafted) * self._scenario.lookup_share * (self._options.lookup == "on")
        return self._target.tokens((drafted + looked_up) * tree.accepted)

    def _pass(self, rows: int, steps: int) -> tuple[float, float]:
        """The time from asking for trees to having them, and what that takes of the drafter."""
        if not rows:
            return 0.0, 0.0
        step_s = self._step_s(rows)
        cost_s = HOST_S + steps * (step_s - self._step_s(0))
        return self._scenario.round_trip_s + steps * step_s, cost_s

    def _draft_step_s(self, rows: int) -> float:
        """Rows ride in the step of the drafter's users, whose host is busy already."""
        tenants = self._scenario.tenants
        contexts = np.repeat([self._seen, self._scenario.lengths.context], [rows, tenants])
        device_s = self._cost.time(contexts, np.zeros(len(contexts))) if len(contexts) else 0.0
        if rows and not tenants and self._scenario.is_packed:
            return min(device_s, self._masked_s(rows))
        return device_s + HOST_S * bool(rows and tenants)

    def _masked_s(self, rows: int) -> float:
        """For so many rows in masked steps, which read each request's text once."""
        requests, narrow, wide = min(rows, self._each), *MASKED_WIDTHS
        steps = max(1.0, rows / min(MOST_ROWS, requests * wide))
        contexts = np.full(min(requests, MOST_ROWS // narrow), self._seen)
        return steps * self._cost.time(contexts, np.full(len(contexts), narrow))

    def _rationed(self, drafted: MeanRound) -> MeanRound:
        """Plain rounds are mixed in until the drafter's users lose no more than is allowed."""
        if not (self._scenario.tenants and drafted.drafter_s):
            return drafted
        # In either kind of round, the drafter must read each new token, and its part of a prompt.
        token_s = self._step_s(self._each) - self._step_s(0) - HOST_S + self._reading_s
        drafted = drafted._replace(drafter_s=drafted.drafter_s + drafted.tokens * token_s)
        plain = self._target.plain._replace(drafter_s=token_s)
        allowed = 1 - 1 / (1 + AIM * self._options.tenant_slowdown)  # of all time
        saved_s = allowed * plain.seconds - plain.drafter_s
        overdrawn_s = drafted.drafter_s - allowed * drafted.seconds
        if overdrawn_s <= 0:
            return drafted
        if saved_s <= 0:
            return self._target.plain
        return MeanRound(*np.average([drafted, plain], 0, [saved_s, overdrawn_s]).tolist())

    def _excerpt(self) -> float:
        """The tokens of a text that the drafter reads, as in `compression.excerpt_size`."""
        options, context = self._options, self._scenario.lengths.context
        if isinstance(options.prompt_keep, str):
            share = min(1.0, options.tenant_slowdown / 2) if self._scenario.tenants else 1.0
            each_token_s = ROWS_A_ROUND * self._each * self._cost.key_s
            wanted = share * self._target.plain.seconds / max(each_token_s, 1e-12)
        else:
            wanted = options.prompt_keep * context
        return min(context, max(MIN_EXCERPT, wanted))


def _best(rounds: Iterable[MeanRound]) -> MeanRound:
    return max(rounds, key=lambda round_: round_.rate)

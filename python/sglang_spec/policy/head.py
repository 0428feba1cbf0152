"""For which requests a round runs the DSpark head: those whose other drafts it would outdo."""

from collections.abc import Callable

import numpy as np

from sglang_spec.policy.calibration import Calibration
from sglang_spec.policy.request import Request
from sglang_spec.policy.round import Round
from sglang_spec.policy.stats import blend
from sglang_spec.policy.tree import Tree, profit
from sglang_spec.protocol.guesses import Node

# From requests by their place in the batch, a depth and a floor, to guesses and the seconds taken.
RunHead = Callable[[dict[int, Request], int, float], tuple[list[Node], float]]
PROBE_PERIOD, PROBED = 16, 2  # every so many rounds it runs for a few, whether or not it pays
FIRST_TRIALS = 16  # rounds in which it does so while it earns its trust
_WEIGHT = 0.1


class HeadPolicy:
    def __init__(self) -> None:
        self.calibration = Calibration()
        self._usual = np.zeros(0)  # survivals of its trees
        self._seconds = 0.0  # for each request
        self._rounds = 0

    def net_gain(self, round_: Round) -> float:
        """Tokens that running it for one request should bring, beyond what they and it cost."""
        return profit(self._usual.tolist(), round_.price) - round_.rate * self._seconds

    def wanted(self, round_: Round) -> dict[int, Request]:
        self._rounds += 1
        able = [i for i, r in enumerate(round_.requests) if r.room and r.spare_slots > 0]
        gain = self.net_gain(round_)
        if round_.share is not None:
            places = [i for i in able if sum(round_.trees[i].survivals) <= self._usual.sum()]
        else:
            places = [i for i in able if profit(round_.trees[i].survivals, round_.price) < gain]
        if self._rounds <= FIRST_TRIALS or self._rounds % PROBE_PERIOD == 0:
            places = places or able[:PROBED]
        return {i: round_.requests[i] for i in places}

    def note(self, trees: list[Tree], seconds: float) -> None:
        mean = np.zeros(max(len(self._usual), *(len(tree.survivals) for tree in trees)))
        for tree in trees:
            mean[: len(tree.survivals)] += np.divide(tree.survivals, len(trees))
        usual = np.pad(self._usual, (0, len(mean) - len(self._usual)))
        self._usual = usual + (mean - usual) * (_WEIGHT if self._seconds else 1)
        # A first run is slow, and so is one that a stall has hit.
        each = seconds / len(trees)
        self._seconds = blend(self._seconds, each, 0.5 if each < self._seconds else _WEIGHT)

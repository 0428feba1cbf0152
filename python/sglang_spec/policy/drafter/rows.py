"""What rows cost the drafter: in a step of their own, in its users' step, or in a prefill."""

import math
from typing import NamedTuple

import numpy as np

from sglang_spec.policy.cost import CostModel
from sglang_spec.protocol.draft_reqs import MOST_LANES

MIN_CHUNK, MAX_CHUNK = 16, 2048
CHUNK_STEPS = 4  # a prefill chunk takes as long as so many draft steps
_LEAST_CHUNK = 1.3  # of the smallest prefill's time. Below that, little of the time is for tokens.
_USUAL_ROWS, _USUAL_CONTEXT = 32, 512
_HOST_S = 1e-3  # about what any number of rows in a step of the users takes the host


class RowBudget(NamedTuple):
    most: int
    row_s: float  # not counting the KV that it reads
    read_cheaply: bool = False  # a prompt costs far less as such rows than as a prefill


class RowCosts:
    def __init__(self, cost: CostModel, most_rows: int, prefills: dict[int, float]) -> None:
        """`prefills` are times by tokens, where a prefill is unlike a step of so many rows."""
        self._cost, self._most_rows = cost, most_rows
        step_s, some = cost.time([0], [0]), min(_USUAL_ROWS, most_rows)
        self._step_s, self._chunk_times = step_s, cost.times([0], MAX_CHUNK - 1)
        if prefills:
            seconds = np.maximum.accumulate(list(prefills.values()))
            self._chunk_times = np.interp(np.arange(max(prefills)) + 1, list(prefills), seconds)
        self._least_row_s = step_s / 1000
        row_s = (cost.time([0] * some, [0] * some) - step_s) / max(1, some - 1)
        self.alone = RowBudget(most_rows, max(row_s, self._least_row_s))
        chunk = self.chunk(math.inf)
        self.token_s = self.prefill_s(chunk) / chunk
        self._beside = {0: self.alone}  # by the users' rows

    def chunk(self, seconds: float) -> int:
        """The tokens of a prefill that should take no longer, if it can."""
        seconds = max(min(seconds, CHUNK_STEPS * self._step_s), _LEAST_CHUNK * self.prefill_s(1))
        return max(MIN_CHUNK, int(self._chunk_times.searchsorted(seconds)))

    def prefill_s(self, tokens: int) -> float:
        return float(self._chunk_times[tokens - 1])

    def beside(self, users: int) -> RowBudget:
        """On a CPU, only the first few are hidden behind the reading of the weights."""
        if users not in self._beside:
            times = self._cost.times([0] * users, self._most_rows - users)
            added_s = times[1:] - times[0]
            each_s = (added_s + _HOST_S) / np.arange(1, len(times))
            most = len(each_s) if each_s[-1] < 2 * each_s.min() else 1 + int(each_s.argmin())
            token_s = each_s[min(most, MOST_LANES) - 1] + _USUAL_CONTEXT * self._cost.key_s
            row_s = max(added_s[most - 1] / most, self._least_row_s)
            self._beside[users] = RowBudget(most, row_s, token_s < self.token_s / 2)
        return self._beside[users]

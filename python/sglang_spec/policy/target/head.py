"""Whether the DSpark head runs behind a step: while it brings more than its time is worth."""

import numpy as np

from sglang_spec.policy.target.round import MAX_PRICE, Round

FIRST_TRIALS = 8  # rounds in which it runs while it earns its trust
PROBE_SHARE = 0.005  # of the time, that may be lost on finding out whether it would pay again
_MEMORY = 0.8


class HeadPolicy:
    def __init__(self) -> None:
        self._runs = 0
        self._gain = 0.0  # in seconds for each request: the worth of its drafts, less its own time
        self._credit_s = 0.0
        self.seconds = 0.0  # of its latest run

    def requests_for(self, round_: Round) -> int:
        """No more than the step could verify a good draft for."""
        self._credit_s = min(0.0, self._credit_s + PROBE_SHARE * round_.plain_s)
        pays = round_.share is not None or self._gain > 0
        if not (pays or self._runs < FIRST_TRIALS or self._credit_s == 0):
            return 0
        hoped = np.full((len(round_.entries), 1), MAX_PRICE)
        return int(round_.budget.choose(hoped, round_.share and 1.0).counts.sum())

    def note(self, round_: Round, tokens: float) -> None:
        """Its drafts have added so many tokens to the round's profit."""
        gain_s, self._runs = tokens / round_.rate - self.seconds, self._runs + 1
        each_s = gain_s / len(round_.entries)
        # After a rest, one good run is enough to go on with.
        self._gain = _MEMORY * max(0.0, self._gain) + (1 - _MEMORY) * each_s
        if self._gain <= 0 and self._runs > FIRST_TRIALS:
            self._credit_s += gain_s

"""Whether a request that leaves it to the server is judged, or takes the exact path.

Both are measured as they serve. Judging has cost a request its passes, for which every request
waits, and its own share of the time for which it was held. It pays if it has brought more tokens
than the exact path yields in that time.
"""

from sglang_spec.config.parse import Yield

FIRST_TRIALS = 3  # requests that are judged before anything is known
MEMORY = 0.9  # of the running sums, per request
MARGIN = 1.05  # a smaller gain is within their error
PROBE_SHARE = 0.01  # of the time, for finding out whether judging would pay again
LONGEST_RUN = 16  # of judged requests, after which one shows how fast the exact path is


class RouteChooser:
    def __init__(self, calibrated: Yield | None) -> None:
        self._tokens = self._seconds = self._weight = self._credit_s = 0.0
        self._trials = 0 if calibrated else FIRST_TRIALS
        self._run, self._longest_run = 0, 2
        for _ in range(FIRST_TRIALS):
            if calibrated:
                self.note(calibrated)

    def judges(self, exact_rate: float) -> bool:
        """`exact_rate` is in tokens a second, of all requests at the present load."""
        if self._trials:
            self._trials -= 1
            return True
        if not self._weight:
            return False
        loss_s = (MARGIN * self._seconds - self._tokens / exact_rate) / self._weight
        if loss_s >= 0:
            is_probe = self._credit_s > loss_s
            self._credit_s *= not is_probe
            return is_probe
        self._run += 1
        if self._run > self._longest_run:
            self._run, self._longest_run = 0, min(LONGEST_RUN, 2 * self._longest_run)
        return self._run > 0

    def note(self, outcome: Yield) -> None:
        """Of a request that `judges` chose."""
        self._tokens = MEMORY * self._tokens + outcome.tokens
        self._seconds = MEMORY * self._seconds + outcome.seconds
        self._weight = MEMORY * self._weight + 1

    def note_no_drafter(self) -> None:
        """In place of `note`. Such a request has shown nothing, so a first trial is made again."""
        self._trials += not self._weight

    def note_step(self, seconds: float) -> None:
        self._credit_s += PROBE_SHARE * seconds

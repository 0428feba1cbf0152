"""Whether drafters should work during the verify. One that shares our processor slows it down.

Now and then a round does the opposite of the usual. How far its step then strays from the cost
model, compared with the steps before it, is the interference.
"""

import math

# Drafting ahead saves about this share of a step, and a shared core or GPU loses more. It is taken
# up again only well below that, so that noise does not flip the choice.
MOST_SLOWDOWN, HARMLESS_SLOWDOWN = 0.2, 0.1
# In rounds. Trials come sooner after a change or a doubt, so that a mistake is soon undone.
# A trial costs a drafter that does no harm a whole round, so they are rare while steps stay even.
FIRST_GAP, LONGEST_GAP, HARMLESS_GAP = 4, 128, 1024
STALE_AFTER = 1000  # rounds with no trial, as when load leaves no room for drafts
_WEIGHT = 0.4
_MOST = 0.5  # that one trial can claim, since a stall may have hit it


class Interference:
    def __init__(self) -> None:
        self.pays = True
        self.slowdown = 0.0
        self._usual_error = 0.0
        self._gap = self._until_trial = FIRST_GAP
        self._untried = 0

    @property
    def in_next_round(self) -> bool:
        return self.pays != (self._until_trial <= 0)

    def note_step(self, overlapped: bool | None, measured_s: float, predicted_s: float) -> None:
        """`overlapped` is None for a step that tells nothing, such as one with no draft work."""
        error = math.log(max(measured_s, 1e-9) / predicted_s)
        self._untried += 1
        if overlapped == self.pays:
            if error - self._usual_error > MOST_SLOWDOWN:
                self._until_trial = min(self._until_trial, LONGEST_GAP)
            self._usual_error += _WEIGHT * (error - self._usual_error)
            self._until_trial -= 1
        elif overlapped is not None:
            self._note_trial((error - self._usual_error) * (1 if overlapped else -1))
        elif self._untried > STALE_AFTER:
            self.slowdown = 0.0
            self._note_trial(0.0)
        elif self._until_trial <= 0:
            self._until_trial = self._gap  # or an unusual round would follow each void one

    def _note_trial(self, interference: float) -> None:
        self.slowdown += _WEIGHT * (max(-_MOST, min(_MOST, interference)) - self.slowdown)
        limit = MOST_SLOWDOWN if self.pays else HARMLESS_SLOWDOWN
        pays = self.slowdown < limit
        if pays != self.pays:
            self._usual_error += interference if pays else -interference
        confirms = (interference < limit) == pays == self.pays
        longest = HARMLESS_GAP if self.slowdown < HARMLESS_SLOWDOWN else LONGEST_GAP
        self._gap = min(8 * self._gap, longest) if confirms else FIRST_GAP
        self.pays, self._until_trial, self._untried = pays, self._gap, 0

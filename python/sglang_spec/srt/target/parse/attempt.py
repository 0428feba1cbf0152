"""One draft for a request, from its first token until the judging is over."""

import functools
from typing import Any

from sglang_spec.config.parse import Terms
from sglang_spec.policy.parse.answer_drafter import AnswerDrafter
from sglang_spec.policy.parse.prefixes import Boundary, PrefixTrial
from sglang_spec.srt.target.parse.reading import Reader


class Attempt:
    def __init__(
        self, req: Any, before: int, terms: Terms, drafter: AnswerDrafter, reader: Reader
    ) -> None:
        """The draft follows the first `before` tokens of the answer, which may be in flight."""
        self._req, self.before, self.drafter, self._reader = req, before, drafter, reader
        self.trial = PrefixTrial([], [], terms, reader.suffix_length, is_complete=False)
        # Without `resume`, nothing of an overlong draft is kept, and its length shows only late.
        fits = req.sampling_params.max_new_tokens - before <= drafter.longest
        self._streams = terms.score == "likelihood" and not terms.audit and (fits or terms.resume)
        self.released = 0  # of the draft's tokens, to the request
        self.began_at, self.judge_s = 0.0, 0.0

    @property
    def context(self) -> int:
        """The tokens before the trial's first row."""
        return len(self._req.origin_input_ids) + self.before - 1

    @property
    def is_waiting(self) -> bool:
        """For the drafter alone."""
        return bool(self.began_at) and not self.trial.has_unjudged

    def poll(self, step_s: float, now: float) -> None:
        """Takes in what the drafter has written, and marks the segments that are now whole."""
        drafter, trial, outputs = self.drafter, self.trial, self._req.output_ids
        if len(outputs) < self.before or trial.is_complete:
            return
        self.began_at, first = self.began_at or now, outputs[self.before - 1]
        known = len(drafter.draft)
        ending = functools.partial(self._reader.ending, self._req, self.before)
        drafter.poll(first, ending, step_s, now)
        draft, is_complete = drafter.draft, drafter.is_complete
        has_grown = self._streams and len(draft) > known
        if is_complete or (has_grown and not self._reader.may_be_cut(draft)):
            start = trial.boundaries[-1].length if trial.boundaries else 0
            cuts = self._reader.boundaries(draft[start:])[: None if is_complete else -1]
            trial.boundaries += [Boundary(start + length, start + row) for length, row in cuts]
            trial.text, trial.is_complete = [first, *draft], is_complete

    def release(self) -> list[int]:
        """The tokens that have passed since the last call."""
        if not (self._streams or self.trial.is_over):
            return []
        start, self.released = self.released, self.trial.passed
        return self.drafter.draft[start : self.released]

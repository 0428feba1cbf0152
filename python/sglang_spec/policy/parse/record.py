"""What PARSE has done for one request, over all its drafts."""

import dataclasses

from sglang_spec.config.parse import MIN_GAP, Terms

MOST_FAILURES = 2  # drafts in a row of which nothing passed. The target then writes the rest.


@dataclasses.dataclass
class AnswerRecord:
    terms: Terms
    kept: int = 0
    drafted: int = 0
    passes: int = 0
    rows: int = 0  # of those passes
    draft_s: float = 0.0  # for which it was held, and not being judged
    judge_s: float = 0.0
    charged_s: float = 0.0  # see `route.py`
    # For each draft, the lengths of its segments up to the first that failed.
    segments: list[list[int]] = dataclasses.field(default_factory=list)
    _failures: int = 0

    def repair_length(self, passed: int) -> int | None:
        """After a draft with a segment that failed: how much the target writes before the next.

        It depends on no timing, so that a calibration's answers are the ones that are served.
        """
        self._failures = 0 if passed else self._failures + 1
        if not self.terms.resume or self._failures >= MOST_FAILURES:
            return None
        return max(MIN_GAP, self.segments[-1][-1])

    def outcome(self, cause: str | None) -> str:
        """`cause` is why the latest draft was not judged to its end."""
        if not self.kept:
            return cause or "none"
        return "whole" if self.kept == self.drafted and not cause else "part"

    def report(self, cause: str | None) -> dict[str, object]:
        return {
            "outcome": self.outcome(cause),
            "cause": cause,
            "judged_tokens": self.kept,
            "drafted_tokens": self.drafted,
            "judged_rows": self.rows,
            "passes": self.passes,
            "segments": list(self.segments),
            "draft_seconds": self.draft_s,
            "judge_seconds": self.judge_s,
        }

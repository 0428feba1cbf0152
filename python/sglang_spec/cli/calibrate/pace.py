"""How long PARSE's answers take with one request at a time, from a few that were timed."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sglang_spec.cli.calibrate.journal import Entry
from sglang_spec.cli.errors import CommandError


class Course(NamedTuple):
    """An answer, and how PARSE gets to it."""

    tokens: list[int]
    kept: int
    drafts: list[list[int]]  # the lengths of their segments, as far as they are judged
    verdict_rows: int = 0  # a verdict is one pass over the whole draft

    @classmethod
    def of(cls, entry: Entry) -> "Course":
        """As it was served, by `likelihood`."""
        return cls(entry.tokens, entry.report["judged_tokens"], entry.report.get("segments", []))


@dataclasses.dataclass(frozen=True)
class Pace:
    draft_s: float  # for each token
    pass_s: float  # for each judging pass
    judge_s: float  # for each of its rows
    decode_s: float  # for each token of the exact path, with speculation

    @classmethod
    def of(cls, audits: Sequence[Entry], streamed: Sequence[Entry]) -> "Pace":
        """Audits have few, long passes, and `streamed` answers many short ones."""
        from scipy.optimize import nnls

        def total(name: str) -> float:
            return sum(float(audit.report.get(name, 0)) for audit in audits)

        draft_s = total("draft_seconds")
        decode_s = sum(audit.decode_s for audit in audits) - draft_s - total("judge_seconds")
        tokens = sum(len(audit.tokens) - 1 for audit in audits)
        if not (tokens and total("judged_rows")):
            raise CommandError("The answers end at their first token: there is nothing to draft.")
        reports = [entry.report for entry in (*audits, *streamed)]
        work = [(report.get("passes", 0), report.get("judged_rows", 0)) for report in reports]
        (pass_s, judge_s), _ = nnls(work, [report.get("judge_seconds", 0) for report in reports])
        draft_s /= total("drafted_tokens")
        return cls(draft_s, float(pass_s), float(judge_s), decode_s / tokens)

    def speedup(self, courses: Sequence[Course]) -> float:
        """In tokens a second, over the exact path."""
        tokens = sum(len(course.tokens) - 1 for course in courses)
        return tokens * self.decode_s / max(1e-9, sum(map(self._seconds, courses)))

    def _seconds(self, course: Course) -> float:
        writing_s = self.decode_s * (len(course.tokens) - 1 - course.kept)
        if course.verdict_rows:
            drafting_s = self.draft_s * sum(map(sum, course.drafts))
            return writing_s + drafting_s + self.pass_s + self.judge_s * course.verdict_rows
        return writing_s + sum(map(self._streaming_seconds, course.drafts))

    def _streaming_seconds(self, segments: list[int]) -> float:
        """Each pass takes the segments that were written during the one before."""
        ends, now, judged = list(itertools.accumulate(segments)), 0.0, 0
        for end in ends:
            if end > judged:
                now = max(now, self.draft_s * (end + 1))
                last = max(e for e in ends if e <= end or self.draft_s * (e + 1) <= now)
                now, judged = now + self.pass_s + self.judge_s * (last - judged), last
        return now

"""PARSE: where a drafted answer may be cut, and how its prefixes are judged piece by piece."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from sglang_spec.config.parse import MIN_GAP, Score, Terms

_CLOSERS = "\"')]*\u201d\u2019"
_STOPS, _WIDE_STOPS = (".", "!", "?"), ("\u3002", "\uff01", "\uff1f")


class Boundary(NamedTuple):
    length: int  # of the prefix, in draft tokens
    row: int  # the last that its suffix sees; row 0 is the token before the draft


def boundaries(spellings: Sequence[str], gap: int, *, ends_turn: bool) -> list[Boundary]:
    """Ends of sentences and lines, at most `gap` apart, and the end of the draft.

    A suffix closes the turn itself, so it does not see a last token that `ends_turn`.
    """
    body, lengths = len(spellings) - ends_turn, [0]
    for length in range(1, body):
        since = length - lengths[-1]
        if since >= gap or (since >= MIN_GAP and _is_break(*spellings[length - 1 : length + 1])):
            lengths.append(length)
    inner = [Boundary(length, length) for length in lengths[1:]]
    return [*inner, Boundary(len(spellings), body)] if spellings else []


def _is_break(token: str, following: str) -> bool:
    if following.startswith("\n"):
        return False  # the break is at the end of the line ends
    bare = token.rstrip(_CLOSERS)
    in_prose = bare.endswith(_STOPS) and following[:1].isspace()  # not in 3.5, nor in a.b()
    return "\n" in token or in_prose or bare.endswith(_WIDE_STOPS)


class Piece(NamedTuple):
    """One forward pass."""

    start: int  # the row of `chain[0]`; those before it have their KV already
    chain: list[int]
    following: list[int]  # the draft's token after each of them, as far as it goes
    asked: list[int]  # places in `chain` that get a suffix


@dataclasses.dataclass
class Trial:
    """The judging of one draft."""

    text: list[int]  # the token before the draft, and the draft
    boundaries: list[Boundary]
    terms: Terms
    suffix: int  # its length
    logprobs: list[float] = dataclasses.field(default_factory=list)  # of the draft's tokens
    scores: dict[Score, list[float]] = dataclasses.field(
        default_factory=lambda: {"likelihood": [], "verdict": []}
    )
    _planned: int = 0  # boundaries

    @property
    def _asks(self) -> bool:
        return self.terms.audit or self.terms.score == "verdict"

    @property
    def start(self) -> int:
        """The first row that has not been run."""
        done = len(self.scores["likelihood"])
        return self.boundaries[done - 1].row + 1 if done else 0

    @property
    def rows(self) -> int:
        """That have been run."""
        return self.start + self.suffix * len(self.scores["verdict"])

    @property
    def is_over(self) -> bool:
        """A prefix is only as likely as its worst segment, so after one fails all do."""
        likelihoods = self.scores["likelihood"]
        failed = min(likelihoods[-1:], default=1.0) < self.terms.threshold
        return len(likelihoods) == len(self.boundaries) or (failed and not self._asks)

    @property
    def passed(self) -> int:
        """The length of the longest prefix that has passed."""
        scores = [] if self.terms.audit else self.scores[self.terms.score]
        return longest([b.length for b in self.boundaries], scores, self.terms.threshold)

    def next_piece(self, most: int, cheap: int) -> Piece | None:
        """Of at most `most` rows; None if no boundary fits.

        Where a failure ends the trial, pieces double from `cheap` rows, so that few are wasted.
        """
        done, start, suffix = len(self.scores["likelihood"]), self.start, self.suffix * self._asks
        wanted = most if self._asks else min(most, max(cheap, start))
        rows: list[int] = []
        for boundary in self.boundaries[done:]:
            size = boundary.row + 1 - start + suffix * (len(rows) + 1)
            if size > (wanted if rows else most):
                break
            rows.append(boundary.row)
        if not rows:
            return None
        self._planned, end = done + len(rows), rows[-1] + 1
        asked = [row - start for row in rows] if self._asks else []
        return Piece(start, self.text[start:end], self.text[start + 1 : end + 1], asked)

    def note(self, logprobs: list[float], verdicts: list[float]) -> None:
        """Takes the result of the latest piece."""
        self.logprobs += logprobs
        self.scores["verdict"] += verdicts
        likelihoods = self.scores["likelihood"]
        for index in range(len(likelihoods), self._planned):
            start = self.boundaries[index - 1].length if index else 0
            segment = self.logprobs[start : self.boundaries[index].length]
            likelihoods.append(min([math.exp(sum(segment) / len(segment)), *likelihoods[-1:]]))


def longest(lengths: Sequence[int], scores: Sequence[float], threshold: float) -> int:
    pairs = zip(lengths, scores, strict=False)
    return max((length for length, score in pairs if score >= threshold), default=0)

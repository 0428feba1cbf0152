"""PARSE: where a drafted answer may be cut, and how its prefixes are judged piece by piece."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sglang_spec.config.parse import MIN_GAP, SCORES, Score, Terms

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
    following: list[int]  # the draft's token after each of them, if its likelihood is wanted
    asked: list[int]  # places in `chain` that get a suffix


@dataclasses.dataclass
class PrefixTrial:
    """The judging of one draft."""

    text: list[int]  # the token before the draft, and the draft
    boundaries: list[Boundary]
    terms: Terms
    suffix: int  # its length
    is_complete: bool = True  # or the draft is still growing, and boundaries are yet to come

    def __post_init__(self) -> None:
        wanted = SCORES if self.terms.audit else (self.terms.score,)
        self.scores: dict[Score, list[float]] = {score: [] for score in wanted}
        self._logprobs: list[float] = []  # of the draft's tokens
        self._done = self._planned = 0  # boundaries

    @property
    def start(self) -> int:
        """The first row that has not been run."""
        return self.boundaries[self._done - 1].row + 1 if self._done else 0

    @property
    def rows(self) -> int:
        """That have been run."""
        return self.start + self.suffix * len(self.scores.get("verdict", ()))

    @property
    def has_unjudged(self) -> bool:
        return self._done < len(self.boundaries)

    @property
    def has_failed(self) -> bool:
        """A prefix is only as likely as its worst segment, so after one fails all do."""
        scores = [] if "verdict" in self.scores else self.scores["likelihood"]
        return bool(scores) and scores[-1] < self.terms.threshold

    @property
    def is_over(self) -> bool:
        return self.has_failed or (self.is_complete and not self.has_unjudged)

    @property
    def segments(self) -> list[int]:
        """The lengths of those that passed, and of the one after them if that was judged."""
        ends, passed = [0, *(cut.length for cut in self.boundaries[: self._done])], self.passed
        return [end - start for start, end in itertools.pairwise(ends) if start <= passed]

    @property
    def passed(self) -> int:
        """The length of the longest prefix that has passed."""
        scores = [] if self.terms.audit else self.scores[self.terms.score]
        return longest([b.length for b in self.boundaries], scores, self.terms.threshold)

    def next_piece(self, most: int, cheap: int) -> Piece | None:
        """Of at most `most` rows; None if no boundary fits.

        Where a failure ends the trial, pieces double from `cheap` rows, so that few are wasted.
        """
        start, asks = self.start, "verdict" in self.scores
        wanted = most if asks else min(most, max(cheap, start))
        rows: list[int] = []
        for boundary in self.boundaries[self._done :]:
            size = boundary.row + 1 - start + asks * self.suffix * (len(rows) + 1)
            if size > (wanted if rows else most):
                break
            rows.append(boundary.row)
        if not rows:
            return None
        self._planned, end = self._done + len(rows), rows[-1] + 1
        following = self.text[start + 1 : end + 1] if "likelihood" in self.scores else []
        return Piece(start, self.text[start:end], following, [r - start for r in rows if asks])

    def note(self, logprobs: list[float], verdicts: list[float]) -> None:
        """Takes the result of the latest piece."""
        self._logprobs += logprobs
        self.scores.get("verdict", []).extend(verdicts)
        if (known := self.scores.get("likelihood")) is not None:
            ends = [0, *(boundary.length for boundary in self.boundaries)]
            for index in range(self._done, self._planned):
                segment = self._logprobs[ends[index] : ends[index + 1]]
                known.append(min([math.exp(sum(segment) / len(segment)), *known[-1:]]))
        self._done = self._planned


def longest(lengths: Sequence[int], scores: Sequence[float], threshold: float) -> int:
    pairs = zip(lengths, scores, strict=False)
    return max((length for length, score in pairs if score >= threshold), default=0)

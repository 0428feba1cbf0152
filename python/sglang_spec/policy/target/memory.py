"""Drafts from the target's earlier answers, for the requests that may know of them."""

from collections.abc import Sequence

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target.chains import Chains, Depths
from sglang_spec.policy.target.corpus import BACK, LONGEST_MATCH, NO_SCOPE, Corpus
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol.arrays import Array

_LEAST_MATCH = 2
# A guess at how often a match goes on, by its length and by the number of answers that agree on
# the next token, which is 0 if they disagree. Calibration corrects it.
_ODDS = (np.arange(3 * LONGEST_MATCH)[:, None] / 5) ** 1.7 * np.array([0.4, 1, 2.5, 4, 6])
_CONFIDENCE = _ODDS / (1 + _ODDS)
_SOURCE = SOURCES.index("memory")
GAP_S = 0.0008  # that probing it and merging its drafts add to a round's gap
_UNFORESEEN = 0.25  # tokens that a round may expect of the matches that its last step begins


class Memory:
    def __init__(self, requests: RequestTable, capacity: int) -> None:
        self._requests, self.corpus = requests, Corpus(capacity)
        self._pays = True

    def _scopes(self, rows: Array | int, setting: str) -> Array:
        requests = self._requests
        allowed = setting == "shared" or (setting == "salted") & requests.is_salted[rows]
        return np.where(allowed, requests.scope[rows], NO_SCOPE)

    def remember(self, row: int, answer: Sequence[int], setting: str) -> None:
        if (scope := int(self._scopes(row, setting))) != NO_SCOPE and len(answer):
            request = self._requests.arrived_as[row]
            self.corpus.add(scope, request.text[: request.prompt_length], np.array(answer))

    def forget(self) -> None:
        """Also what the requests at hand have written, or will."""
        self.corpus.clear()
        self._requests.scope[:] = NO_SCOPE

    def foresee(self, rows: Array, setting: str, rate: float) -> None:
        """While the device works: whether the matches so far are worth this round's `GAP_S`.

        `rate` is the tokens a second that time is worth.
        """
        self._pays = (cost := rate * GAP_S - _UNFORESEEN) <= 0
        if not self._pays and len(self.corpus) and (scopes := self._scopes(rows, setting)).any():
            # A match's odds are the tokens that it should bring. Other sources bring about one.
            odds = _ODDS[self._matches(rows, scopes)[1].clip(0), 1] * (scopes != NO_SCOPE)
            self._pays = (odds - 1).clip(0).sum() >= cost

    def _matches(self, rows: Array, scopes: Array) -> tuple[Array, Array]:
        endings = self._requests.at(rows[:, None], self._requests.length[rows, None] - BACK)
        return self.corpus.longest(self.corpus.candidates(scopes, endings), scopes, endings)

    def propose(self, rows: Array, depths: Depths, setting: str) -> Chains | None:
        corpus = self.corpus
        if not (self._pays and len(corpus) and (scopes := self._scopes(rows, setting)).any()):
            return None
        starts, matched = self._matches(rows, scopes)
        # A short match says little about much more than its own length.
        depths = depths._replace(usual=np.minimum(depths.usual, matched))
        counts = depths.after(matched, _LEAST_MATCH) * (scopes != NO_SCOPE)
        if not counts.any():
            return None
        tokens, votes = corpus.follow(starts, counts)
        lengths = matched[:, None] + np.arange(tokens.shape[1])
        # A text that disagrees counts only if it matches the request as far back.
        agreeing = np.where(-votes >= lengths, 0, np.maximum(votes, 1))
        return Chains(tokens, _CONFIDENCE[lengths, agreeing], _SOURCE)

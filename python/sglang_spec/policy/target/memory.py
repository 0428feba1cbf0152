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


class Memory:
    def __init__(self, requests: RequestTable, capacity: int) -> None:
        self._requests, self.corpus = requests, Corpus(capacity)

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

    def propose(self, rows: Array, depths: Depths, setting: str) -> Chains | None:
        requests, corpus = self._requests, self.corpus
        if not len(corpus) or not (scopes := self._scopes(rows, setting)).any():
            return None
        endings = requests.at(rows[:, None], requests.length[rows, None] - BACK)
        starts, matched = corpus.longest(corpus.candidates(scopes, endings), scopes, endings)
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

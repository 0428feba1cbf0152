"""Drafts from the text that a client expects, such as a file that it has asked to have edited."""

import itertools

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target.chains import Chains, Depths
from sglang_spec.policy.target.corpus import BACK, LONGEST_MATCH, NO_SCOPE, Corpus
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol.arrays import Array

CAPACITY = 2**22  # tokens. A prediction is lost once so many have come after it.
# After an edit the answer goes on near the place where it left the prediction. These are tried
# first, the nearest first, since one or two tokens find a place there that the index cannot.
_NEAR = np.array(sorted(range(-24, 40), key=lambda offset: abs(offset - 0.25)))
_FOUND = 3  # tokens of a match from which it is taken for the place
# A guess at how often a match of each length goes on; calibration corrects it.
_CONFIDENCE = np.interp(np.arange(3 * LONGEST_MATCH), (0, 1, 2, 4, 12), (0.2, 0.5, 0.75, 0.9, 0.98))
_SOURCE = SOURCES.index("prediction")


class Predictions:
    def __init__(self, requests: RequestTable) -> None:
        self._requests, self.corpus, self._numbers = requests, Corpus(CAPACITY), itertools.count(1)
        self._scope = requests.column(NO_SCOPE)  # each has its own
        # Where the answer last stood in its prediction, and how long its text was then.
        self._position, self._length = requests.column(0), requests.column(0)

    def add(self, row: int) -> None:
        request = self._requests.arrived_as[row]
        if request.prediction is not None and not request.exclusion:
            self._scope[row] = scope = next(self._numbers)
            prompt = request.text[: request.prompt_length]
            self._position[row] = self.corpus.add(scope, prompt, request.prediction)

    def propose(self, rows: Array, depths: Depths) -> Chains | None:
        if not len(places := self._scope[rows].nonzero()[0]):
            return None
        requests, corpus, own = self._requests, self.corpus, rows[places]
        scopes, lengths = self._scope[own], requests.length[own]
        endings = requests.at(own[:, None], lengths[:, None] - BACK)
        # An answer may say something else first. Until it has been found, expect the start.
        written = np.minimum(lengths - self._length[own], LONGEST_MATCH) * (self._length[own] > 0)
        near = (self._position[own] + written)[:, None] + _NEAR
        tried = np.concatenate((near, corpus.candidates(scopes, endings)), 1)
        found, matches = corpus.longest(tried, scopes, endings)
        sure = matches >= _FOUND
        self._position[own[sure]], self._length[own[sure]] = found[sure], lengths[sure]
        starts, matched = np.zeros_like(rows), np.full(len(rows), -1)
        starts[places], matched[places] = found, matches
        # The client's word counts for some tokens of a match.
        if not (counts := depths.after(2 * matched, 0)).any():
            return None
        tokens, _ = corpus.follow(starts, counts)
        return Chains(tokens, _CONFIDENCE[matched[:, None] + np.arange(tokens.shape[1])], _SOURCE)

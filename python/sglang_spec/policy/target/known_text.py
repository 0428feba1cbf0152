"""The sources that draft from text that is already there, with no model."""

import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.target.chains import Chains, Depths
from sglang_spec.policy.target.lookup import Lookup
from sglang_spec.policy.target.memory import Memory
from sglang_spec.policy.target.prediction import Predictions
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol.arrays import Array

# Tokens that a round indexes, so that a long text delays none: some, and more for each request.
_INDEXED, _INDEXED_EACH = 256, 8


class KnownText:
    def __init__(self, requests: RequestTable, memory_tokens: int) -> None:
        self._requests, self._lookup = requests, Lookup(requests)
        self.memory, self.predictions = Memory(requests, memory_tokens), Predictions(requests)

    def index(self, rows: Array, options: Options, rate: float = 0.0) -> None:
        """A round calls this while the device works. Its time is worth `rate` tokens a second."""
        if options.lookup == "on":
            self._lookup.index(rows[self._requests.room(rows) > 0])
        for corpus in (self.memory.corpus, self.predictions.corpus):
            corpus.index(_INDEXED + _INDEXED_EACH * len(rows))
        self.memory.foresee(rows, options.memory, rate)

    def propose(self, rows: Array, options: Options) -> list[Chains]:
        """Where several name a token, it counts for the last of them."""
        room = self._requests.room(rows)
        longest = options.num_steps, options.longest_draft
        depths = Depths(*(np.minimum(most, room) for most in longest))
        proposals = (
            self._lookup.propose(rows, depths) if options.lookup == "on" else None,
            self.memory.propose(rows, depths, options.memory),
            self.predictions.propose(rows, depths),
        )
        return [chains for chains in proposals if chains]

    def propose_after(self, row: int, tokens: list[int], options: Options) -> list[Chains]:
        """For one request, as if its text went on with these."""
        rows = np.array([row])
        self._requests.append(rows, np.array([len(tokens)]), np.array(tokens))
        try:
            return self.propose(rows, options)
        finally:
            self._requests.length[row] -= len(tokens)

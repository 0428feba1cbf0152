"""Texts in a ring, each with a scope, and an index from their endings to where they go on.

Every operation is a fixed number of array operations for a whole batch. What the index names is
checked against the text and its scope, so a collision or a stale entry only loses a match.
"""

import secrets

import numpy as np

from sglang_spec.policy.target.chains import NO_TOKEN
from sglang_spec.protocol.arrays import Array

NO_SCOPE = 0
LONGEST_MATCH = 32
BACK = np.arange(1, LONGEST_MATCH + 1)
_ENDINGS = np.array([2, 4, 8, 20])  # the lengths that are indexed
_MOST_VOTES = 4


class Corpus:
    """A position counts the tokens that were ever added. Only the last `capacity` are there."""

    def __init__(self, capacity: int, seed: int | None = None) -> None:
        self.capacity = capacity
        # Unless the hash is secret, a client could aim its texts at another's entries.
        random = np.random.default_rng(secrets.randbits(64) if seed is None else seed)
        odd = random.integers(0, 2**62, (LONGEST_MATCH + 1, len(_ENDINGS))) * 2 + 1
        self._scope_weights, self._weights = odd[0], odd[1:] * (BACK[:, None] <= _ENDINGS)
        self._bits = (len(_ENDINGS) * capacity - 1).bit_length()
        self.clear()

    def clear(self) -> None:
        # The system hands over this memory only as it is written.
        self._tokens = np.zeros(self.capacity, np.int32)
        self._scopes = np.zeros(self.capacity, np.int64)
        # How often in a row a token has followed its ending, or minus the length of the ending
        # that it shares with a text that went on otherwise.
        self._votes = np.zeros(self.capacity, np.int8)
        self._places = np.zeros(2**self._bits, np.int32)
        self._end = self._indexed = 0

    def __len__(self) -> int:
        return min(self._end, self.capacity)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self._tokens, self._scopes, self._votes, self._places))

    def add(self, scope: int, lead: Array, text: Array) -> int:
        """Returns where `text` starts. The tokens that `lead` to it are matched, never drafted."""
        lead = lead[-LONGEST_MATCH:]
        whole = np.concatenate((lead, text, (NO_TOKEN,)))[-self.capacity :]
        places = (self._end + np.arange(len(whole))) % self.capacity
        self._tokens[places], self._scopes[places], self._votes[places] = whole, NO_SCOPE, 1
        self._scopes[places[-len(text) - 1 : -1]] = scope
        self._end += len(whole)
        return self._end - 1 - len(text)

    def index(self, most: int) -> None:
        """Takes in so many of the tokens that are new."""
        start = max(self._indexed, self._end - self.capacity)
        self._indexed = min(self._end, start + most)
        if start == self._indexed:
            return
        places = np.arange(start, self._indexed) % self.capacity
        places = places[self._scopes[places] != NO_SCOPE]
        scopes, endings = self._scopes[places], self._endings(places)
        keys = self._keys(scopes, endings)
        earlier, matched = self.longest(self._places[keys], scopes, endings)
        agreeing = np.clip(self._votes[earlier], 1, _MOST_VOTES - 1) + 1
        votes = np.where(self._tokens[earlier] == self._tokens[places], agreeing, -matched)
        self._votes[places] = np.where(matched >= _ENDINGS[0], votes, 1)
        self._places[keys] = places[:, None]

    def candidates(self, scopes: Array, endings: Array) -> Array:
        """[requests, few]: where texts may go on that end so. `endings` have the nearest first."""
        places: Array = self._places[self._keys(scopes, endings)]
        return places

    def longest(self, positions: Array, scopes: Array, endings: Array) -> tuple[Array, Array]:
        """Each request's first position with the longest match, and that length.

        The length is -1 where none of them is in the request's scope.
        """
        same = self._endings(positions) == endings[:, None]
        matched = np.where(same.all(2), LONGEST_MATCH, same.argmin(2))
        matched[self._scopes.take(positions, mode="wrap") != scopes[:, None]] = -1
        best = np.arange(len(scopes)), matched.argmax(1)
        return positions[best], matched[best]

    def follow(self, starts: Array, depths: Array) -> tuple[Array, Array]:
        """[requests, depth]: the tokens from there to the end of their text, and their votes."""
        ahead = np.arange(depths.max())
        places = (starts[:, None] + ahead) % self.capacity
        tokens = self._tokens[places]
        ended = np.logical_or.accumulate(tokens == NO_TOKEN, 1) | (ahead >= depths[:, None])
        return np.where(ended, NO_TOKEN, tokens), self._votes[places]

    def _endings(self, positions: Array) -> Array:
        endings: Array = self._tokens.take(positions[..., None] - BACK, mode="wrap")
        return endings

    def _keys(self, scopes: Array, endings: Array) -> Array:
        hashes = (endings + 1) @ self._weights + scopes[:, None] * self._scope_weights
        keys: Array = hashes >> (64 - self._bits)
        return keys

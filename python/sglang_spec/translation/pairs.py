"""The vocabularies that a drafter has learnt from its targets, each paired with its own."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.vocabulary import compatible
from sglang_spec.translation import chat
from sglang_spec.translation.trees import Retokenizer
from sglang_spec.translation.vocabulary import MARKER, Vocabulary, spellings_in

MAX_VOCABULARIES = 8
LEARNING_PERIOD_S = 5.0  # learning one holds up the server, so they come no faster than this
LEAST_REACH = 0.01  # of a draft token whose word is new. Encoding rarer ones would take most time.
DIRECT = 0  # the number of a vocabulary that needs no translation
UNWANTED = -1


class TokenMaps(NamedTuple):
    """[vocabularies, the drafter's tokens]. Learning makes a new one, so a device can keep it."""

    first: Array  # the first of the target's tokens that spell it, or `UNWANTED`
    counts: Array  # how many those are


class Pair(NamedTuple):
    number: int
    theirs: Vocabulary
    lengths: Array  # of its tokens' spellings
    inward: Retokenizer
    outward: Retokenizer

    def size_of(self, tokens: Array) -> int:
        """In bytes, before the cost of spelling them."""
        return int(self.lengths.take(tokens, mode="clip").sum())


class Pairs:
    def __init__(self, own: m.TokenizerData, vocab_size: int, stop: int | None) -> None:
        """`vocab_size` is the model's, and `stop` the token with which it ends an answer."""
        self._stop = stop
        self._size = max(vocab_size, len(own.lengths))
        self._known: dict[tuple[bytes, bytes], Pair | None] = {}
        self._learnt_at = -np.inf
        self.template = chat.with_plain_turns(own)
        self.own = Vocabulary(spellings_in(own), own.sample)
        self.maps = TokenMaps(np.arange(self._size)[None], np.ones((1, self._size), np.int64))

    def find(self, data: m.TokenizerData, in_use: Collection[int], now: float) -> Pair | None:
        """None for our own vocabulary in another spelling. Raises LookupError if it cannot now."""
        key = data.spellings, data.lengths
        if key not in self._known:
            if now < self._learnt_at + LEARNING_PERIOD_S:
                raise LookupError("the drafter has just learnt another tokenizer")
            if len(self._known) >= MAX_VOCABULARIES:
                self._forget_one(in_use)
            self._learnt_at, self._known[key] = now, self._learn(data)
        return self._known[key]

    def _forget_one(self, in_use: Collection[int]) -> None:
        for key, pair in self._known.items():
            if pair is None or pair.number not in in_use:
                del self._known[key]
                return
        raise LookupError(f"the drafter translates for {MAX_VOCABULARIES} tokenizers already")

    def _learn(self, data: m.TokenizerData) -> Pair | None:
        spellings = spellings_in(data)
        if compatible(self.own.spellings, spellings):
            return None
        taken = {DIRECT, *(pair.number for pair in self._known.values() if pair)}
        number = min(set(range(len(taken) + 1)) - taken)
        theirs = Vocabulary(spellings, data.sample)
        inward = Retokenizer(theirs, self.own, covers_tails=False)
        outward = Retokenizer(self.own, theirs, covers_tails=True, least=LEAST_REACH)
        pair = Pair(number, theirs, np.frombuffer(data.lengths, "u1"), inward, outward)
        words = [self._in(pair.theirs, text) for text in self.own.spellings]
        if self._stop is not None:
            # The target finds its own end as a bonus token. Drafts are for where it goes on.
            words[self._stop] = ()
        words += [()] * (self._size - len(words))
        rows = [word[0] if word else UNWANTED for word in words], list(map(len, words))
        tables = zip((self.maps.first, self.maps.counts), rows, strict=True)
        self.maps = TokenMaps(*(np.vstack((t[:number], row, t[number + 1 :])) for t, row in tables))
        return pair

    @staticmethod
    def _in(theirs: Vocabulary, spelling: bytes) -> tuple[int, ...]:
        """A special token that the target lacks is one that it will never pick."""
        if not spelling or (spelling not in theirs.ids and MARKER.fullmatch(spelling)):
            return ()
        return theirs.encode_piece(spelling)

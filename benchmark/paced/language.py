"""The scripted language: what the target says next, and what the drafter believes it will."""

import numpy as np

from sglang_spec.protocol.arrays import Array

VOCABULARY, FIRST_WORD = 512, 8
NEVER = -30.0  # as a logit
# The chance that the drafter's first choice is right is one of these. With the others' chances
# below, its three best are right 74%, 11% and 4% of the time, as SmolLM2-135M's are for 1.7B.
_FIRST_CHANCES = (0.25, 0.4, 0.55, 0.8, 0.95, 0.98, 0.99, 0.995)
HIT_RATE = float(np.mean(_FIRST_CHANCES))
_SPACING = (0, 101, 211, 307)  # of its three best tokens, and of one that it does not think of
_TEMPERATURE = 1.5  # a real drafter's softmax is so much flatter than its chances
# By how many tokens of a long text a drafter sees: the share of its right guesses that it loses.
# They are from `benchmark/excerpts.py`.
_FORGOTTEN = {64: 0.33, 128: 0.29, 256: 0.22, 512: 0.08, 1000: 0.0}


class Language:
    """A word decides the next one, so real weights can speak it too.

    The words stand in one ring, which is longer than an answer. So an answer does not repeat
    itself, but different answers run together, which would flatter drafts from earlier ones.
    """

    def __init__(self, seed: int) -> None:
        rng, count = np.random.default_rng(seed), VOCABULARY - FIRST_WORD
        ring = FIRST_WORD + rng.permutation(count)
        self.following = np.full(VOCABULARY, FIRST_WORD)
        self.following[ring] = np.roll(ring, -1)
        # Evenly spread and then shuffled, so that few words still give exactly those rates.
        each = count // len(_FIRST_CHANCES)
        first, luck = np.repeat(_FIRST_CHANCES, each), (np.arange(count) % each + 0.5) / each
        second, third = np.minimum(0.42 * (1 - first), first - 0.01), 0.16 * (1 - first)
        chances = np.column_stack((first, second, third))
        rank = (chances.cumsum(1) < luck[:, None]).sum(1)
        words = FIRST_WORD + rng.permutation(count)
        self.target_logits = np.full((VOCABULARY, VOCABULARY), NEVER, np.float32)
        self.target_logits[np.arange(VOCABULARY), self.following] = 0
        self.drafter_logits = self._guesses(words, chances, rank)
        # What it guesses without the text that would have told it: right at its second try at best.
        self._blind_logits = self._guesses(
            words, chances, np.maximum(rank, rng.choice((1, 3, 3), count))
        )
        self._need = rng.random(VOCABULARY)

    def _guesses(self, words: Array, chances: Array, rank: Array) -> Array:
        """Logits under which the word that follows each of `words` has that `rank`."""
        offsets = np.array(_SPACING[:3]) - np.take(_SPACING, rank)[:, None]
        best = FIRST_WORD + (self.following[words, None] - FIRST_WORD + offsets) % len(words)
        logits = self.target_logits.copy()
        logits[words, FIRST_WORD:] = np.log((1 - chances.sum(1, keepdims=True)) / 13) / _TEMPERATURE
        logits[words[:, None], best] = np.log(chances) / _TEMPERATURE
        return logits

    def guess(self, tokens: Array, contexts: Array) -> Array:
        """The drafter's logits after `tokens`, when it sees so many before each."""
        lost = np.interp(contexts, list(_FORGOTTEN), list(_FORGOTTEN.values()))
        logits, blind = self.drafter_logits[tokens], self._need[tokens] < lost
        logits[blind] = self._blind_logits[tokens[blind]]
        return logits

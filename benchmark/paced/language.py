"""The scripted language: what the target says next, and what the drafter believes it will."""

import numpy as np

from sglang_spec.protocol.arrays import Array

VOCABULARY, FIRST_WORD = 512, 8
_ENTRIES = 2**16
_NEVER = -30.0  # as a logit
# The chance that the drafter's first choice is right is one of these. With the others' chances
# below, its three best are right 74%, 11% and 4% of the time, as SmolLM2-135M's are for 1.7B.
_FIRST_CHANCES = (0.25, 0.4, 0.55, 0.8, 0.95, 0.98, 0.99, 0.995)
_SPACING = (0, 101, 211, 307)  # of its three best tokens, and of one that it does not think of
_TEMPERATURE = 1.5  # a real drafter's softmax is so much flatter than its chances


class Language:
    """A token and its position decide what follows, so a text does not repeat itself.

    Different requests' texts do run together, which would flatter drafts from earlier answers.
    """

    def __init__(self, seed: int) -> None:
        rng, words = np.random.default_rng(seed), VOCABULARY - FIRST_WORD
        choices = FIRST_WORD + np.add.outer(rng.integers(0, words, _ENTRIES), _SPACING) % words
        first = np.take(_FIRST_CHANCES, rng.integers(0, len(_FIRST_CHANCES), _ENTRIES))
        second, third = np.minimum(0.42 * (1 - first), first - 0.01), 0.16 * (1 - first)
        chances = np.column_stack((first, second, third))
        right = (chances.cumsum(1) < rng.random((_ENTRIES, 1))).sum(1)
        self._truth, self._best = choices[np.arange(_ENTRIES), right], choices[:, :3]
        self._best_logits = np.log(chances) / _TEMPERATURE
        self._other_logits = np.log((1 - chances.sum(1)) / 13) / _TEMPERATURE

    @staticmethod
    def _entries(tokens: Array, positions: Array) -> Array:
        return (40503 * tokens + 9973 * positions) % _ENTRIES

    def following(self, tokens: Array, positions: Array) -> Array:
        return self._truth[self._entries(tokens, positions)]

    def target_logits(self, tokens: Array, positions: Array) -> Array:
        logits = np.full((len(tokens), VOCABULARY), _NEVER, np.float32)
        logits[np.arange(len(tokens)), self.following(tokens, positions)] = 0
        return logits

    def drafter_logits(self, tokens: Array, positions: Array) -> Array:
        entries = self._entries(tokens, positions)
        logits = self._other_logits[entries, None].astype(np.float32).repeat(VOCABULARY, 1)
        logits[:, :FIRST_WORD] = _NEVER
        logits[np.arange(len(tokens))[:, None], self._best[entries]] = self._best_logits[entries]
        return logits

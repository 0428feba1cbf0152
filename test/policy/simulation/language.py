"""A made-up pair of models, in which the small one is right as often as a real one was."""

import dataclasses
import functools
import math
import random
import statistics

VOCAB_SIZE = 2**20
# Of the first choice's confidence, in logits: real drafters are mostly sure, and sometimes lost.
SPREAD = 1.8
# What each later choice takes of the chance that is left. With a first choice that is right 74%
# of the time, two cover 85% and four 92%, as with SmolLM2-135M for SmolLM2-1.7B.
LATER_CHOICES = (0.45, 0.3, 0.22)
FORGETTING = 0.37  # guesses that are lost, over the square of the share of a text that is unseen
_MATCH = 2  # tokens that must repeat before lookup proposes the next
_QUANTILES = [statistics.NormalDist(0, SPREAD).inv_cdf((i + 0.5) / 64) for i in range(64)]


@dataclasses.dataclass(frozen=True)
class Language:
    hit_rate: float  # how often the target's token is the drafter's first choice
    lookup_share: float = 0.0  # of positions, where lookup proposes that first choice too

    @functools.cached_property
    def confidences(self) -> list[list[float]]:
        """Equally likely lists. They are true: a choice is right as often as it says."""
        low, high = -20.0, 20.0
        for _ in range(40):
            middle = (low + high) / 2
            firsts = [1 / (1 + math.exp(-middle - z)) for z in _QUANTILES]
            too_low = statistics.fmean(firsts) < self.hit_rate
            low, high = (middle, high) if too_low else (low, middle)
        return list(map(_with_later_choices, firsts))

    @property
    def copy_chance(self) -> float:
        """That a passage of the prompt begins. It goes on until the drafter is wrong."""
        if not self.lookup_share:
            return 0.0
        length = 1 / (1 - self.hit_rate)
        return 1 / (1 + max(0.0, length / self.lookup_share - length - _MATCH))


def _with_later_choices(first: float) -> list[float]:
    chances = [first]
    for share in LATER_CHOICES:
        chances.append(min(chances[-1], share * (1 - sum(chances))))
    return chances


class Script:
    """One request's whole text, and what the drafter would guess anywhere in it or off it."""

    def __init__(self, language: Language, prompt: int, answer: int, rng: random.Random) -> None:
        self._confidences, self.prompt_length = language.confidences, prompt
        self.length = prompt  # of the text that the target has written
        self.text = rng.choices(range(VOCAB_SIZE), k=prompt)
        self._guesses: list[list[tuple[int, float]]] = []
        source, copied = 0, None
        for level, luck in _evenly(answer, rng):
            confidences = self._confidences[int(level * len(self._confidences))]
            rank = _rank(confidences, luck)
            tokens = rng.choices(range(VOCAB_SIZE), k=len(confidences) + 1)
            if copied is None and rng.random() < language.copy_chance:
                source, copied = rng.randrange(prompt), 0
            if copied is not None:
                place = rank if copied < _MATCH else 0
                tokens[place] = self.text[source + copied]
                copied = copied + 1 if place == rank else None
            self.text.append(tokens[rank])
            self._guesses.append(list(zip(tokens, confidences, strict=False)))

    def candidates(self, position: int, token: int, seen: float = 1.0) -> list[tuple[int, float]]:
        """Tokens and their chances, to follow `token` at that position, if that share is `seen`."""
        key = hash((position, token))
        is_lost = key % 1000 < 1000 * FORGETTING * (1 - seen) ** 2
        if (
            self.prompt_length <= position + 1 < len(self.text)
            and self.text[position] == token
            and not is_lost
        ):
            return self._guesses[position + 1 - self.prompt_length]
        # The drafter cannot tell that it has left the text, so it is as sure as ever.
        confidences = self._confidences[key % len(self._confidences)]
        return [((key // 64 + rank) % VOCAB_SIZE, p) for rank, p in enumerate(confidences)]


def _evenly(count: int, rng: random.Random) -> list[tuple[float, float]]:
    """Uniform pairs from a shuffled lattice, so that even a short text has the hit rate."""
    x, y, golden = rng.random(), rng.random(), (math.sqrt(5) - 1) / 2
    pairs = [((i + x) / count, (i * golden + y) % 1) for i in range(count)]
    rng.shuffle(pairs)
    return pairs


def _rank(confidences: list[float], luck: float) -> int:
    for rank, confidence in enumerate(confidences):
        if (luck := luck - confidence) < 0:
            return rank
    return len(confidences)

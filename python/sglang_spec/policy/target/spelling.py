"""Which token a target tends to write where a grammar leaves it little choice.

Forced text can be split into tokens in many ways, and JSON may have white space anywhere between
its parts. So the guess is the longest token of forced text, and for punctuation whatever this
answer, or else ordinary JSON, has had after the same token. No answer learns from another.
"""

import functools
import itertools
import json
from collections.abc import Callable, Sequence

import numpy as np

from sglang_spec.protocol.arrays import Array

_PUNCTUATION = '{}[]",: \t\n'
_WORD = -1  # stands for any token that is not punctuation
_FEW_WORDS = 32  # of a mask. Forced text allows a token for each of its prefixes, and little else.
_FORCED, _USUAL, _POSSIBLE = 0.95, 0.85, 0.35  # confidences, which calibration corrects
_SAMPLE = {"a": "b", "c": "d", "e": 1, "f": 2, "g": ["h", "i"], "j": {"k": "l"}, "m": [3], "n": "o"}
_SAMPLES = (_SAMPLE, {"a": "b", "c": 1}, [{"a": "b"}, {"c": "d"}])


def allows(mask: Array, token: int) -> bool:
    """`mask` has a bit for each token, in words of 32."""
    return 0 <= token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)


class Spellings:
    """Of one vocabulary."""

    def __init__(self, encode: Callable[[str], list[int]], decode: Callable[[int], str]) -> None:
        self.text = functools.cache(decode)
        one_line, indented = (
            [encode(json.dumps(sample, indent=indent)) for sample in _SAMPLES]
            for indent in (None, 2)
        )
        # By whether the answer is on one line: the punctuation after each token, usual first.
        self.followers = {
            True: self._followers(one_line + indented),
            False: self._followers(indented + one_line),
        }

    def kind(self, token: int) -> int:
        text = self.text(token)
        return token if text and not text.strip(_PUNCTUATION) else _WORD

    def _followers(self, texts: list[list[int]]) -> dict[int, list[int]]:
        followers: dict[int, dict[int, None]] = {}
        for text in texts:
            for before, token in itertools.pairwise([_WORD, *map(self.kind, text)]):
                if token != _WORD:
                    followers.setdefault(before, {})[token] = None
        return {before: list(tokens) for before, tokens in followers.items()}


class Speller:
    """Of one answer."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings, self._followers = spellings, dict[int, list[int]]()
        self._last, self._is_one_line = _WORD, True
        self.length = 0  # of the answer that it has read

    def read(self, tokens: Sequence[int]) -> None:
        for token in map(self._spellings.kind, tokens):
            if token != _WORD:
                earlier = self._followers.get(self._last, ())
                self._followers[self._last] = [token, *(t for t in earlier if t != token)]
                self._is_one_line &= "\n" not in self._spellings.text(token)
            self._last = token
        self.length += len(tokens)

    def guess(self, drafts: Sequence[int], mask: Array) -> tuple[int, float] | None:
        """The token after the answer and these `drafts`, with a confidence."""
        spellings, words = self._spellings, np.count_nonzero(mask)
        if not 0 < words < len(mask) / 2:
            return None  # free text
        last = spellings.kind(drafts[-1]) if drafts else self._last
        is_one_line = self._is_one_line and not any("\n" in spellings.text(t) for t in drafts)
        usual = (*self._followers.get(last, ()), *spellings.followers[is_one_line].get(last, ()))
        if (token := next((t for t in usual if allows(mask, t)), None)) is not None:
            # A number, for one, may also go on.
            return token, _USUAL if last != _WORD or words <= _FEW_WORDS else _POSSIBLE
        if words > _FEW_WORDS:
            return None
        places = mask.nonzero()[0]
        bits = np.unpackbits(mask[places].view(np.uint8), bitorder="little").nonzero()[0]
        texts = {spellings.text(t): t for t in (places[bits >> 5] * 32 + (bits & 31)).tolist()}
        if not (longest := max(texts, key=len)):
            return None  # the answer's end, which the verify gives anyway
        return texts[longest], _FORCED if all(map(longest.startswith, texts)) else _POSSIBLE

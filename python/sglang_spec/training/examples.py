"""A target's prompt and answer, in the tokens that its drafter will read when it serves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sglang_spec.protocol import vocabulary
from sglang_spec.protocol.arrays import Array
from sglang_spec.translation import chat
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.translation.pairs import Pairs

MOST_TOKENS = 2048  # of an example, which bounds the memory of a step


class Example(NamedTuple):
    tokens: Array  # the prompt, then the answer
    answer_length: int


class Examples:
    def __init__(self, target_tokenizer: Any, own_tokenizer: Any, config: Any) -> None:
        """`config` is the drafter's. Raises ValueError if it could not draft for this target."""
        self._most = min(MOST_TOKENS, getattr(config, "max_position_embeddings", MOST_TOKENS))
        self._special = set(target_tokenizer.all_special_ids)
        self._pair, self._vocab_size = None, config.vocab_size
        fingerprints = map(vocabulary.fingerprint_of, (own_tokenizer, target_tokenizer))
        if not vocabulary.compatible(*fingerprints):
            own, theirs = map(describe_tokenizer, (own_tokenizer, target_tokenizer))
            if own is None or theirs is None:
                raise ValueError("their tokenizers differ, and one cannot be translated")
            self._pairs, self._template = Pairs(own, len(own_tokenizer), None), theirs
            self._pair = self._pairs.find(theirs, (), 0)
        if self._pair:
            self._vocab_size = len(target_tokenizer)

    def make(self, prompt: Sequence[int], answer: Sequence[int]) -> Example | None:
        """A long answer loses its end, and a long prompt its middle.

        None if either is empty, or has an id that is not the target's.
        """
        if max([*prompt, *answer], default=0) >= self._vocab_size:
            return None
        if answer and answer[-1] in self._special:  # the target finds its own end as a bonus token
            answer = answer[:-1]
        if self._pair:
            spell, encode = self._pair.theirs.spell, self._pairs.own.encode
            prompt = encode(chat.rewrite(spell(prompt), self._template, self._pairs.template))
            answer = encode(spell(answer))
        if not (prompt and answer):
            return None
        answer = answer[: max(self._most // 2, self._most - len(prompt))]
        if len(prompt) > (room := self._most - len(answer)):
            prompt = [*prompt[: room // 6], *prompt[room // 6 - room :]]
        return Example(np.array([*prompt, *answer], np.int32), len(answer))

"""Between a vocabulary's tokens and bytes, in both directions.

One encoder serves the drafter's own vocabulary and its targets'. Unlike their tokenizers, it takes
text that ends inside a character, adds no leading space and normalises nothing, so the tokens
that it gives spell the text that it was given. Only bytes that no token has are left out.
"""

import functools
import itertools
import re
from collections.abc import Iterable

import numpy as np
import regex
import tiktoken

from sglang_spec.protocol import messages as m

Tokens = tuple[int, ...]
# How special tokens are spelled, such as `<|im_end|>`, `</think>` and `[INST]`.
MARKER = regex.compile(rb"<(?=[^<>]{0,8}[A-Za-z])[^<>\s]{1,62}>|\[[A-Z/_]{3,62}\]")
_CACHED = 2**15
_PLAIN_WORD = re.compile(rb" ?[A-Z]?[a-z]{1,100}")  # which no splitter cuts

_RUN = "{1,128}"  # so that no piece takes long to encode
_LETTER = r"\p{L}\udc80-\udcff"  # the bytes of an unfinished character count as letters
_SIGNS, _ENDING = rf" ?[^\s\p{{N}}{_LETTER}]{_RUN}", r"'(?:[sdmt]|ll|[rv]e)"
_SPACES, _BLANK_LINES = rf"\s{_RUN}(?!\S)|\s{_RUN}", r"\s{0,128}[\r\n]"
_LEAD, _CASED = rf"[^\r\n\p{{N}}{_LETTER}]?", r"\p{Lu}{0,128}[\p{Ll}\p{Lm}\p{Lo}\p{M}\udc80-\udcff]"
_AFTER_WORDS = rf"\p{{N}}{{1,3}}|{_SIGNS}[\r\n]{{0,128}}|{_BLANK_LINES}|{_SPACES}"
# The usual ways to cut a text into pieces that no token crosses. A peer's own regular expression
# could take any time to run, so we take the one of these that best fits its sample.
_SPLITTERS = [
    regex.compile(pattern + "|.", regex.DOTALL)
    for pattern in (
        rf"{_ENDING}| ?[{_LETTER}]{_RUN}| ?\p{{N}}{_RUN}|{_SIGNS}|{_SPACES}",  # GPT-2
        rf"{_ENDING}| ?[{_LETTER}]{_RUN}|\p{{N}}|{_SIGNS}|\s{_RUN}(?=\p{{N}})|{_SPACES}",  # SmolLM
        rf"(?i:{_ENDING})|{_LEAD}[{_LETTER}]{_RUN}|{_AFTER_WORDS}",  # Llama 3, Qwen, Granite
        rf"{_LEAD}(?:{_CASED}{_RUN}|\p{{Lu}}{_RUN})|{_AFTER_WORDS}",  # Mistral's tekken
        rf"{_LEAD}(?:{_CASED}{_RUN}|\p{{Lu}}{_RUN})(?i:{_ENDING})?|{_AFTER_WORDS}",  # gpt-oss
        rf" ?[^ ]{_RUN}| {_RUN}(?![^ ])",  # SentencePiece
        rf" {{2,128}}| ?[^ ]{_RUN}",  # SentencePiece, with runs of spaces taken first
    )
]


def spellings_in(data: m.TokenizerData) -> list[bytes]:
    ends = np.frombuffer(data.lengths, np.uint8).cumsum().tolist()
    return [data.spellings[start:end] for start, end in itertools.pairwise([0, *ends])]


@functools.lru_cache(_CACHED)
def starts_word(spelling: bytes) -> bool:
    """Whatever stands before such a token, no token of any vocabulary crosses into it."""
    return spelling[:1] == b" " and not spelling.isspace()


class Vocabulary:
    """It encodes by byte pairs, and merges first the pair that has the lowest id."""

    def __init__(self, spellings: list[bytes], sample: list[int]) -> None:
        self.spellings = spellings
        # Of two that are spelled alike, the first is SentencePiece's fallback for a byte.
        self.ids = dict(zip(spellings, itertools.count()))
        self.ids.pop(b"", None)
        first = {bytes([byte]): self._by_bytes([byte]) for byte in range(256)}
        first |= self._characters()
        self._by_rank = [*first.values(), *zip(range(len(spellings)))]
        ranks = dict(zip(spellings, itertools.count(len(first))))
        ranks |= zip(first, itertools.count())
        ranks.pop(b"", None)
        self._merger = tiktoken.Encoding("", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        self._cached_piece = functools.lru_cache(_CACHED)(
            lambda piece: self.encode_piece(piece.encode(errors="surrogateescape"))
        )
        self.encode_word = functools.lru_cache(_CACHED)(self.encode)
        self._splitter = min(_SPLITTERS, key=functools.partial(self._misfit, sample))

    def _by_bytes(self, text: Iterable[int]) -> Tokens:
        return tuple(self.ids[byte] for byte in map(bytes, zip(text)) if byte in self.ids)

    def _characters(self) -> dict[bytes, Tokens]:
        """SentencePiece merges whole characters, so each must first be put together."""
        found: dict[bytes, Tokens] = {}
        for spelling, token in self.ids.items():
            if len(spelling) > 1 and not spelling.isascii():
                text = spelling.decode(errors="ignore")
                if len(text.encode()) < len(spelling):
                    return {}  # a token has part of a character, so this vocabulary merges bytes
                if len(text) == 1:
                    starts = (spelling[:end] for end in range(2, len(spelling)))
                    found |= {start: self._by_bytes(start) for start in starts}
                    found[spelling] = (token,)
        return found

    def _misfit(self, sample: list[int], splitter: "regex.Pattern[str]") -> int:
        self._splitter = splitter
        ours, theirs = self.encode(self.spell(sample)), sample
        return len(self.ends(ours) ^ self.ends(theirs))

    def ends(self, tokens: Iterable[int]) -> set[int]:
        """The number of bytes after which each of these tokens ends."""
        return set(itertools.accumulate(len(self.spellings[token]) for token in tokens))

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.spell_each(tokens))

    def spell_each(self, tokens: Iterable[int]) -> list[bytes]:
        """A model may have more ids than its tokenizer. Those spell nothing."""
        spellings, size = self.spellings, len(self.spellings)
        return [spellings[token] if token < size else b"" for token in tokens]

    def encode(self, text: bytes) -> Tokens:
        if text in self.ids:
            return (self.ids[text],)
        if _PLAIN_WORD.fullmatch(text):
            return self.encode_piece(text)
        tokens: list[int] = []
        start = 0
        for marker in MARKER.finditer(text) if b"<" in text or b"[" in text else ():
            if marker[0] in self.ids:
                tokens += (*self._encode_plain(text[start : marker.start()]), self.ids[marker[0]])
                start = marker.end()
        return (*tokens, *self._encode_plain(text[start:]))

    def _encode_plain(self, text: bytes) -> Iterable[int]:
        pieces = self._splitter.findall(text.decode(errors="surrogateescape"))
        return itertools.chain.from_iterable(map(self._cached_piece, pieces))

    def encode_piece(self, piece: bytes) -> Tokens:
        """With no splitting."""
        if piece in self.ids:
            return (self.ids[piece],)
        # tiktoken's public methods take only whole characters.
        ranks = self._merger._encode_single_piece(piece)
        return tuple(itertools.chain.from_iterable(map(self._by_rank.__getitem__, ranks)))

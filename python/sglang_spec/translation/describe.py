"""Turns a server's own tokenizer into the data that translating needs."""

import contextlib
import logging
import os.path
from typing import Any

import msgspec
import numpy as np

from sglang_spec.protocol import bounds
from sglang_spec.protocol import messages as m

logger = logging.getLogger(__name__)
# Tokenizers differ in how they split these before they look for tokens.
_SAMPLE = (
    "It's done.\n\nShe'll pay $1234567.89 (or 42%).\n\n1. First:\n- well-known\n\n"
    "def getElementById(self_name):\n    if x.value:\n\t\treturn  [1, 20]\n\n\n"
    "</p>\n// café, naïve\nनमस्ते दुनिया\n\n你好。世界\n"
)
_CONTENT = "qzqzq"  # no template has it, and no normaliser changes it
# SentencePiece has a sign for the space, and names for the bytes that it falls back on.
_SPACE, _FALLBACKS = "▁", {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# A byte-level vocabulary has the characters from 256 on stand for the bytes that do not print.
_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_BYTE_LEVEL_SPACE = "Ġ"


def describe_tokenizer(tokenizer: Any) -> m.TokenizerData | None:
    """None if its tokens cannot be spelled. Such a server works only with its own family."""
    try:
        spellings = [text * (len(text) <= m.MAX_SPELLING) for text in _spellings(tokenizer)]
        lengths = np.fromiter(map(len, spellings), np.uint8).tobytes()
        sample = list(tokenizer.encode(_SAMPLE, add_special_tokens=False))
        fields = b"".join(spellings), lengths, sample, *_chat_format(tokenizer, spellings)
        data = msgspec.convert(fields, m.TokenizerData)
        bounds.check_tokenizer(data)
    except ValueError as error:
        logger.warning("sglang-spec cannot translate to or from this tokenizer: %s", error)
        return None
    return data


def _spellings(tokenizer: Any) -> list[bytes]:
    """By id. Special tokens are spelled as their names."""
    tekken = tokenizer
    for name in ("tokenizer", "instruct_tokenizer", "tokenizer"):
        tekken = getattr(tekken, name, None)
    if hasattr(tekken, "id_to_byte_piece"):  # its `get_vocab` garbles parts of characters
        special = [tekken.id_to_piece(i).encode() for i in range(tekken.num_special_tokens)]
        return [*special, *map(tekken.id_to_byte_piece, range(len(special), tekken.n_words))]
    ids: dict[str, int] = tokenizer.get_vocab()
    if _SPACE in ids:
        spelled = {i: token.replace(_SPACE, " ").encode() for token, i in ids.items()}
        spelled |= {ids[name]: byte for name, byte in _FALLBACKS.items() if name in ids}
    elif _BYTE_LEVEL_SPACE in ids:
        added = {i: token.encode() for token, i in tokenizer.get_added_vocab().items()}
        plain = ((i, token) for token, i in ids.items() if i not in added)
        spelled = {i: token.translate(_BYTES).encode("latin-1", "ignore") for i, token in plain}
        spelled |= added
    else:
        raise ValueError("its tokens are spelled neither by bytes nor as SentencePiece's")
    return [spelled.get(i, b"") for i in range(max(spelled) + 1)]


def _chat_format(tokenizer: Any, spellings: list[bytes]) -> list[bytes]:
    """The last fields of `TokenizerData`, found by giving the template short conversations."""

    def around_contents(*roles: str) -> list[bytes]:
        turns = [{"role": role, "content": _CONTENT} for role in roles]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        return split(tokenizer.apply_chat_template(turns, **options))

    def split(tokens: list[int]) -> list[bytes]:
        return b"".join(spellings[token] for token in tokens).split(_CONTENT.encode())

    start = split(tokenizer.encode(_CONTENT))[0].rstrip(b" ")
    user = system = after_system = to_assistant = to_user = b""
    # There may be no template, or no system turn in it. It is a program, and may raise anything.
    with contextlib.suppress(Exception):
        user, to_answered, to_user, to_open = around_contents("user", "assistant", "user")
        # What only one of them has, such as an opening `<think>`, counts as part of the answer.
        to_assistant = os.path.commonprefix([to_answered, to_open]) or b""  # noqa: RUF071
        system, after_system = user, b"\n\n"
        system, after_system, _ = around_contents("system", "user")
    return [start, user, system, after_system, to_assistant, to_user]

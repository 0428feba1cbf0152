"""Whether a request's text may leave the target: its own word, and the server's policy."""

from collections.abc import Iterable
from typing import Literal

# `custom_params.spectre`. False is plain decoding, and None means that nothing was said.
Word = bool | Literal["local"] | None
Policy = Literal["always", "on-request", "never"]

WORDS: tuple[Word, ...] = (False, "local", None, True)  # both from the strictest on
POLICIES: tuple[Policy, ...] = ("never", "on-request", "always")
# A proxy's headers. SGLang's router drops all but a few, and passes any that begins as the second.
WORD_HEADERS = ("x-spectre", "x-request-id-spectre")
SALT_HEADERS = tuple(f"{name}-salt" for name in WORD_HEADERS)


def strictest(words: Iterable[Word]) -> Word:
    return min(words, key=WORDS.index)


def stays_local(word: Word, policy: Policy) -> bool:
    """False is not among the reasons: it rules out drafts, but a request may add PARSE to it."""
    return word == "local" or policy == "never" or (policy == "on-request" and word is not True)

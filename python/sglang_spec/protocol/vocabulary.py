"""Whether two tokenizers give the same ids to the same text."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

BLOCK = 256
MIN_AGREEMENT = 0.9


def fingerprint(vocabulary: Mapping[str, int], added: Collection[int]) -> list[int]:
    """31 bits of a CRC-32 for each run of `BLOCK` ids, of its tokens with a zero byte after each.

    Added tokens count as empty, because relatives name and use those differently.
    """
    spelled = {index: token for token, index in vocabulary.items() if index not in added}
    blocks = (
        range(start, start + BLOCK) for start in range(0, max(spelled, default=-1) + 1, BLOCK)
    )
    texts = ("".join(spelled.get(i, "") + "\0" for i in block) for block in blocks)
    return [zlib.crc32(text.encode(errors="replace")) & 0x7FFFFFFF for text in texts]


def compatible(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    """For two fingerprints, or two lists of spellings.

    A few items may differ, and one list may go on further: a wrong id costs only a draft.
    """
    same = sum(a == b for a, b in zip(ours, theirs, strict=False))
    return same > 0 and same >= MIN_AGREEMENT * min(len(ours), len(theirs))


def fingerprint_of(tokenizer: Any) -> list[int]:
    added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
    return fingerprint(tokenizer.get_vocab(), set(added.values()))

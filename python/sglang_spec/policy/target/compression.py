"""Which part of a long text the drafter reads. The target always sees all of it."""

import math
from collections.abc import Collection
from typing import NamedTuple

from sglang_spec.policy.target.requests import WINDOW
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.link import Link

MIN_EXCERPT = 256  # a shorter text is never cut
# Room for the answer, in a drafter's window, before the request is handed over afresh.
HEADROOM = 0.25
ROWS_A_ROUND = 3  # with fewer, a shorter excerpt brings more by further rows than it loses
# So many requests a round are handed over afresh, with more or less of their text. That pays only
# for an answer that may have so many tokens to come.
REREAD, LEAST_ROOM = 2, 64
SHORT, LONG = 0.75, 2.0  # such a request's excerpt, over what it would now be given
_FRAME = 16  # tokens of chat template that may stand between the last turn and the answer


class TimeToRead(NamedTuple):
    """The time that a drafter has for one request."""

    prompt_s: float  # to read its prompt, during which it is no use
    round_s: float  # of each round


def affordable(link: Link, time: TimeToRead) -> float:
    """The tokens that the drafter can read once, and again for some rows in each round."""
    once = time.prompt_s / max(link.prefill_s, 1e-12)
    each_round = time.round_s / max(ROWS_A_ROUND * link.key_s, 1e-12)
    return min(once, each_round, link.max_context * (1 - HEADROOM))


def excerpt_size(length: int, keep: str | float, link: Link, time: TimeToRead) -> int:
    wanted = affordable(link, time) if isinstance(keep, str) else keep * length
    return int(min(length, max(MIN_EXCERPT, wanted), link.max_context * (1 - HEADROOM)))


def misfits(
    held: Array, lengths: Array, link: Link, time: TimeToRead, *, is_crowded: bool
) -> Array:
    """The texts of which a drafter holds too much beside its users, or less than it could."""
    # What has been read already costs only the rows that read it again.
    size = max(MIN_EXCERPT, affordable(link, time._replace(prompt_s=math.inf)))
    is_off: Array = (held > LONG * size) & is_crowded
    if not (link.rest_s or link.limit):
        is_off |= (held < SHORT * lengths) & (lengths < min(WINDOW, affordable(link, time)))
    return is_off


def excerpt(text: list[int], prompt_length: int, size: int, markers: Collection[int]) -> list[int]:
    """`size` tokens: the text's head, the last turn's head, and the tail.

    `markers` are the chat template's special tokens. Instructions tend to stand at either end of
    the last turn, and the tail also holds the template's opening of the answer.
    """
    if len(text) <= size:
        return list(text)
    head = turn_head = size // 6
    turn = next((i for i in range(prompt_length - _FRAME, 0, -1) if text[i] in markers), 0)
    if turn <= head or turn + turn_head > len(text) - (size - head - turn_head):
        kept = text[: head + turn_head if turn <= head else head]
    else:
        kept = text[:head] + text[turn : turn + turn_head]
    return kept + text[len(text) - (size - len(kept)) :]

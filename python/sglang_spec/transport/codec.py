"""Messages as MessagePack, and the bounds that hold for every encoding."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from sglang_spec.protocol import bounds, messages
from sglang_spec.protocol.messages import (
    MAX_MESSAGE_GUESSES,
    Draft,
    Drafts,
    Hello,
    ToDrafter,
    ToTarget,
    Trees,
    TreeUpdate,
    Update,
)

In = TypeVar("In")
Out = TypeVar("Out")


class MalformedError(ValueError):
    """The peer's bytes are not a message within bounds."""


@dataclasses.dataclass(frozen=True)
class Codec(Generic[In, Out]):
    """One role's view of one encoding."""

    encode: Callable[[Out], bytes]
    decode: Callable[[bytes], In]


def encode(message: ToDrafter | ToTarget) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_to_drafter(data: bytes) -> ToDrafter:
    message: ToDrafter = _decode(_TO_DRAFTER, data)
    check_contents(message)
    return message


def decode_to_target(data: bytes) -> ToTarget:
    if len(data) > MAX_MESSAGE_GUESSES * _SMALLEST_GUESS_BYTES:
        drafts = getattr(_decode(_OUTLINE, data), "drafts", ())
        check_total_guesses(sum(len(draft.guesses) for draft in drafts))
    message: ToTarget = _decode(_TO_TARGET, data)
    check_contents(message)
    return message


def check_size(data: bytes) -> None:
    if len(data) > messages.MAX_MESSAGE_BYTES:
        raise MalformedError("too many bytes")


def check_contents(message: ToDrafter | ToTarget) -> None:
    """The bounds that no field's type states."""
    try:
        if isinstance(message, TreeUpdate):
            bounds.check_update(message)
        elif isinstance(message, Trees):
            bounds.check_trees(message)
        elif isinstance(message, Hello) and message.tokenizer:
            bounds.check_tokenizer(message.tokenizer)
    except ValueError as error:
        raise MalformedError(str(error)) from None
    if isinstance(message, Update):
        total = sum(len(item.tokens) for item in message.opens)
        if total + sum([len(ask.tokens) for ask in message.asks]) > messages.MAX_TOKENS:
            raise MalformedError("too many tokens")


def check_total_guesses(total: int) -> None:
    if total > MAX_MESSAGE_GUESSES:
        raise MalformedError("too many guesses")


def _decode(decoder: "msgspec.msgpack.Decoder[Any]", data: bytes) -> Any:
    check_size(data)
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(str(error)) from None


def _outline(struct: type[msgspec.Struct], field: str, item: Any, most: int) -> Any:
    """Like `struct`, but decodes only the list `field`, as `item`s."""
    names = struct.__struct_fields__
    skipped = [(name, msgspec.Raw) for name in names[: names.index(field)]]
    items: Any = Annotated[list[item], msgspec.Meta(max_length=most)]
    tag = struct.__struct_config__.tag
    return msgspec.defstruct("Outline", [*skipped, (field, items, [])], array_like=True, tag=tag)


class _Skipped(msgspec.Struct, array_like=True, gc=False):
    pass


_SMALLEST_GUESS_BYTES = 4
_TO_DRAFTER = msgspec.msgpack.Decoder(ToDrafter)
_TO_TARGET = msgspec.msgpack.Decoder(ToTarget)
# Building a million empty guesses would hold the scheduler for seconds; counting them does not.
_DRAFT_OUTLINE = _outline(Draft, "guesses", _Skipped, messages.MAX_GUESSES)
_OUTLINE = msgspec.msgpack.Decoder(
    _outline(Drafts, "drafts", _DRAFT_OUTLINE, messages.MAX_REQUESTS) | Trees
)

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(encode, decode_to_drafter)
TARGET: Codec[ToTarget, ToDrafter] = Codec(encode, decode_to_target)

"""Messages as MessagePack, and the bounds that hold for every encoding."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from sglang_spec.protocol import bounds, messages
from sglang_spec.protocol.messages import Hello, ToDrafter, ToTarget, Trees, TreeUpdate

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


def _decode(decoder: "msgspec.msgpack.Decoder[Any]", data: bytes) -> Any:
    check_size(data)
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(str(error)) from None


_TO_DRAFTER = msgspec.msgpack.Decoder(ToDrafter)
_TO_TARGET = msgspec.msgpack.Decoder(ToTarget)

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(encode, decode_to_drafter)
TARGET: Codec[ToTarget, ToDrafter] = Codec(encode, decode_to_target)

"""Messages as MessagePack, and the bounds that hold for every encoding."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from sglang_spec.protocol import bounds
from sglang_spec.protocol.messages import (
    MAX_MESSAGE_BYTES,
    Hello,
    ToDrafter,
    ToTarget,
    Trees,
    TreeUpdate,
)

In = TypeVar("In")
Out = TypeVar("Out")


class MalformedError(ValueError):
    """The peer's bytes are not a message within bounds."""


@dataclasses.dataclass(frozen=True)
class Codec(Generic[In, Out]):
    """One role's view of one encoding."""

    encode: Callable[[Out], bytes]
    parse: Callable[[bytes], In]  # checks the bounds that the fields' types state

    def decode(self, data: bytes) -> In:
        if len(data) > MAX_MESSAGE_BYTES:
            raise MalformedError("too many bytes")
        try:
            message = self.parse(data)
            if isinstance(message, TreeUpdate):
                bounds.check_update(message)
            elif isinstance(message, Trees):
                bounds.check_trees(message)
            elif isinstance(message, Hello) and message.tokenizer:
                bounds.check_tokenizer(message.tokenizer)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise MalformedError(str(error)) from None
        return message


encode = msgspec.msgpack.encode

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(encode, msgspec.msgpack.Decoder(ToDrafter).decode)
TARGET: Codec[ToTarget, ToDrafter] = Codec(encode, msgspec.msgpack.Decoder(ToTarget).decode)

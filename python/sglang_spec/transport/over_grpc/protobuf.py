"""Messages as Protocol Buffers.

Fields have the names and the order of the structs', and parsing ends in `msgspec.convert`, so every
bound is stated once and holds for both encodings.
"""

from typing import Any, get_args

import msgspec
from google.protobuf.message import DecodeError, Message

from sglang_spec.protocol.messages import MAX_REQUESTS, ToDrafter, ToTarget
from sglang_spec.transport.codec import Codec
from sglang_spec.transport.over_grpc import contract


def _to_keywords(value: Any) -> Any:
    """`value` as a protobuf constructor takes it."""
    if isinstance(value, msgspec.Struct):
        return {name: _to_keywords(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, list) and value and isinstance(value[0], msgspec.Struct):
        return list(map(_to_keywords, value))
    return value


def _to_array(message: Any) -> list[Any]:
    """A protobuf message's fields, as MessagePack would have decoded them."""
    items = []
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = _to_array(value) if message.HasField(field.name) else None
        elif field.message_type:
            # Two bytes make an empty item, so a message could ask for millions of Python objects.
            if len(value) > MAX_REQUESTS:
                raise ValueError("too many requests")
            value = list(map(_to_array, value))
        elif not isinstance(value, (int, float, str, bytes)):
            value = value[:]  # a list of numbers
        items.append(value)
    return items


class _Envelope:
    """A protobuf message with one field for each struct of a union."""

    def __init__(self, name: str, union: Any) -> None:
        self._class: Any = contract.CLASSES[f"{contract.PACKAGE}.{name}"]
        self._structs = {struct.__name__.lower(): struct for struct in get_args(union)}

    def encode(self, message: Any) -> bytes:
        field = type(message).__name__.lower()
        data: bytes = self._class(**{field: _to_keywords(message)}).SerializeToString()
        return data

    def parse(self, data: bytes) -> Any:
        try:
            envelope = self._class.FromString(data)
        except DecodeError as error:
            raise ValueError(error) from None
        if (struct := self._structs.get(field := envelope.WhichOneof("message"))) is None:
            raise ValueError("no known message")
        items = _to_array(getattr(envelope, field))
        return msgspec.convert([struct.__struct_config__.tag, *items], struct)


_TO_DRAFTER = _Envelope("ToDrafter", ToDrafter)
_TO_TARGET = _Envelope("ToTarget", ToTarget)

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(_TO_TARGET.encode, _TO_DRAFTER.parse)
TARGET: Codec[ToTarget, ToDrafter] = Codec(_TO_DRAFTER.encode, _TO_TARGET.parse)

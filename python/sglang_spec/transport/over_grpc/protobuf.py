"""Messages as Protocol Buffers.

The conversions are derived from the structs, and decoding ends in `msgspec.convert`, so every
bound is stated once and holds for both encodings.
"""

from typing import Any, get_args

import msgspec
from google.protobuf.message import DecodeError
from msgspec.inspect import ListType, StructType, Type, UnionType, type_info

from sglang_spec.protocol.messages import MAX_REQUESTS, ToDrafter, ToTarget
from sglang_spec.transport import codec
from sglang_spec.transport.codec import Codec, MalformedError
from sglang_spec.transport.over_grpc.contract import message_class


def _to_keywords(kind: Type, value: Any) -> Any:
    """`value` as a protobuf constructor takes it."""
    match kind:
        case StructType(fields=fields):
            return {f.name: _to_keywords(f.type, getattr(value, f.name)) for f in fields}
        case ListType(item_type=StructType() as item):
            return [_to_keywords(item, each) for each in value]
        case UnionType(types=(StructType() as present, _)):
            return value and _to_keywords(present, value)
    return value


def _to_array(kind: Type, owner: Any, field: str) -> Any:
    """A field of a protobuf message, as MessagePack would have decoded it."""
    value = getattr(owner, field)
    match kind:
        case StructType():
            return _fields_of(kind, value)
        case ListType(item_type=StructType() as item):
            return [_fields_of(item, each) for each in value]
        case ListType():
            return value[:]
        case UnionType(types=(StructType() as present, _)):
            return _fields_of(present, value) if owner.HasField(field) else None
    return value


def _fields_of(kind: StructType, message: Any) -> list[Any]:
    items = [_to_array(field.type, message, field.name) for field in kind.fields]
    return items if kind.tag is None else [kind.tag, *items]


class _Envelope:
    """A protobuf message with one field for each struct of a union."""

    def __init__(self, name: str, union: Any) -> None:
        self._class = message_class(name)
        self._structs = {struct.__name__.lower(): struct for struct in get_args(union)}
        self._kinds = {field: type_info(struct) for field, struct in self._structs.items()}

    def encode(self, message: Any) -> bytes:
        field = type(message).__name__.lower()
        keywords = _to_keywords(self._kinds[field], message)
        data: bytes = self._class(**{field: keywords}).SerializeToString()
        return data

    def decode(self, data: bytes) -> Any:
        codec.check_size(data)
        try:
            envelope = self._class.FromString(data)
            if (field := envelope.WhichOneof("message")) is None:
                raise MalformedError("no known message")
            # Two bytes make an empty item, so a message could ask for millions of Python objects.
            if len(getattr(getattr(envelope, field), "opens", ())) > MAX_REQUESTS:
                raise MalformedError("too many requests")
            array = _to_array(self._kinds[field], envelope, field)
            message = msgspec.convert(array, self._structs[field])
        except (DecodeError, msgspec.ValidationError, UnicodeDecodeError) as error:
            raise MalformedError(str(error)) from None
        codec.check_contents(message)
        return message


_TO_DRAFTER = _Envelope("ToDrafter", ToDrafter)
_TO_TARGET = _Envelope("ToTarget", ToTarget)

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(_TO_TARGET.encode, _TO_DRAFTER.decode)
TARGET: Codec[ToTarget, ToDrafter] = Codec(_TO_DRAFTER.encode, _TO_TARGET.decode)

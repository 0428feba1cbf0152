"""Messages as Protocol Buffers.

The conversions are derived from the structs, and decoding ends in `msgspec.convert`, so every
bound is stated once and holds for both encodings. They are compiled to one expression for each
message, as `dataclasses` compiles its methods, because a round has hundreds of nested structs.
"""

from collections.abc import Callable
from typing import Any, get_args

import msgspec
from google.protobuf.message import DecodeError
from msgspec.inspect import ListType, StructType, Type, UnionType, type_info

from sglang_spec.protocol.messages import MAX_MESSAGE_GUESSES, MAX_REQUESTS, ToDrafter, ToTarget
from sglang_spec.transport import codec
from sglang_spec.transport.codec import Codec, MalformedError
from sglang_spec.transport.over_grpc.contract import message_class


def _to_keywords(kind: Type, value: str) -> str:
    """An expression for `value` as a protobuf constructor takes it."""
    match kind:
        case StructType(fields=fields):
            items = (f"{f.name!r}: {_to_keywords(f.type, f'{value}.{f.name}')}" for f in fields)
            return f"{{{', '.join(items)}}}"
        case ListType(item_type=StructType() as item):
            name = item.cls.__name__.lower()
            return f"[{_to_keywords(item, name)} for {name} in {value}]"
        case UnionType(types=(StructType() as present, _)):
            return f"{value} and {_to_keywords(present, value)}"
        case ListType():
            return f"{value} or None"  # which is skipped, where an empty list is not
    return value


def _to_array(kind: Type, value: str) -> str:
    """An expression for the protobuf `value` as MessagePack would have decoded it."""
    match kind:
        case StructType(fields=fields, tag=tag):
            items = [_to_array(field.type, f"{value}.{field.name}") for field in fields]
            return f"({', '.join(items if tag is None else [repr(tag), *items])},)"
        case ListType(item_type=StructType() as item):
            name = item.cls.__name__.lower()
            return f"[{_to_array(item, name)} for {name} in {value}[:]]"
        case ListType():
            return f"{value}[:]"
        case UnionType(types=(StructType() as present, _)):
            owner, _, field = value.rpartition(".")
            return f"{_to_array(present, value)} if {owner}.HasField({field!r}) else None"
    return value


def _compile(express: Callable[[Type, str], str], struct: type) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = eval(f"lambda m: {express(type_info(struct), 'm')}", {})
    return function


class _Envelope:
    """A protobuf message with one field for each struct of a union."""

    def __init__(self, name: str, union: Any) -> None:
        self._class = message_class(name)
        self._structs = {struct.__name__.lower(): struct for struct in get_args(union)}
        self._to_keywords = {f: _compile(_to_keywords, s) for f, s in self._structs.items()}
        self._to_array = {f: _compile(_to_array, s) for f, s in self._structs.items()}

    def encode(self, message: Any) -> bytes:
        field = type(message).__name__.lower()
        data: bytes = self._class(**{field: self._to_keywords[field](message)}).SerializeToString()
        return data

    def decode(self, data: bytes) -> Any:
        codec.check_size(data)
        try:
            envelope = self._class.FromString(data)
            if (field := envelope.WhichOneof("message")) is None:
                raise MalformedError("no known message")
            body = getattr(envelope, field)
            _check_counts(field, body, len(data))
            array = self._to_array[field](body)
            message = msgspec.convert(array, self._structs[field])
        except (DecodeError, msgspec.ValidationError, UnicodeDecodeError) as error:
            raise MalformedError(str(error)) from None
        codec.check_contents(message)
        return message


def _check_counts(field: str, body: Any, size: int) -> None:
    """Two bytes make an empty item, so a message could ask for millions of Python objects."""
    lists = {"update": ("opens", "asks"), "treeupdate": ("opens",), "drafts": ("drafts",)}
    if any(len(getattr(body, name)) > MAX_REQUESTS for name in lists.get(field, ())):
        raise MalformedError("too many requests")
    if field == "drafts" and size > 2 * MAX_MESSAGE_GUESSES:
        codec.check_total_guesses(sum(len(draft.guesses) for draft in body.drafts))


_TO_DRAFTER = _Envelope("ToDrafter", ToDrafter)
_TO_TARGET = _Envelope("ToTarget", ToTarget)

DRAFTER: Codec[ToDrafter, ToTarget] = Codec(_TO_TARGET.encode, _TO_DRAFTER.decode)
TARGET: Codec[ToTarget, ToDrafter] = Codec(_TO_DRAFTER.encode, _TO_TARGET.decode)

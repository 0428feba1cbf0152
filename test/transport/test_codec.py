"""Both encodings. Messages are made from the structs' own types, so new fields are covered."""

import contextlib
import math
import subprocess
import sys
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.messages import (
    MAX_MESSAGE_BYTES,
    MAX_REQUESTS,
    MAX_TOKENS,
    Hello,
    Open,
    Sampling,
    ToDrafter,
    ToTarget,
    Trees,
    TreeUpdate,
    Welcome,
)
from sglang_spec.transport import codec
from sglang_spec.transport.codec import MalformedError
from sglang_spec.transport.over_grpc import contract, protobuf

ROOT = Path(__file__).parents[2]
STRUCTS = (*get_args(ToDrafter), *get_args(ToTarget))
Field = descriptor_pb2.FieldDescriptorProto

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
encodings = pytest.mark.parametrize("encoding", [codec, protobuf], ids=["msgpack", "protobuf"])


def values(kind):
    match kind:
        case inspect.StructType(cls=m.TokenizerData):
            spellings = st.lists(st.binary(max_size=3), min_size=1, max_size=3)
            return st.builds(described, spellings, turn=st.binary(max_size=3))
        case inspect.StructType():
            return st.builds(kind.cls, *(values(field.type) for field in kind.fields))
        case inspect.UnionType():
            return st.one_of(*map(values, kind.types))
        case inspect.ListType():
            return st.lists(values(kind.item_type), max_size=3)
        case inspect.IntType():
            return st.integers(kind.ge, kind.le)
        case inspect.FloatType(gt=None):
            return st.floats(kind.ge, kind.le)
        case inspect.FloatType():
            return st.floats(kind.gt, kind.le, exclude_min=True)
        case inspect.StrType():
            return st.text("aé\0\N{SNOWMAN}", max_size=kind.max_length)
        case inspect.BytesType():
            return st.just(b"")  # see `messages`
    return {inspect.BoolType: st.booleans(), inspect.NoneType: st.none()}[type(kind)]


def described(spellings, sample=(0,), turn=b""):
    lengths = bytes(map(len, spellings))
    return m.TokenizerData(b"".join(spellings), lengths, list(sample), *[turn] * 6)


def greeting(tokenizer):
    return Hello(1, [2], "", [], True, tokenizer)


def buffer(kind, items):
    return np.array(items, kind).tobytes()


@st.composite
def messages(draw):
    """Buffers must agree with each other, so they are made together."""
    message = draw(st.one_of(*(values(inspect.type_info(struct)) for struct in STRUCTS)))
    if not isinstance(message, TreeUpdate | Trees):
        return message
    counts, shares = st.integers(0, m.MAX_COUNT), st.floats(0, 1, width=32)
    ids = sorted(draw(st.sets(st.integers(0, 2**63 - 1), max_size=3)))
    sizes = [draw(st.integers(0, 3)) for _ in ids]
    parents = buffer(m.PARENT, [draw(st.integers(0, i)) for size in sizes for i in range(size)])
    tokens = buffer(m.TOKEN, [draw(counts) for _ in range(sum(sizes))])
    requests = [(req, draw(counts), size) for req, size in zip(ids, sizes, strict=True)]
    if isinstance(message, Trees):
        message.trees = buffer(m.TREE, [(*request, draw(st.booleans())) for request in requests])
        message.confidences = buffer(m.CONFIDENCE, [draw(shares) for _ in range(sum(sizes))])
        return replace(message, parents=parents, tokens=tokens)
    asks = [(*r, draw(shares), m.MAX_DEPTH, True, m.MAX_OUTCOMES, r[2]) for r in requests]
    message.asks = buffer(m.ASK, asks)
    return replace(message, tokens=tokens, pending=tokens, pending_parents=parents)


def ends(encoding, message):
    """The sender's `encode` and the receiver's `decode`."""
    if isinstance(message, ToDrafter):
        return encoding.TARGET.encode, encoding.DRAFTER.decode
    return encoding.DRAFTER.encode, encoding.TARGET.decode


def records(kind, count, fields):
    made = np.zeros(count, kind)
    made["req"] = np.arange(count)
    for name in fields.keys() & set(kind.names):
        made[name] = fields[name]
    return made


def asks(count=1, **fields):
    """Within bounds, but for what `fields` say about each ask, its `token`s and its `parent`s."""
    made, token = records(m.ASK, count, fields), fields.get("token", 0)
    message = TreeUpdate(1, 0.0, 1.0, asks=made.tobytes())
    message.tokens = np.full(made["tokens"].sum(), token, m.TOKEN).tobytes()
    message.pending = np.full(made["pending"].sum(), token, m.TOKEN).tobytes()
    parents = np.resize(fields.get("parent", 0), made["pending"].sum())
    return replace(message, pending_parents=buffer(m.PARENT, parents))


def trees(count=1, **fields):
    """Likewise, with `confidence`s too."""
    made = records(m.TREE, count, {"nodes": 2} | fields)
    kinds = {"parent": m.PARENT, "token": m.TOKEN, "confidence": m.CONFIDENCE}
    columns = (
        buffer(k, np.resize(fields.get(n, 0), made["nodes"].sum())) for n, k in kinds.items()
    )
    return Trees(1, 0.0, 0.0, 0.0, 0.0, 1, 1, "", [], made.tobytes(), *columns)


@encodings
@seeded
@given(messages())
def test_a_message_arrives_as_it_was_sent(encoding, message):
    encode, decode = ends(encoding, message)
    assert decode(encode(message)) == message


@encodings
@settings(seeded, max_examples=300)
@given(messages(), st.integers(0, 300), st.integers(0, 4), st.binary(max_size=8))
def test_damaged_bytes_are_refused_or_are_a_valid_message(encoding, message, at, lost, extra):
    encode, decode = ends(encoding, message)
    data = encode(message)
    at %= len(data)
    with contextlib.suppress(MalformedError):
        decoded = decode(data[:at] + extra + data[at + lost :])
        assert ends(codec, decoded)[1](codec.encode(decoded)) == decoded


OUT_OF_BOUNDS = {
    "NaN time": lambda: TreeUpdate(1, math.nan, 1.0),
    "endless lease": lambda: TreeUpdate(1, 0.0, math.inf),
    "NaN temperature": lambda: TreeUpdate(
        1, 0.0, 1.0, 0.0, [Open(1, 1, [1], Sampling(1, math.nan, 0, 1, 0))]
    ),
    "no temperature": lambda: TreeUpdate(
        1, 0.0, 1.0, 0.0, [Open(1, 1, [1], Sampling(0, 0.0, 0, 0, 0))]
    ),
    "id": lambda: TreeUpdate(2**63, 0.0, 1.0),
    "text": lambda: Welcome(1, 1, "x" * 513, 1),
    "all tokens": lambda: TreeUpdate(
        1, 0.0, 1.0, 0.0, [Open(1, 1, [1] * (MAX_TOKENS // 2 + 1))] * 2
    ),
    "no spellings": lambda: greeting(described([], [])),
    "spellings": lambda: greeting(described([b""] * (m.MAX_VOCABULARY + 1))),
    "bytes of spellings": lambda: greeting(described([b"x" * 128] * (m.MAX_SPELLINGS // 128 + 1))),
    "lengths of spellings": lambda: greeting(replace(described([b"x"]), lengths=b"\2")),
    "sample's token": lambda: greeting(described([b"x"], [1])),
    "template": lambda: greeting(described([b"x"], turn=b"x" * (m.MAX_TURN_BYTES + 1))),
    "NaN deadline": lambda: replace(asks(), due_s=math.nan),
    "opens": lambda: replace(asks(), opens=[Open(1, 1, [])] * (MAX_REQUESTS + 1)),
    "asks": lambda: asks(MAX_REQUESTS + 1),
    "ask twice": lambda: asks(2, req=7),
    "ask's id": lambda: asks(req=2**63),
    "ask's start": lambda: asks(start=2**31),
    "ask's depth": lambda: asks(depth=m.MAX_DEPTH + 1),
    "ask's outcomes": lambda: asks(outcomes=m.MAX_OUTCOMES + 1),
    "ask's floor": lambda: asks(floor=math.nan),
    "ask's token": lambda: asks(tokens=1, token=2**31),
    "pending tokens": lambda: asks(pending=m.MAX_PENDING + 1),
    "pending token": lambda: asks(pending=1, token=2**31),
    "pending cycle": lambda: asks(pending=2, parent=[2, 1]),
    "tokens of asks and opens": lambda: replace(asks(tokens=MAX_TOKENS), opens=[Open(1, 1, [1])]),
    "counts that wrap around": lambda: replace(
        asks(), asks=records(m.ASK, 2, {"tokens": 2**31}).tobytes()
    ),
    "trees": lambda: trees(MAX_REQUESTS + 1),
    "tree twice": lambda: trees(2, req=7),
    "falling ids": lambda: trees(2, req=[2**63, 1]),
    "tree's length": lambda: trees(length=2**31),
    "nodes": lambda: trees(nodes=m.MAX_NODES + 1),
    "all nodes": lambda: trees(m.MAX_MESSAGE_NODES // m.MAX_NODES + 1, nodes=m.MAX_NODES),
    "own parent": lambda: trees(parent=[0, 2]),
    "later parent": lambda: trees(parent=[2, 0]),
    "parent in another tree": lambda: trees(2, parent=[0, 1, 2, 0]),
    "node's token": lambda: trees(token=2**31),
    "node's NaN": lambda: trees(confidence=[0.5, math.nan]),
    "negative confidence": lambda: trees(confidence=-0.5),
    "confidence over 1": lambda: trees(confidence=1.5),
}
AT_THE_BOUNDS = {
    "asks": lambda: asks(MAX_REQUESTS, tokens=MAX_TOKENS // MAX_REQUESTS, pending=m.MAX_PENDING),
    "trees": lambda: trees(MAX_REQUESTS, length=m.MAX_COUNT, token=m.MAX_COUNT, confidence=1),
    "nodes": lambda: trees(
        m.MAX_MESSAGE_NODES // m.MAX_NODES, nodes=m.MAX_NODES, parent=range(m.MAX_NODES)
    ),
}


@encodings
@pytest.mark.parametrize("case", OUT_OF_BOUNDS)
def test_a_message_out_of_bounds_is_refused(encoding, case):
    message = OUT_OF_BOUNDS[case]()
    encode, decode = ends(encoding, message)
    with pytest.raises(MalformedError):
        decode(encode(message))


@encodings
@pytest.mark.parametrize("message", [asks(tokens=2, pending=2), trees()], ids=["asks", "trees"])
def test_a_buffer_of_another_length_than_is_stated_is_refused(encoding, message):
    encode, decode = ends(encoding, message)
    assert decode(encode(message)) == message
    buffers = [name for name in message.__struct_fields__ if type(getattr(message, name)) is bytes]
    assert len(buffers) == 4
    for name in buffers:
        data = getattr(message, name)
        for wrong in (b"", data[:-1], data[:-2], data + bytes(4), data * 2):
            with pytest.raises(MalformedError):
                decode(encode(replace(message, **{name: wrong})))


@encodings
@pytest.mark.parametrize("case", AT_THE_BOUNDS)
def test_a_large_message_within_bounds_is_read(encoding, case):
    message = AT_THE_BOUNDS[case]()
    encode, decode = ends(encoding, message)
    assert decode(encode(message)) == message


@encodings
def test_what_is_no_message_for_this_role_is_refused(encoding):
    hello = encoding.TARGET.encode(Hello(1, [1], "m", []))
    nested = b"\x96\x02\x01\x01\xa0\x01" + b"\x91" * 100_000 + b"\x00"
    for data in (b"", hello, nested, bytes(MAX_MESSAGE_BYTES + 1)):
        with pytest.raises(MalformedError):
            encoding.TARGET.decode(data)


def test_the_updates_and_drafts_of_version_1_are_no_messages():
    with pytest.raises(MalformedError):
        codec.DRAFTER.decode(msgspec.msgpack.encode([4, 1, 0.0, 5.0, [], [], []]))
    with pytest.raises(MalformedError):
        protobuf.TARGET.decode(b"\x2a\x02\x08\x01")  # field 5


def test_fields_of_a_later_version_are_ignored():
    hello = Hello(1, [1, 2], "m", [])
    array = [*msgspec.to_builtins(hello), {"new": 1}]
    assert codec.DRAFTER.decode(msgspec.msgpack.encode(array)) == hello
    field_99 = b"\x0a\x03\x98\x06\x01"  # merges into the Hello
    assert protobuf.DRAFTER.decode(protobuf.TARGET.encode(hello) + field_99) == hello


def test_the_compiled_contract_is_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path / "new"], check=True)
    compiled = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "new").read_bytes())
    assert compiled.file[0] == contract.DESCRIPTOR, "run `python proto/generate.py`"


def test_the_contract_and_the_structs_agree():
    expected = {}

    def describe(kind):
        match kind:
            case inspect.ListType():
                return f"repeated {describe(kind.item_type)}"
            case inspect.UnionType():
                return describe(kind.types[0])
            case inspect.StructType():
                fields = enumerate(kind.fields, 1)
                expected[kind.cls.__name__] = {(n, f.name, describe(f.type)) for n, f in fields}
                return kind.cls.__name__
            case inspect.IntType():
                return "uint64" if kind.le >= 2**32 else "uint32"
        names = {inspect.FloatType: "double", inspect.StrType: "string", inspect.BoolType: "bool"}
        return (names | {inspect.BytesType: "bytes"})[type(kind)]

    def declared(field):
        name = field.type_name.split(".")[-1] or Field.Type.Name(field.type)[5:].lower()
        return f"repeated {name}" if field.label == Field.LABEL_REPEATED else name

    for name, union in (("ToDrafter", ToDrafter), ("ToTarget", ToTarget)):
        kinds = map(inspect.type_info, get_args(union))
        expected[name] = {(k.tag, k.cls.__name__.lower(), describe(k)) for k in kinds}
    for message in contract.DESCRIPTOR.message_type:  # they are read in the order of the file
        numbers = [field.number for field in message.field]
        assert numbers == sorted(numbers) or message.oneof_decl
    assert expected == {
        message.name: {(field.number, field.name, declared(field)) for field in message.field}
        for message in contract.DESCRIPTOR.message_type
    }

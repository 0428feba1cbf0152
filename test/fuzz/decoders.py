"""Fuzzes the decoders of both encodings and both roles.

    pip install atheris
    python test/fuzz/decoders.py -max_total_time=600

Flags are libFuzzer's. Any input must be refused with MalformedError, or be a message that passes
through both encodings unchanged. The parsers are compiled code that atheris cannot see into, so
the search starts from valid messages, and each kind of complaint counts as new coverage.
"""

import re
import sys
import tempfile
import zlib
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["sglang_spec"]):
    from sglang_spec.protocol import messages as m
    from sglang_spec.transport import codec
    from sglang_spec.transport.over_grpc import protobuf

ENCODINGS = (codec, protobuf)
OPEN = m.Open(1, 3, [5, 300, 70_000], m.Sampling(7, 0.8, 40, 0.9, 0.05), 9)
ASKS = np.array([(1, 3, 1, 0.1, 7, True, 4, 2), (2, 9, 0, 0, 0, False, 0, 0)], m.ASK).tobytes()
TREES = np.array([(1, 4, 2, True), (2, 9, 0, False)], m.TREE).tobytes()
TOKENS, PARENTS = np.array([9, 10], m.TOKEN).tobytes(), np.array([0, 1], m.PARENT).tobytes()
CONFIDENCES = np.array([0.7, 0.5], m.CONFIDENCE).tobytes()
SEEDS = (
    m.Hello(1, [1, 2], "target", [49_152, 77]),
    m.Welcome(1, 2, "drafter", 8192),
    m.Refusal(1, "version", "é"),
    m.TreeUpdate(1, 2.0, 5.0, 0.01, [OPEN], [2**40], ASKS, TOKENS[:4], TOKENS, PARENTS),
    m.Trees(1, 2.0, 0.1, 0.1, 0.001, 32, 4096, "kv", [3], TREES, PARENTS, TOKENS, CONFIDENCES),
)

# A branch for each of many numbers, which lets a number count as coverage.
_branches = "".join(f"    if n == {n}: return\n" for n in range(256))
_scope = {}
exec(f"def mark(n):\n{_branches}", _scope)
mark = atheris.instrument_func(_scope["mark"])


def ends(encoding, message):
    if isinstance(message, m.ToDrafter):
        return encoding.TARGET.encode, encoding.DRAFTER.decode
    return encoding.DRAFTER.encode, encoding.TARGET.decode


def check(data):
    for encoding in ENCODINGS:
        for role in (encoding.DRAFTER, encoding.TARGET):
            try:
                message = role.decode(data)
            except codec.MalformedError as error:
                mark(zlib.crc32(re.sub(r"\d+|'.*'", "", str(error)).encode()) % 256)
                continue
            for other in ENCODINGS:
                encode, decode = ends(other, message)
                assert decode(encode(message)) == message


def main():
    corpus = Path(tempfile.mkdtemp(prefix="sglang-spec-fuzz-"))
    for number, encoding in enumerate(ENCODINGS):
        for seed in SEEDS:
            (corpus / f"{type(seed).__name__}-{number}").write_bytes(ends(encoding, seed)[0](seed))
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", *sys.argv[1:], str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

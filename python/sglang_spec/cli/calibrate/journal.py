"""Keeps each answer as it comes, so that a calibration can go on after an interruption."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import msgspec

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request

FORMAT_VERSION = 1
# A request's fields that make its key. Any change here would lose the journals that exist.
_KEYED = """input_ids max_new_tokens task temperature seed ignore_eos rid custom_params chat
    later_turns with_replies"""


class Entry(msgspec.Struct, frozen=True):
    version: int
    key: str
    tokens: list[int]
    report: dict[str, Any]  # PARSE's, from `meta_info`
    decode_s: float  # from the first token to the last


class Journal:
    """`setting` is whatever an answer depends on besides its request. The prompts stay out."""

    def __init__(self, path: Path, setting: object) -> None:
        self._path, self._setting = path, setting
        self._entries: dict[str, Entry] = {}
        try:
            with path.open("a+b") as file:
                file.write(b"\n")  # an interruption may have left half a line
                file.seek(0)
                lines = file.readlines()
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):
                entry = msgspec.json.decode(line, type=Entry)
                self._entries[entry.key] = entry

    def get(self, request: Request) -> Entry | None:
        return self._entries.get(self._key(request))

    def add(
        self, request: Request, tokens: list[int], report: dict[str, Any], decode_s: float
    ) -> None:
        entry = Entry(FORMAT_VERSION, self._key(request), tokens, report, decode_s)
        self._entries[entry.key] = entry
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def _key(self, request: Request) -> str:
        fields = {"name": ""} | {name: getattr(request, name) for name in _KEYED.split()}
        what = msgspec.json.encode([self._setting, fields])
        return hashlib.blake2b(what, digest_size=12).hexdigest()

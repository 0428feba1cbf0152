"""The files that commands write."""

import os
from pathlib import Path

import msgspec

from sglang_spec.cli.errors import CommandError


def check_writable(path: Path, *, beside: Path | None = None) -> None:
    """Before the long work rather than after. `beside` is the file that the command reads."""
    special = path.exists() and not path.is_file()
    if special or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"Cannot write {path}: name a file in a folder that you can write to.")
    if beside and path.resolve() == beside.resolve():
        raise CommandError(f"--output would overwrite {beside}.")


def write_json(path: Path, value: object) -> None:
    """Replaces the file in one step, so that an interrupt leaves the last version whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")
        draft.replace(path)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)

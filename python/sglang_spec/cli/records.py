"""Splits a file of JSON, CSV or plain text into records, each with the line on which it starts."""

import csv
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sglang_spec.cli.errors import CommandError

# Files that were joined have byte order marks inside; DOS ends a file with Ctrl-Z.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
# Around a file that was copied from a chat. Its line stays, so that errors name the right one.
_FENCE = re.compile(r"\A```\w*[ \t]*$|^```(?=\s*\Z)", re.MULTILINE)
_JSON_START = re.compile(r'\s*[\[{][\s\[{]*"')
_DECODER = json.JSONDecoder(strict=False)
_MOST_TITLE_ROWS = 20
# The first is in no text, so that a file of one column may have commas without quotes.
_DELIMITERS = "\x1f,;\t|"


def read_records(path: Path, columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """A table's header is the first row that names one of `columns`."""
    text = _FENCE.sub("", _read_text(path))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return _rows(path, text, columns)
    if suffix == ".txt" and not _JSON_START.match(text):
        lines = (line.strip(" \t\ufeff\x1a") for line in text.split("\n"))
        return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return _values(path, text)


def field_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise CommandError(f"{path} is not a whole gzip file.") from None
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _rows(path: Path, text: str, columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(sys.maxsize)
    delimiter, line = _find_header(path, text, columns)
    lines = itertools.islice(io.StringIO(text), line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    first = line
    try:
        header = next(reader)
        line = first + reader.line_num
        for row in reader:
            if "".join(row[len(header) :]).strip():
                raise csv.Error("it has more cells than the header")
            cells = {name: cell.strip() for name, cell in zip(header, row, strict=False)}
            # Files that were joined repeat their header.
            is_record = [cell.lstrip("\ufeff") for cell in row] != header
            if is_record and any(cells.values()):
                yield line, {name: cell for name, cell in cells.items() if cell}
            line = first + reader.line_num
    except csv.Error as error:
        raise CommandError(
            f"{path}, line {line}: not CSV ({error}). Put a cell that holds the separator or a "
            "quote in double quotes, and double the quotes in it."
        ) from None


def _find_header(path: Path, text: str, columns: Collection[str]) -> tuple[str, int]:
    """Its delimiter and its line."""
    for line, row in enumerate(itertools.islice(io.StringIO(text), _MOST_TITLE_ROWS), 1):
        for delimiter in _DELIMITERS:
            [cells] = csv.reader([row], delimiter=delimiter, skipinitialspace=True)
            if any(field_name(cell) in columns for cell in cells):
                return delimiter, line
    raise CommandError(f"{path} needs a header row that names one of {', '.join(columns)}.")


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    line, counted = 1, 0
    for start, value in _located_values(path, text):
        line, counted = line + text.count("\n", counted, start), start
        yield line, value


def _located_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each record with its offset, from JSON values that follow each other and arrays of them."""
    position = _skip(text, 0)
    while position < len(text):
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise CommandError(f"{path}, {_explain(error, position)}") from None
        except (RecursionError, ValueError):
            line = text.count("\n", 0, position) + 1
            raise CommandError(f"{path}, line {line}: too deep or too large to read.") from None
        if isinstance(value, list) and not _is_conversation(value):
            start = position
            for item in value:
                start = _skip(text, start + 1)  # past the bracket or the comma
                yield start, item
                start = _skip(text, _DECODER.raw_decode(text, start)[1])
        else:
            yield position, value
        position = _skip(text, end)


def _skip(text: str, position: int) -> int:
    match = _BLANK.match(text, position)
    return match.end() if match else position


def _explain(error: json.JSONDecodeError, start: int) -> str:
    line = error.doc.count("\n", 0, start) + 1
    # A line that is cut short is only noticed on the next one.
    noticed = f"line {error.lineno}, " if error.lineno > line else ""
    return (
        f"line {line}: not JSON ({error.msg}: {noticed}column {error.colno}). "
        'Write one object a line, such as {"prompt": "..."}, or an array of them. '
        "The name of a table must end in .csv or .tsv, and that of plain text in .txt."
    )


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and {"role", "content"} <= value[0].keys()

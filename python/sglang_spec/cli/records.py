"""Splits a log, or a file of JSON, CSV or text, into records, each with its first line."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from sglang_spec.cli.chat import NotReplayable
from sglang_spec.cli.errors import CommandError

Located = tuple[int, Any]  # a line, and its record or the NotReplayable that says why there is none

HOW_TO_LOG = "launch with --log-requests --log-requests-level 3 --log-requests-format json"
# Among all that there are, a few accents are too little to tell one from another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Docker and kubectl may put more before SGLang's own time.
_LOG_LINE = re.compile(r'^[^{"\n]*\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^\]\n]{0,40}\] ', re.MULTILINE)
_LOGGED_REQUEST = re.compile(r'\{"timestamp": "[^"]*", "event": "request\.')
_TEXT_REQUEST = re.compile(r"\] (Receive|Receive OpenAI|Finish): obj=")
_TOTAL = re.compile(r"(grand |sub-?)?totals?( \(.*\))?:?|summe|gesamt", re.IGNORECASE)

# Files that were joined have byte order marks inside; DOS ends a file with Ctrl-Z.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
# Around a file that was copied from a chat. Its line stays, so that errors name the right one.
_FENCE = re.compile(r"\A```\w*[ \t]*$|^```(?=\s*\Z)", re.MULTILINE)
_JSON_START = re.compile(r'\s*[\[{][\s\[{]*"')
_DECODER = json.JSONDecoder(strict=False)
_MOST_TITLE_ROWS = 20
# The first is in no text, so that a file of one column may have commas without quotes.
_DELIMITERS = "\x1f,;\t|"


def read_records(path: Path, columns: Collection[str]) -> Iterator[Located]:
    """A table's header is the first row that names one of `columns`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".pkl", ".pickle"):
        raise CommandError(
            f"{path} is a pickle, which can run code, so it is never opened. For a log that can "
            f"be read, {HOW_TO_LOG}."
        )
    saved = _read_text(path)
    text = _FENCE.sub("", saved.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"))
    if suffix in (".csv", ".tsv"):
        return _rows(path, text, columns)
    if not _JSON_START.match(text) and _LOG_LINE.search(text):
        if _LOGGED_REQUEST.search(text):
            return _logged(saved)
        if suffix != ".txt" or _TEXT_REQUEST.search(text):
            raise CommandError(f"{path} is a server's log with no requests in JSON: {HOW_TO_LOG}.")
    if suffix == ".txt" and not _JSON_START.match(text):
        lines = (line.strip(" \t\ufeff\x1a") for line in text.split("\n"))
        return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return _values(path, text)


def seconds(value: Any) -> float | None:
    """From ISO 8601, or from a number of seconds or, if it is too large for that, milliseconds."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        return (number if number < 1e11 else number / 1e3) if 0 <= number < 1e14 else None
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(value)).timestamp()
    return None


def field_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _read_text(path: Path) -> str:
    import chardet  # SGLang's images lack it, and commands that read no prompts do without

    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise CommandError(f"{path} is not a whole gzip file.") from None
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
        return data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.") from None


def _logged(text: str) -> Iterator[Located]:
    """A progress bar's carriage returns start no line, or our numbers would not be grep's."""
    lines = enumerate(text.split("\n"), 1)
    for line, row in ((line, row) for line, rows in lines for row in rows.split("\r")):
        if match := _LOGGED_REQUEST.search(row):
            try:
                yield line, _DECODER.raw_decode(row, match.start())[0]
            except (ValueError, RecursionError):
                yield line, NotReplayable("are cut short")
        elif _TEXT_REQUEST.search(row):
            yield line, NotReplayable("are not in JSON")


def _rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Located]:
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
            cells = {x: cell.strip() for x, cell in zip(header, row, strict=False) if cell.strip()}
            # Files that were joined repeat their header.
            if cells and [cell.lstrip("\ufeff") for cell in row] != header:
                is_total = _TOTAL.fullmatch(next((x for x in cells.values() if x[0].isalpha()), ""))
                yield line, NotReplayable("are a table's total") if is_total else cells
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
    raise CommandError(
        f"{path} needs a header row that names one of {', '.join(columns)}. "
        "--column names the column that holds the prompts."
    )


def _values(path: Path, text: str) -> Iterator[Located]:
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

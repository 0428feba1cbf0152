"""Reads prompt files: Spec-Bench, ShareGPT, OpenAI messages or plain, as JSON Lines or an array."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_spec.cli import samples
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.models import Messages
from sglang_spec.cli.terminal import say

# Spec-Bench counts MT-bench as one task.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_TEXT_KEYS = ("prompt", "question", "text")
_ANSWER_KEYS = ("answer", "reference", "expected", "completion", "response", "output")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "developer": "system"}
# Files that were joined have byte order marks inside; DOS ends a file with Ctrl-Z.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder(strict=False)


@dataclasses.dataclass(frozen=True)
class Prompt:
    name: str  # the file's name and the line
    task: str
    messages: Messages = dataclasses.field(repr=False)
    answer: str = dataclasses.field(default="", repr=False)  # the right one, if the file has it


def built_in() -> list[Prompt]:
    return [
        Prompt(f"built-in:{number}", "all", [{"role": "user", "content": text}])
        for number, text in enumerate(samples.PROMPTS, 1)
    ]


def read_prompts(path: Path) -> list[Prompt]:
    """Raises CommandError, with the line, for anything that is not a prompt."""
    text = _read_text(path)
    prompts: list[Prompt] = []
    skipped: list[int] = []
    line, counted, on_line = 1, 0, 0
    for start, record in _records(path, text):
        newlines = text.count("\n", counted, start)
        line, counted, on_line = line + newlines, start, 1 if newlines else on_line + 1
        item = f"#{on_line}" if on_line > 1 else ""  # an array may be all on one line
        try:
            fields = _fields(record)
            messages, task = _interpret(fields)
        except ValueError as error:
            where = f"line {line}, item {on_line}" if item else f"line {line}"
            raise CommandError(f"{path}, {where}: {error}.") from None
        if messages:
            prompts.append(Prompt(f"{path.name}:{line}{item}", task, messages, _answer(fields)))
        else:
            skipped.append(line)
    if skipped:
        what = f"conversations with no question from a human: {len(skipped)}"
        say(f"{path}: skipped {what}, the first on line {skipped[0]}.", stderr=True)
    if not prompts:
        raise CommandError(f"{path} holds no prompts.")
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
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
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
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
        'Write one object a line, such as {"prompt": "..."}, or an array of them.'
    )


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and {"role", "content"} <= value[0].keys()


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, str | list):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError("expected an object or a string")
    if isinstance(record.get("body"), dict):  # OpenAI's batch files
        record = record["body"]
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _answer(fields: dict[str, Any]) -> str:
    """A field that holds it, or else the reply to the question that `_interpret` takes."""
    for key in _ANSWER_KEYS:
        if isinstance(value := fields.get(key), str | int | float):
            return str(value).strip()
    key = next((k for k in ("conversations", "messages", *_TEXT_KEYS) if k in fields), "turns")
    turns = [] if "turns" in fields or not isinstance(fields[key], list) else fields[key]
    with contextlib.suppress(ValueError):
        messages = list(map(_message, turns))
        asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
        for message in messages[asked[0 if key == "conversations" else -1] :] if asked else ():
            if message["role"] == "assistant":
                return message["content"].strip()
    return ""


def _interpret(fields: dict[str, Any]) -> tuple[Messages, str]:
    task = str(fields.get("category") or fields.get("task") or "").strip() or "all"
    if "turns" in fields:
        turns = _list(fields["turns"], "turns") or [""]
        return [_user(turns[0], "the first turn")], "chat" if task.lower() in _MT_BENCH else task
    if "conversations" in fields:
        return _first_question(_list(fields["conversations"], "conversations")), task
    for key in ("messages", *_TEXT_KEYS):
        if (key == "messages" and key in fields) or isinstance(fields.get(key), list):
            return _last_question(_list(fields[key], key)), task
        if key in fields:
            return [_user(fields[key], f'"{key}"')], task
    raise ValueError(f"found none of turns, conversations, messages, {', '.join(_TEXT_KEYS)}")


def _first_question(turns: list[Any]) -> Messages:
    """Lenient, since ShareGPT has conversations that begin with an answer or have no question."""
    system: list[dict[str, str]] = []
    for message in map(_message, turns):
        if message["role"] == "system":
            system = [message]
        elif message["role"] == "user" and message["content"].strip():
            return [*system, message]
    return []


def _last_question(turns: list[Any]) -> Messages:
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise ValueError("no message is from the user")
    return messages


def _message(turn: Any) -> dict[str, str]:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls"}:
        raise ValueError('a message needs "role" and "content", or "from" and "value"')
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(_text(part, "a part of a message") for part in parts)
    role = role.strip().lower()
    content = _text("" if content is None else content, "a message")
    return {"role": _ROLES.get(role, role), "content": content}


def _user(value: Any, what: str) -> dict[str, str]:
    if not _text(value, what).strip():
        raise ValueError(f"{what} is empty")
    return {"role": "user", "content": value}


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return value


def _list(value: Any, key: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f'"{key}" is not a list')
    return value

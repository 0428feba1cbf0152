"""Reads prompt files: OpenAI requests, Spec-Bench, ShareGPT, Alpaca or plain prompts."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli import chat, samples
from sglang_spec.cli.chat import Message, NotReplayable
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.models import Messages
from sglang_spec.cli.records import field_name, read_records
from sglang_spec.cli.terminal import say

# Spec-Bench counts MT-bench as one task.
_MT_BENCH = (
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
)
_CONVERSATION_KEYS = ("turns", "conversations", "conversation")
# In the order of preference: an Alpaca record's "text" has the answer in it, and a log's
# "conversation" may be a name.
_PROMPT_KEYS = (
    *("turns", "conversations", "messages", "prompt", "question"),
    *("instruction", "conversation", "text"),
)
_ANSWER_KEYS = ("answer", "reference", "expected", "completion", "response", "output")
_WRAPPER_KEYS = ("request", "body", "params", "extra_body")
# These change no answer, so nobody need be told that they are not used.
_LABEL_KEYS = ("", "id", "stream", "stream_options", "user", "metadata", "method", "timestamp")
_MOST_NAMED = 10

# Stands where a conversation goes on and the file has no reply: the server's own is put there.
OWN_REPLY: Message = {"role": "assistant", "content": None}


@dataclasses.dataclass(frozen=True)
class Prompt:
    name: str  # the file's name and the line
    task: str
    messages: Messages = dataclasses.field(repr=False)  # for those who ask one question
    answer: str = dataclasses.field(default="", repr=False)  # the right one, if the file has it
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    conversation: Messages = dataclasses.field(default=(), repr=False)  # empty for one request
    raw: bool = False  # text to go on from, to which no chat template is applied

    def turns(self) -> Iterable[Messages]:
        """The messages of each request that a client would have sent, in order."""
        if not self.conversation:
            return [self.messages]
        return (self.conversation[:end] for end in _ends(self.conversation))


def with_replies(messages: Messages, replies: Sequence[str]) -> Messages:
    """Fills each OWN_REPLY in, from the server's reply to each of the turns before."""
    at = dict(zip(_ends(messages), replies, strict=False))
    return [
        OWN_REPLY | {"content": at[place]} if message == OWN_REPLY else message
        for place, message in enumerate(messages)
    ]


def built_in() -> list[Prompt]:
    return [
        Prompt(f"built-in:{number}", "all", [{"role": "user", "content": text}])
        for number, text in enumerate(samples.PROMPTS, 1)
    ]


def read_prompts(path: Path, *, uses_options: bool = True) -> list[Prompt]:
    """Says what it leaves out. Raises CommandError, with the line, for what is not a prompt."""
    prompts: list[Prompt] = []
    skipped: dict[str, list[int]] = {}
    unused: set[str] = set()
    on_line: Counter[int] = Counter()  # an array may be all on one line
    for line, record in read_records(path, _PROMPT_KEYS):
        on_line[line] += 1
        item = on_line[line]
        try:
            fields = _fields(record)
            prompt = _take_prompt(f"{path.name}:{line}" + f"#{item}" * (item > 1), fields)
        except NotReplayable as reason:
            skipped.setdefault(str(reason), []).append(line)
        except ValueError as error:
            where = f"line {line}" + f", item {item}" * (item > 1)
            raise CommandError(f"{path}, {where}: {error}.") from None
        else:
            prompts.append(prompt)
            unused.update(fields, () if uses_options else prompt.options)
    for why, lines in skipped.items():
        first = f"the first on line {lines[0]}"
        say(f"{path}: skipped records that {why}: {len(lines)}, {first}.", stderr=True)
    if names := sorted(key[:40] for key in unused if not _is_label(key)):
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        say(
            f"{path}: fields that are not used: {', '.join(names[:_MOST_NAMED])}{more}.",
            stderr=True,
        )
    if not prompts:
        raise CommandError(f"{path} holds no prompts.")
    return prompts


def _is_label(key: str) -> bool:
    return key in _LABEL_KEYS or key in _ANSWER_KEYS or key.endswith("_id")


def _fields(record: Any) -> dict[str, Any]:
    """Logs and batch files wrap a request, and Python's client wraps SGLang's own fields."""
    if isinstance(record, str | list):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError("expected an object or a string")
    fields = {field_name(str(key)): value for key, value in record.items() if value is not None}
    for key in _WRAPPER_KEYS:
        if isinstance(inner := chat.nested(fields.get(key)), dict):
            del fields[key]
            fields |= _fields(inner)
    return fields


def _take_prompt(name: str, fields: dict[str, Any]) -> Prompt:
    """Leaves in `fields` what it does not use."""
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        raise ValueError(f"found none of {', '.join(_PROMPT_KEYS)} with a value")
    labels = [str(fields.pop(label, "")).strip() for label in ("category", "task")]
    task = next(filter(None, labels), "all")
    if key == "turns":
        task = "chat" if task.lower() in _MT_BENCH else task
        fields["reference"] = _first(chat.nested(fields.get("reference")))
    options = chat.take_options(fields)
    raw = str(fields.pop("url", "")).endswith("/v1/completions")
    system = chat.content(fields.pop("system", None) or fields.pop("system_prompt", None))
    messages = [{"role": "system", "content": system}] if system.strip() else []
    messages += _take_messages(key, fields)
    if key in _CONVERSATION_KEYS:
        messages = _with_own_replies(messages)
    ends = [len(messages)] if options.get("continue_final_message") else _ends(messages)
    if not ends:
        raise ValueError("no message is from the user")
    end = ends[0 if key in _CONVERSATION_KEYS else -1]
    reply = messages[end]["content"] if end < len(messages) else None
    # Messages that end with a question are one request of a log, whose earlier ones have lines too.
    whole = key in _CONVERSATION_KEYS or reply is not None
    answer = _answer(fields) or (reply or "").strip()
    return Prompt(name, task, messages[:end], answer, options, messages if whole else (), raw)


def _take_messages(key: str, fields: dict[str, Any]) -> list[Message]:
    value = fields.pop(key)
    if key in (*_CONVERSATION_KEYS, "messages") or isinstance(value, list):
        if not isinstance(turns := chat.nested(value), list):
            raise ValueError(f'"{key}" is not a list')
        if key == "turns":
            return [_user(turn, f"turn {number}") for number, turn in enumerate(turns or [""], 1)]
        return list(chat.messages(turns))
    question = _user(value, f'"{key}"')
    if key == "instruction" and (given := chat.content(fields.pop("input", None))).strip():
        question["content"] += f"\n\n{given}"
    return [question]


def _user(value: Any, what: str) -> Message:
    if not chat.text(value, what).strip():
        raise ValueError(f"{what} is empty")
    return {"role": "user", "content": value}


def _with_own_replies(messages: list[Message]) -> list[Message]:
    """Lenient, since ShareGPT has conversations that begin with an answer or have no question."""
    kept: list[Message] = []
    asked = False
    for message in messages:
        if message["role"] == "user" and message["content"].strip():
            kept += [OWN_REPLY, message] if asked and kept[-1]["role"] == "user" else [message]
            asked = True
        elif message["role"] == "system" or (asked and message["role"] != "user"):
            kept.append(message)
    if not asked:
        raise NotReplayable("have no question from a human")
    return kept


def _ends(messages: Messages) -> list[int]:
    """The places at which it is the assistant's turn."""
    roles = [*(message["role"] for message in messages), "assistant"]
    return [
        end
        for end, (before, role) in enumerate(itertools.pairwise(roles), 1)
        if role == "assistant" and before != "assistant" and "user" in roles[:end]
    ]


def _first(value: Any) -> Any:
    """Spec-Bench lists a reference for each turn, and may list several right ones for a turn."""
    return _first(value[0]) if isinstance(value, list) and value else value


def _answer(fields: Mapping[str, Any]) -> str:
    values = (fields.get(key) for key in _ANSWER_KEYS)
    return next(
        (str(value).strip() for value in values if isinstance(value, str | int | float)), ""
    )

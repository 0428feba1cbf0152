"""Reads prompt files: SGLang's logs, requests to its routes, data sets or plain prompts."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sglang_spec.cli import chat, logs, samples
from sglang_spec.cli.chat import Message, NotReplayable
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.models import Messages
from sglang_spec.cli.opt_outs import WORD_KEYS, word_of
from sglang_spec.cli.records import field_name, read_records, seconds
from sglang_spec.cli.terminal import say
from sglang_spec.config.consent import Word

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
    *("instruction", "conversation", "text", "input", "input_ids"),
)
_REPLY_KEYS = ("completion", "response", "output")
_ANSWER_KEYS = ("answer", "reference", "expected", *_REPLY_KEYS)
_TIME_KEYS = ("timestamp", "time", "created_at", "created")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_WRAPPER_KEYS = ("request", "body", "params", "extra_body")
# These change no answer, so nobody need be told that they are not used.
_LABEL_KEYS = (
    *("", "id", "stream", "stream_options", "user", "metadata", "method", "url", "headers"),
    *(*WORD_KEYS, "meta_info", "sglext", "output_ids", *_TIME_KEYS, *_ANSWER_KEYS),
)
# Of a request's `sampling_params`, those in which `bench` has a say. The rest go as they are.
_READ_PARAMS = (
    "max_new_tokens",
    "temperature",
    "sampling_seed",
    "n",
    "ignore_eos",
    "custom_params",
)
_MOST_NAMED = 10

Encode = Callable[..., list[int]]  # as `Tokenizer.encode`

# Stands where a conversation goes on and the file has no reply: the server's own is put there.
OWN_REPLY: Message = {"role": "assistant", "content": None}


@dataclasses.dataclass(frozen=True, repr=False)
class Logged:
    """The last answer in a record. It has a text, or token ids, or both."""

    messages: Messages  # all before it; for a raw prompt, as the Prompt's
    text: str
    output_ids: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Prompt:
    name: str  # the file's name and the line
    task: str
    messages: Messages = dataclasses.field(repr=False)  # for those who ask one question
    answer: str = dataclasses.field(default="", repr=False)  # the right one, if the file has it
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    conversation: Messages = dataclasses.field(default=(), repr=False)  # empty for one request
    raw: bool = False  # text to go on from, to which no chat template is applied
    # A raw prompt's tokens, if the file has them. It may then lack the text, which is "".
    input_ids: Sequence[int] = dataclasses.field(default=(), repr=False)
    logged: Logged | None = None
    spectre: Word = None  # what it said about drafters, or what the server did with it
    arrived: float | None = None  # in seconds

    @property
    def kept_from_drafters(self) -> bool:
        return self.spectre not in (None, True)

    def tokens(self, encode: Encode, messages: Messages | None = None) -> list[int]:
        """Of the question, or of other `messages` of this record."""
        try:
            tools = self.options.get("tools")
            return list(
                self.input_ids or encode(messages or self.messages, raw=self.raw, tools=tools)
            )
        except ValueError as error:
            raise CommandError(f"{self.name}: {error}.") from None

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


def read_prompts(
    path: Path, *, uses_options: bool = True, column: str | None = None
) -> list[Prompt]:
    """Says what it leaves out. Raises CommandError, with the line, for what is not a prompt."""
    prompts: list[Prompt] = []
    skipped: dict[str, list[int]] = {}
    unused: set[str] = set()
    on_line: Counter[int] = Counter()  # an array may be all on one line
    keys = (field_name(column),) if column else _PROMPT_KEYS
    for line, record in logs.requests(read_records(path, keys)):
        on_line[line] += 1
        item = on_line[line]
        try:
            if isinstance(record, NotReplayable):
                raise record
            fields = _fields(record)
            name = f"{path.name}:{line}" + f"#{item}" * (item > 1)
            prompt = _take_prompt(name, fields, keys, word_of(record))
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


def read_shareable(path: Path, column: str | None) -> list[Prompt]:
    """For training, whose result can memorise a prompt, and for PARSE, whose drafter reads it."""
    prompts = read_prompts(path, uses_options=False, column=column)
    shareable = [prompt for prompt in prompts if not prompt.kept_from_drafters]
    if kept := len(prompts) - len(shareable):
        say(f"Left out, having been kept from drafters: {kept}.", stderr=True)
    return shareable


def _is_label(key: str) -> bool:
    return key in _LABEL_KEYS or key.endswith("_id")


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


def _take_prompt(name: str, fields: dict[str, Any], keys: Sequence[str], word: Word) -> Prompt:
    """Leaves in `fields` what it does not use."""
    if isinstance(fields.get("text"), dict):  # the Responses API's
        fields |= chat.response_format(fields.pop("text"))
    if (key := next((key for key in keys if key in fields), None)) is None:
        raise ValueError(
            f"found none of {', '.join(keys)} with a value. --column names the field of the prompt"
        )
    url = str(fields.get("url", "")).partition("?")[0]
    if url.endswith("/embeddings"):
        raise NotReplayable(chat.NO_ANSWER)
    if "previous_response_id" in fields:
        raise NotReplayable(chat.NO_HISTORY)
    labels = [str(fields.pop(label, "")).strip() for label in ("category", "task") if label != key]
    task = next(filter(None, labels), "all")
    if key == "turns":
        task = "chat" if task.lower() in _MT_BENCH else task
        fields["reference"] = _first(chat.nested(fields.get("reference")))
    native = key in ("text", "input_ids") and bool(fields.keys() & {"sampling_params", "input_ids"})
    ids = _token_ids(fields.pop("input_ids", None), "input_ids") if native else ()
    question = [{"role": "user", "content": chat.content(fields.pop("text", ""))}] if native else []
    messages = question or _take_conversation(key, fields)
    options = _take_options(fields, native)
    ends = [len(messages)] if options.get("continue_final_message") else _ends(messages)
    if not ends:
        raise ValueError("no message is from the user")
    if native and not (ids or messages[0]["content"]):
        raise ValueError(f'"{key}" is empty')
    end = ends[0 if key in _CONVERSATION_KEYS else -1]
    reply = messages[end]["content"] if end < len(messages) else None
    # Messages that end with a question are one request of a log, whose earlier ones have lines too.
    whole = key in _CONVERSATION_KEYS or reply is not None
    return Prompt(
        name,
        task,
        messages[:end],
        _answer(fields) or (reply or "").strip(),
        options,
        messages if whole else (),
        raw=native or url.endswith(("/v1/completions", "/generate")),
        input_ids=ids,
        logged=_logged(messages, ends, fields),
        spectre=word,
        arrived=next((seconds(fields[key]) for key in _TIME_KEYS if key in fields), None),
    )


def _take_options(fields: dict[str, Any], native: bool) -> dict[str, Any]:
    sampling = chat.nested(fields.pop("sampling_params", {})) if native else {}
    if not isinstance(sampling, dict):
        raise ValueError('"sampling_params" is not an object')
    sampling = {key: value for key, value in sampling.items() if value is not None}
    fields |= {key: sampling.pop(key) for key in _READ_PARAMS if key in sampling}
    return chat.take_options(fields) | ({"sampling_params": sampling} if native else {})


def _token_ids(value: Any, key: str) -> list[int]:
    try:
        return msgspec.convert(chat.nested(value) or [], list[Annotated[int, msgspec.Meta(ge=0)]])
    except msgspec.ValidationError:
        raise ValueError(f'"{key}" is not a list of token ids') from None


def _logged(messages: Messages, ends: Sequence[int], fields: Mapping[str, Any]) -> Logged | None:
    """The reply beside a request, or else the last one within a conversation."""
    ids = _token_ids(fields.get("output_ids"), "output_ids")
    text = next(filter(None, (_reply_text(fields.get(key)) for key in _REPLY_KEYS)), "")
    if (text or ids) and ends[-1] == len(messages) and OWN_REPLY not in messages:
        return Logged(messages, text, ids)
    for end in reversed(ends):
        reply = messages[end] if end < len(messages) else {}
        if reply.get("content") and "tool_calls" not in reply and OWN_REPLY not in messages[:end]:
            return Logged(messages[:end], reply["content"])
    return None


def _reply_text(reply: Any) -> str:
    """Text, or the body of an answer of any route. A call of a tool has no text to go by."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if isinstance(reply, dict):
            reply = reply.get("body", reply)
            reply = reply["choices"][0] if "choices" in reply else reply
            reply = reply.get("output") or reply.get("message") or reply.get("text") or reply
        if isinstance(reply, str):
            return chat.text(reply, "the answer")
        [message] = chat.messages(reply if isinstance(reply, list) else [reply])
        return "" if "tool_calls" in message else str(message["content"])
    return ""


def _take_conversation(key: str, fields: dict[str, Any]) -> list[Message]:
    systems = [fields.pop(name, None) for name in _SYSTEM_KEYS if name != key]
    system = chat.content(next(filter(None, systems), None))
    messages = [{"role": "system", "content": system}] if system.strip() else []
    messages += _take_messages(key, fields)
    return _with_own_replies(messages) if key in _CONVERSATION_KEYS else messages


def _take_messages(key: str, fields: dict[str, Any]) -> list[Message]:
    value = fields.pop(key)
    if key in (*_CONVERSATION_KEYS, "messages") or isinstance(value, list):
        if not isinstance(turns := chat.nested(value), list):
            raise ValueError(f'"{key}" is not a list')
        if key == "turns":
            return [_user(turn, f"turn {number}") for number, turn in enumerate(turns or [""], 1)]
        return chat.messages(turns)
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

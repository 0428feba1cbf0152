"""OpenAI's messages and request options, from the ways in which logs and data sets spell them."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

Message = dict[str, Any]

# The fields of SGLang's chat route that shape an answer, with their types.
OPTIONS: dict[str, Any] = {
    "tools": list[dict[str, Any]],
    "tool_choice": str | dict[str, Any],
    "reasoning_effort": str | float,
    **dict.fromkeys(("stop", "stop_regex"), str | list[str]),
    "stop_token_ids": list[int],
    **dict.fromkeys(("max_tokens", "seed", "top_k", "min_tokens", "top_logprobs"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("regex", "ebnf", "cache_salt", "extra_key", "lora_path"), str),
    **dict.fromkeys(("parallel_tool_calls", "continue_final_message"), bool),
    **dict.fromkeys(("ignore_eos", "logprobs"), bool),
    **dict.fromkeys(("response_format", "prediction", "logit_bias"), dict[str, Any]),
    **dict.fromkeys(("chat_template_kwargs", "reasoning", "custom_params"), dict[str, Any]),
}
_OTHER_NAMES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
}
# Data sets have columns of these names that hold text, and are no options.
_ALSO_COLUMNS = ("seed", "prediction", "reasoning")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_KEPT = ("name", "tool_call_id", "reasoning_content")
_NESTED = re.compile(r"""\s*[\[{]\s*["'\[\]{}]""")


class NotReplayable(ValueError):
    """A well-formed record that we leave out, and say so."""


def take_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `fields`."""
    options = {}
    for key in (*OPTIONS, *_OTHER_NAMES):
        name = _OTHER_NAMES.get(key, key)
        if key not in fields or (key in _ALSO_COLUMNS and isinstance(nested(fields[key]), str)):
            continue
        value, kind = fields.pop(key), OPTIONS[name]
        if isinstance(value, str) and kind is not str:  # a table's cell
            if kind is int and re.fullmatch(r"\d+([.,]\d{3})+", value):
                raise ValueError(f'"{key}" must be written without a separator of thousands')
            value = value.replace(",", ".") if kind is float else nested(value)
        try:
            options[name] = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f'"{key}": {error}') from None
    if options.get("max_tokens", 1) < 1:  # some clients' way to set no limit
        del options["max_tokens"]
    if not 0 <= options.get("temperature", 0) <= 100:
        raise ValueError('"temperature" must be from 0 to 100')
    if tools := options.pop("tools", None):
        options["tools"] = list(map(_tool, tools))
    return options


def nested(value: Any) -> Any:
    """Tables and some logs hold a list or an object as text: JSON, or as Python prints it."""
    if isinstance(value, str) and _NESTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's and Anthropic's tools are bare functions."""
    if "function" in tool:
        return tool
    if "name" not in tool:
        raise NotReplayable("have a tool that is not a function")
    function = {"parameters" if key == "input_schema" else key: x for key, x in tool.items()}
    function.pop("type", None)
    return {"type": "function", "function": function}


def messages(turns: list[Any]) -> Iterator[Message]:
    for turn in turns:
        if isinstance(turn, dict) and turn.keys() >= {"human", "assistant"}:
            yield {"role": "user", "content": content(turn["human"])}
            yield {"role": "assistant", "content": content(turn["assistant"])}
        else:
            yield _message(turn)


def _message(turn: Any) -> Message:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls"}:
        raise ValueError('a message needs "role" and "content", or "from" and "value"')
    role, body = role.strip().lower(), turn.get("content", turn.get("value"))
    calls = nested(turn.get("tool_calls"))
    if role == "function_call":
        body, calls = "", nested(body)
    elif turn.get("function_call"):
        calls = turn["function_call"]
    message: Message = {"role": _ROLES.get(role, role), "content": content(body)}
    message |= {key: text(turn[key], f'"{key}"') for key in _KEPT if turn.get(key)}
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _call(call: Any) -> dict[str, Any]:
    """Chat templates take the arguments as an object, and so does SGLang's route."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call needs a function with a "name"')
    function = {"name": function["name"], "arguments": nested(function.get("arguments") or {})}
    return {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})


def content(value: Any) -> str:
    """Of a message: text, or a list of parts."""
    if not isinstance(value, list):
        return text("" if value is None else value, "a message")
    if any(isinstance(part, dict) and part.get("text") is None for part in value):
        raise NotReplayable("have an image or another part that is not text")
    parts = [part["text"] if isinstance(part, dict) else part for part in value]
    return "\n".join(text(part, "a part of a message") for part in parts)


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return value

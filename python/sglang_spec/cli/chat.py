"""OpenAI's messages and request options, from the ways in which logs and data sets spell them."""

import ast
import contextlib
import json
import re
from typing import Any

import msgspec

Message = dict[str, Any]

PREDICTION = "spectre_prediction"  # in `custom_params`
# Why a record is NotReplayable.
NOT_TEXT = "have an image or another part that is not text"
NO_HISTORY = "go on from a session or a response, whose text they lack"
NO_ANSWER = "ask for no text, as for an embedding"

# The fields of SGLang's chat route that shape an answer, with their types.
OPTIONS: dict[str, Any] = {
    "tools": list[dict[str, Any]],
    "tool_choice": str | dict[str, Any],
    "reasoning_effort": str | float,
    **dict.fromkeys(("stop", "stop_regex"), str | list[str]),
    "stop_token_ids": list[int],
    **dict.fromkeys(("max_tokens", "n", "seed", "top_k", "min_tokens", "top_logprobs"), int),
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
    "max_output_tokens": "max_tokens",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
}
# Data sets have columns of these names that hold text, and are no options. A table's
# "n" may number its rows.
_ALSO_COLUMNS = ("seed", "prediction", "reasoning", "n")
_MOST_SAMPLES = 1024
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_NOT_SAID = ("tool_result", "tool_use", "thinking", "redacted_thinking")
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
    if isinstance(choice := options.get("tool_choice"), dict):
        options["tool_choice"] = _tool_choice(choice)
    if not 1 <= options.get("n", 1) <= _MOST_SAMPLES:
        raise ValueError(f'"n" must be from 1 to {_MOST_SAMPLES}')
    return options


def nested(value: Any) -> Any:
    """Tables and some logs hold a list or an object as text: JSON, or as Python prints it."""
    if isinstance(value, str) and _NESTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The tools of ShareGPT, Anthropic and the Responses API are bare functions."""
    if "function" in tool:
        return tool
    if "name" not in tool:
        raise NotReplayable("have a tool that is not a function")
    function = {"parameters" if key == "input_schema" else key: x for key, x in tool.items()}
    function.pop("type", None)
    return {"type": "function", "function": function}


def _tool_choice(choice: dict[str, Any]) -> Any:
    if "name" in choice:
        return {"type": "function", "function": {"name": choice["name"]}}
    anthropics = {"auto": "auto", "any": "required", "none": "none"}
    return anthropics.get(str(choice.get("type")), choice)


def response_format(text_options: dict[str, Any]) -> dict[str, Any]:
    """As an option, from the `text` of a request to the Responses API."""
    form = text_options.get("format")
    if not isinstance(form, dict) or form.get("type") == "text":
        return {}
    schema = {key: value for key, value in form.items() if key != "type"}
    form = {"type": form.get("type")} | ({"json_schema": schema} if schema else {})
    return {"response_format": form}


def messages(turns: list[Any]) -> list[Message]:
    found: list[Message] = []
    for turn in turns:
        for message in map(_message, _as_openai(turn)):
            # The chat route has in one message what the others have in several parts or items.
            if found and found[-1]["role"] == "assistant" and _is_only_calls(message):
                found[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                found.append(message)
    return found


def _is_only_calls(message: Message) -> bool:
    return "tool_calls" in message and not message["content"]


def _as_openai(turn: Any) -> list[Any]:
    """Tools' calls and results are parts of a message for Anthropic, and items for Responses."""
    if not isinstance(turn, dict):
        return [turn]
    if turn.keys() >= {"human", "assistant"}:
        return [{"role": role, "content": turn[role]} for role in ("human", "assistant")]
    match _kind(turn):
        case "function_call" | "tool_use":
            arguments = turn.get("arguments", turn.get("input"))
            call = {"id": turn.get("call_id", turn.get("id")), "name": turn.get("name")}
            return [{"role": "assistant", "tool_calls": [call | {"arguments": arguments}]}]
        case "function_call_output" | "tool_result":
            call_id = turn.get("call_id", turn.get("tool_use_id"))
            result = turn.get("output", turn.get("content"))
            return [{"role": "tool", "content": result, "tool_call_id": call_id}]
        case "reasoning":
            return []
        case "item_reference":
            raise NotReplayable(NO_HISTORY)
    if not isinstance(parts := turn.get("content"), list):
        return [turn]
    results = [m for part in parts if _kind(part) == "tool_result" for m in _as_openai(part)]
    calls = [m for part in parts if _kind(part) == "tool_use" for m in _as_openai(part)]
    said = [part for part in parts if _kind(part) not in _NOT_SAID]
    return [*results, *[turn | {"content": said}] * bool(said or not results), *calls]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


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
    return {"type": "function", "function": function} | (
        {"id": call["id"]} if call.get("id") else {}
    )


def content(value: Any) -> str:
    """Of a message: text, or a list of parts."""
    if not isinstance(value, list):
        return text("" if value is None else value, "a message")
    if any(isinstance(part, dict) and part.get("text") is None for part in value):
        raise NotReplayable(NOT_TEXT)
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

"""One question on every generating route, through the real client where a route has one."""

import collections
import dataclasses
import json

import anthropic
import openai

from support import surface
from support.served import TIMEOUT_S

_VARYING = ("id", "call_id", "created", "created_at", "completed_at", "total_duration", "sglext")


@dataclasses.dataclass(frozen=True)
class Question:
    messages: list
    tools: tuple = ()  # each with a `name` and `parameters`
    stop: tuple = ()
    tokens: int = 120
    prediction: str | None = None

    @property
    def extra(self):
        return {"custom_params": {"spectre_prediction": self.prediction}}

    @property
    def prompt(self):
        return "".join(f"{m['role']}: {m['content']}\n" for m in self.messages) + "assistant:"


def _openai(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", timeout=TIMEOUT_S, max_retries=0
    )


def _steady(value):
    """Without ids and times."""
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, dict):
        return {key: _steady(own) for key, own in value.items() if key not in _VARYING}
    return list(map(_steady, value)) if isinstance(value, list) else value


def _joined(chunks):
    whole = {}
    for chunk in chunks:
        surface.merge(whole, {choice["index"]: choice for choice in _steady(chunk)["choices"]})
    return whole


def chat(server, question, stream):
    tools = [{"type": "function", "function": tool} for tool in question.tools]
    reply = _openai(server).chat.completions.create(
        model=server.model,
        messages=question.messages,
        tools=tools or openai.omit,
        stop=question.stop,
        max_tokens=question.tokens,
        temperature=0,
        logprobs=True,
        top_logprobs=2,
        stream=stream,
        extra_body=question.extra,
    )
    return _joined(reply if stream else [reply])


def spelled(server, question):
    """The model's own text, before any parser has read it."""
    entries = chat(server, dataclasses.replace(question, stop=()), False)[0]["logprobs"]["content"]
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode()


def responses(server, question, stream):
    reply = _openai(server).responses.create(
        model=server.model,
        input=question.messages,
        tools=[{"type": "function", **tool} for tool in question.tools],
        max_output_tokens=question.tokens,
        temperature=0,
        include=[] if stream else ["message.output_text.logprobs"],  # SGLang streams none
        stream=stream,
        extra_body=question.extra | {"stop": question.stop},
    )
    deltas = collections.defaultdict(str)
    for event in list(reply) if stream else ():
        deltas[event.type] += getattr(event, "delta", "")
        reply = getattr(event, "response", reply)
    counts = reply.usage.input_tokens, reply.usage.output_tokens
    return {"status": reply.status, "output": _steady(reply.output), "usage": counts, **deltas}


def messages(server, question, stream):
    client = anthropic.Anthropic(
        base_url=server.url, api_key="none", timeout=TIMEOUT_S, max_retries=0
    )
    asked = {"model": server.model, "messages": question.messages, "max_tokens": question.tokens}
    asked |= {"stop_sequences": question.stop, "extra_body": question.extra | {"temperature": 0}}
    if question.tools:
        asked["tools"] = [
            {"name": t["name"], "input_schema": t["parameters"]} for t in question.tools
        ]
    if stream:
        with client.messages.stream(**asked) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**asked)
    end = reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens
    return {"content": _steady(reply.content), "end": end}


def completions(server, question, stream):
    reply = _openai(server).completions.create(
        model=server.model,
        prompt=question.prompt,
        stop=question.stop,
        max_tokens=question.tokens,
        temperature=0,
        logprobs=2,
        stream=stream,
        extra_body=question.extra,
    )
    return _joined(reply if stream else [reply])


def _native(question):
    params = {"temperature": 0, "max_new_tokens": question.tokens, "stop": question.stop}
    return {"sampling_params": params | question.extra, "return_logprob": True}


def generate(server, question, stream):
    body = {"text": question.prompt, "stream": stream, **_native(question)}
    return surface.answer(server, surface.Case("/generate", body))


def vertex(server, question, _stream):
    body = {"instances": [{"text": question.prompt}], "parameters": _native(question)}
    (reply,) = server.post("/vertex_generate", body).json()["predictions"]
    return reply["text"], reply["meta_info"]["output_token_logprobs"]


def invocations(server, question, stream):
    body = {"messages": question.messages, "max_tokens": question.tokens, "temperature": 0}
    body |= {"stop": question.stop, "stream": stream, "logprobs": True, **question.extra}
    return surface.answer(server, surface.Case("/invocations", body))[0]


def _ollama(path, text_of):
    def ask(server, question, stream):
        options = {"temperature": 0, "num_predict": question.tokens, "stop": question.stop}
        body = {"model": server.model, "messages": question.messages, "prompt": question.prompt}
        response = server.post(
            path, body | {"options": options, "stream": stream, **question.extra}
        )
        return "".join(text_of(json.loads(line)) for line in response.content.splitlines())

    return ask


ollama_chat = _ollama("/api/chat", lambda chunk: chunk["message"]["content"])
ollama_generate = _ollama("/api/generate", lambda chunk: chunk["response"])

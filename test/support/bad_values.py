"""Requests with one ill-typed or extreme value, in any field that SGLang declares for a route."""

import copy
import dataclasses

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.ollama.protocol import OllamaChatRequest, OllamaGenerateRequest
from sglang.srt.entrypoints.openai import protocol as openai
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

from support.surface import Case

NUMBERS = (0, -1, -2, 2, 2.0, 0.5, 1e-300, 1e38, 1e300, 49152, 2**31, 2**63 - 1, -(2**63), 2**70)
# JSON has no NaN, but pydantic reads one from a string.
STRINGS = ("", "2", "nan", "inf", "-inf", "9" * 30, "(", "(?<=a*)b", "\0", "{}")
LISTS = ([], [[]], [None], [""], [True], [2.0], [5, -1], [2**31], [[5], [-1]], [[0.5]], [{}])
OBJECTS = ({}, {"x": "y"}, {"-1": 1}, {"5": "nan"}, {"5": 1e300}, {"5": -1e300}, {"id": [1]})
VALUES = (None, True, False, *NUMBERS, *STRINGS, *LISTS, *OBJECTS)

TEXT = "Count on: one, two, three, four, five, six. One, two,"
STOP = ["six", ".", "\n"]  # ends an answer whose limit has been taken away
_MESSAGES = [{"role": "user", "content": TEXT}]
# Many values do harm only with sampling, a minimum length or logprobs.
_PARAMS = {"max_new_tokens": 3, "min_new_tokens": 1, "temperature": 0.5, "stop": STOP}
_NATIVE = {"sampling_params": _PARAMS, "return_logprob": True}
_OPENAI = {"max_tokens": 3, "min_tokens": 1, "temperature": 0.5, "stop": STOP}
_OLLAMA = {"options": {"num_predict": 3, "temperature": 0.5, "stop": STOP}}
BODIES = {
    "/generate": {"text": TEXT, **_NATIVE},
    "/vertex_generate": {"instances": [{"text": TEXT}], "parameters": _NATIVE},
    "/v1/completions": {"prompt": TEXT, "logprobs": 1, **_OPENAI},
    "/v1/chat/completions": {"messages": _MESSAGES, "logprobs": True, **_OPENAI},
    "/invocations": {"messages": _MESSAGES, **_OPENAI},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 5, "stop": STOP},
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": 3, "stop_sequences": STOP},
    "/api/generate": {"prompt": TEXT, "stream": False, **_OLLAMA},
    "/api/chat": {"messages": _MESSAGES, "stream": False, **_OLLAMA},
}

_SAMPLING_AT = {
    "/generate": "sampling_params.",
    "/vertex_generate": "parameters.sampling_params.",
    "/api/generate": "options.",
    "/api/chat": "options.",
}
_GENERATE = [field.name for field in dataclasses.fields(GenerateReqInput)]
_GENERATE += [f"sampling_params.{name}" for name in SamplingParams.__struct_fields__]
_OPTIONS = "temperature top_p top_k num_predict stop presence_penalty frequency_penalty seed"
_OPTIONS = [f"options.{name}" for name in _OPTIONS.split()]
_FIELDS = {
    "/generate": _GENERATE,
    "/vertex_generate": ["instances", "parameters", *(f"parameters.{f}" for f in _GENERATE)],
    "/v1/completions": openai.CompletionRequest.model_fields,
    "/v1/chat/completions": openai.ChatCompletionRequest.model_fields,
    "/invocations": openai.ChatCompletionRequest.model_fields,
    "/v1/responses": openai.ResponsesRequest.model_fields,
    "/v1/messages": AnthropicMessagesRequest.model_fields,
    "/api/generate": [*OllamaGenerateRequest.model_fields, *_OPTIONS],
    "/api/chat": [*OllamaChatRequest.model_fields, *_OPTIONS],
}
# A server that enables custom logit processors runs its clients' code, and so must trust them.
FIELDS = [(p, f) for p, fields in _FIELDS.items() for f in fields if "logit_processor" not in f]


def case(server, path, changes):
    """The route's good request, with each dotted field of `changes` set."""
    body = {"model": server.model, **copy.deepcopy(BODIES[path])}
    for field, value in changes.items():
        *parents, name = field.split(".")
        owner = body
        for parent in parents:
            owner = owner.setdefault(parent, {})
        owner[name] = value
    if body.keys() & {"input_ids", "input_embeds"}:  # a text would take their place
        body.pop("text", None)
    return Case(path, body)


def send_greedy(server, path, changes, **options):
    """A sampled answer may end with its first token, and then no round takes place."""
    greedy = case(server, path, {_SAMPLING_AT.get(path, "") + "temperature": 0} | changes)
    response = server.post(greedy.path, greedy.body, **options)
    assert response.ok, response.text

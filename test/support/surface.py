"""Seeded random requests over SGLang's whole request surface, and what of an answer must match."""

import contextlib
import dataclasses
import json

# With these, a server parses the `<think>` and `<tool_call>` that some requests force it to write.
FLAGS = ["--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"]
FLAGS += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}

PROMPTS = (
    "Write a Python function that returns the n-th Fibonacci number.",
    "Count from one to twenty, with commas.",
    "Why is the sky blue?",
    "Repeat exactly: the quick brown fox jumps over the lazy dog, the quick brown fox jumps.",
    "Repeat exactly: 今天天气很好，我们去公园散步吧。今天天气很好。",  # noqa: RUF001
    "Continue: 🍎🍌🍇🍎🍌🍇🍎🍌🍇🍎🍌",
    "Translate into French: Good morning, my old friend. Where is the theatre?",
    "Tom has 12 apples and gives away 5. How many are left? Explain each step.",
    "Give the name, country and population of Paris as JSON.",
)
STOPS = (".", ",", "\n", " the", "e s", "is", "ive", "fox j", " a ", "天气", "🍇", "n):", "of the")
COMMON_TOKENS = (28, 30, 198, 253, 260, 282, 284, 288, 314)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "size": {"enum": [1, 20, 300]}},
    "required": ["city", "size"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "visit", "arguments": {"city": "Paris", "size": 20}}\n</tool_call>'
SCRIPTS = (CALL, f"On it.\n{CALL}\n{CALL}", "<think>\nOne, two, three.\n</think>\n\nIt is four.")
PATHS = ("/generate", "/v1/completions", "/v1/chat/completions")


@dataclasses.dataclass
class Case:
    path: str
    body: dict


@dataclasses.dataclass
class Conversation:
    """Turns on /generate, in one of SGLang's sessions. A streaming one keeps their KV."""

    is_streaming: bool
    turns: list[dict]


def random_conversation(rng, is_streaming):
    turns = []
    for opening in ("", "<|im_end|>\n", "")[: rng.choice((2, 3))]:
        params = {"max_new_tokens": rng.choice((1, 2, *range(5, 12)))} | _sampling(rng)
        params |= _penalties(rng) | _stops(rng, params) | {"n": 1}
        stream = rng.random() < 0.3
        text = f"<|im_start|>user\n{rng.choice(PROMPTS[:3])}<|im_end|>\n<|im_start|>assistant\n"
        body = {"text": " And" if turns and not opening else opening + text, "stream": stream}
        turns.append(body | {"sampling_params": params, "return_logprob": True})
    return Conversation(is_streaming, turns)


def random_case(rng):
    path, prompt, stream = rng.choice(PATHS), rng.choice(PROMPTS), rng.random() < 0.5
    params = {"max_new_tokens": rng.choice((1, 2, 3, *range(8, 28)))}
    params |= _sampling(rng) | _penalties(rng)
    params |= _grammar(rng) if rng.random() < 0.2 else _stops(rng, params)
    if path.endswith("chat/completions"):
        return Case(path, _chat(rng, prompt, params, stream))
    text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    logprobs = rng.choice((None, None, 0, 3))
    if path == "/v1/completions":
        return Case(path, _openai(params, stream) | {"prompt": text, "logprobs": logprobs})
    body = {"text": text, "sampling_params": params, "stream": stream}
    if logprobs is not None:
        body |= {"return_logprob": True, "top_logprobs_num": logprobs}
        body |= rng.choice(({}, {"logprob_start_len": 0}, {"token_ids_logprob": [28, 260]}))
    return Case(path, body)


def scripted_chat(script, stream):
    """The script stands in the prompt too, so that it is drafted well and comes in blocks."""
    question = {"role": "user", "content": "Say it again."}
    messages = [question, {"role": "assistant", "content": script}, question]
    params = {"max_new_tokens": 96, "temperature": 0, "ebnf": f"root ::= {json.dumps(script)}"}
    body = _openai(params, stream) | {"messages": messages, "tools": TOOLS}
    return Case("/v1/chat/completions", body)


def _sampling(rng):
    if rng.random() < 0.45:
        return {"temperature": 0}
    params = {
        "temperature": rng.choice((0.3, 0.7, 1.0, 1.4)),
        "sampling_seed": rng.randrange(2**31),
    }
    filters = {"top_p": (0.5, 0.9), "top_k": (2, 40), "min_p": (0.05, 0.3), "n": (2, 3)}
    return params | {name: rng.choice(values) for name, values in _some(rng, filters, 0.25)}


def _penalties(rng):
    bias = {str(rng.choice(COMMON_TOKENS)): rng.choice((-100, -3, 4))}
    options = {
        "frequency_penalty": (-0.5, 0.4, 2),
        "presence_penalty": (-0.3, 1),
        "repetition_penalty": (0.8, 1.3),
        "logit_bias": (bias,),
    }
    return {name: rng.choice(values) for name, values in _some(rng, options, 0.13)}


def _stops(rng, params):
    options = {
        "stop": (rng.sample(STOPS, 1), rng.sample(STOPS, 3)),
        "stop_token_ids": (rng.sample(COMMON_TOKENS, 2),),
        "min_new_tokens": (rng.randint(0, params["max_new_tokens"]),),
        "ignore_eos": (True,),
        "no_stop_trim": (True,),
        "skip_special_tokens": (False,),
        "stop_regex": (r"[a-z]{6} ", "of the"),
    }
    return {name: rng.choice(values) for name, values in _some(rng, options, 0.25)}


def _grammar(rng):
    return rng.choice(
        (
            {"json_schema": json.dumps(SCHEMA)},
            {"regex": r"(The|A|One) [a-z]{2,9}( [a-z]{1,8}){2,5}\."},
            {"ebnf": 'root ::= word (", " word){2,5}\nword ::= "one" | "two" | "three" | "四"'},
        )
    )


def _some(rng, options, chance):
    return [option for option in options.items() if rng.random() < chance]


def _chat(rng, prompt, params, stream):
    if rng.random() < 0.15:
        return scripted_chat(rng.choice(SCRIPTS), stream).body
    body = _openai(params, stream) | {"messages": [{"role": "user", "content": prompt}]}
    body |= {} if rng.random() < 0.8 else THINKING
    if schema := body.pop("json_schema", None):
        named = {"name": "place", "schema": json.loads(schema)}
        forms = {"response_format": {"type": "json_schema", "json_schema": named}}
        body |= rng.choice((forms, {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40}))
    return body | rng.choice(({}, {}, {"logprobs": True, "top_logprobs": 2}))


def _openai(params, stream):
    names = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "sampling_seed": "seed",
    }
    body = {"model": "default", **{names.get(name, name): v for name, v in params.items()}}
    return body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


def answer(server, case):
    """All that a user can tell of the answer, apart from ids, times and how it was chunked."""
    if isinstance(case, Conversation):
        return [turn for turn, _ in converse(server, case)]
    events = _events(server, case)
    if case.path == "/generate":
        streamed = case.body.get("stream")
        return {e.get("index", 0) if streamed else i: _native(e) for i, e in enumerate(events)}
    whole = {}
    for event in events:
        merge(whole, {choice["index"]: choice for choice in event["choices"]})
        whole["usage"] = event.get("usage") or whole.get("usage")
    return whole


def converse(server, conversation):
    """Each turn's answer, with the number of its prompt's tokens that were cached."""
    turns = []
    with _session(server, conversation.is_streaming) as place:
        for body in conversation.turns:
            last = _events(server, Case("/generate", body | {"session_params": place}))[-1]
            place = place | {"rid": last["meta_info"]["id"]}
            turns.append((_native(last), last["meta_info"]["cached_tokens"]))
    return turns


@contextlib.contextmanager
def _session(server, is_streaming):
    opening = {"capacity_of_str_len": 10**4, "streaming": is_streaming}
    name = server.admin("/open_session", opening).json()
    try:
        yield {"id": name}
    finally:
        server.admin("/close_session", {"session_id": name})


def _events(server, case):
    response = server.post(case.path, case.body)
    assert response.ok, (case, response.text)
    if case.body.get("stream"):
        lines = [line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: ")]
        assert lines.pop() == b"[DONE]"
        events = list(map(json.loads, lines))
    else:
        events = response.json() if isinstance(response.json(), list) else [response.json()]
    assert not any("error" in event for event in events), (case, events)
    is_native_stream = case.path == "/generate" and case.body.get("stream")
    return accumulated(server, events) if is_native_stream else events


def accumulated(server, events):
    """Those of a stream on /generate, each with all that came before it, as it has by default."""
    if "--incremental-streaming-output" not in server.flags:
        return events
    latest = {}
    for event in events:
        if before := latest.get(index := event.get("index", 0)):
            for name in ("text", "output_ids"):
                event[name] = before[name] + event[name]
            for name, value in before["meta_info"].items():
                if name.startswith("output_") and isinstance(value, list):
                    event["meta_info"][name] = value + event["meta_info"].get(name, [])
        latest[index] = event
    return events


def first_difference(ours, theirs, path=()):
    if type(ours) is type(theirs) is list and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if type(ours) is type(theirs) is dict and ours.keys() == theirs.keys():
        key = next(key for key in ours if ours[key] != theirs[key])
        return first_difference(ours[key], theirs[key], (*path, key))
    return path, ours, theirs


def _native(event):
    names = ("finish_reason", "prompt_tokens", "completion_tokens")
    meta = {k: v for k, v in event["meta_info"].items() if k in names or "logprobs" in k}
    return {"text": event["text"], "output_ids": event["output_ids"], **meta}


def merge(whole, delta):
    """Joins streamed pieces, as an OpenAI client does."""
    for key, value in delta.items():
        if key in ("id", "index", "type") or value in (None, "", []):
            continue
        if key == "tool_calls":
            value = {call.get("index", i): call for i, call in enumerate(value)}
        if isinstance(value, dict):
            merge(whole.setdefault(key, {}), value)
        else:
            whole[key] = whole[key] + value if key in whole else value

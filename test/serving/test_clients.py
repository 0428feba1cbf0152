"""Every generating route answers as a plain server does, when blocks are at their longest."""

import dataclasses
import json

import pytest

from sglang_spec.cli.servers import HOST, free_port
from support import clients, surface
from support.clients import Question
from support.served import at_once, role

GRANITE = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Question(
    [{"role": "user", "content": "What is the weather in Paris, in Rome and in Oslo?"}],
    tools=({"name": "get_weather", "parameters": CITY},),
)
VISIT = (surface.TOOLS[0]["function"],)
PARSED = (clients.chat, clients.responses, clients.messages)


def repeating(script, **fields):
    """Any model says again what it has said twice, so no route needs a grammar for that."""
    asked = {"role": "user", "content": "Say it again."}
    return Question([asked, {"role": "assistant", "content": script}] * 2 + [asked], **fields)


THOUGHT = repeating(surface.SCRIPTS[2])
COUNT = "One, two, three, 今天天气很好, four, five, six, seven."


def assert_alike(target, plain, routes, question, prediction):
    """Returns the target's answers, whole and streamed, from each route."""
    question = dataclasses.replace(question, prediction=prediction)
    jobs = [(route, stream) for route in routes for stream in (False, True)]
    expected = at_once(lambda job: job[0](plain, question, job[1]), jobs)
    with target.settings(verify_budget="full"):
        for (route, stream), answer in zip(jobs, expected, strict=True):
            with target.counting() as risen:
                assert route(target, question, stream) == answer, (route, stream)
            rounds = sum(count for name, count in risen.items() if name.startswith("rounds."))
            assert risen["draft_tokens.accepted"] > 3 * rounds, (route, stream)
    return expected


def assert_parsed_alike(target, plain, question, prediction, *signs):
    for answer in assert_alike(target, plain, PARSED, question, prediction):
        assert all(sign in json.dumps(answer) for sign in signs), answer


def assert_ollama_loses_nothing(target, plain, question):
    """It drops the text of an answer's last output, which here is the token that ends it."""
    question = dataclasses.replace(question, prediction=clients.ollama_chat(plain, question, False))
    with target.settings(verify_budget="full"):
        for stream in (False, True):
            assert clients.ollama_chat(target, question, stream) == question.prediction != ""


def test_tool_calls(target, plain):
    script = f"{surface.CALL}\n{surface.CALL}"
    assert_parsed_alike(target, plain, repeating(script, tools=VISIT), script, '"name": "visit"')


def test_ollamas_chat(target, plain):
    assert_ollama_loses_nothing(target, plain, repeating(COUNT))


@pytest.fixture(scope="class")
def pair(launch):
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags += ["--context-length", "1024", "--max-total-tokens", "8192"]
    target = launch("granite", GRANITE, [*role("target", f"zmq://{HOST}:{free_port()}"), *flags], 0)
    plain = launch("plain-granite", GRANITE, flags, -1, as_gpu=False)
    with target, plain:
        target.wait_ready()
        plain.wait_ready()
        yield target, plain


@pytest.mark.slow
class TestWithAModelThatCallsTools:
    def test_tool_calls(self, pair):
        prediction = clients.spelled(pair[1], WEATHER)
        assert_parsed_alike(*pair, WEATHER, prediction, "get_weather", "Paris", "Rome", "Oslo")
        output = clients.responses(pair[0], WEATHER, stream=True)["output"]
        assert [item["type"] for item in output] == ["function_call"] * 3

    def test_reasoning(self, pair):
        for answer in assert_alike(*pair, PARSED, THOUGHT, clients.spelled(pair[1], THOUGHT)):
            signs = '"reasoning_content":', '"type": "reasoning"', '"type": "thinking"'
            assert any(sign in json.dumps(answer) for sign in signs), answer

    @pytest.mark.parametrize(
        "ending", [{}, {"stop": ("天气不", "ve, six")}, {"tokens": 17}], ids=str
    )
    def test_logprobs_and_stops(self, pair, ending):
        question, plain = repeating(COUNT, **ending), pair[1]
        chats = (*PARSED, clients.invocations, clients.ollama_chat)
        assert_alike(*pair, chats, question, clients.spelled(plain, question))
        others = clients.completions, clients.generate, clients.vertex, clients.ollama_generate
        text, _ = clients.vertex(plain, dataclasses.replace(question, stop=()), False)
        assert_alike(*pair, others, question, text)

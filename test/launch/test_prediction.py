"""What a client sees of predicted outputs."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from support import tiny_models

CONTEXT = tiny_models.SHAPE["max_position_embeddings"]
# Each word is a token, and the answer will be 12 times " the".
PREDICTION = " the" * 8 + " cat and dog"
COUNTS = {"accepted_prediction_tokens": 8, "rejected_prediction_tokens": 3}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def bias(model):
    (token,) = AutoTokenizer.from_pretrained(model).encode(" the")
    return {str(token): 100}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_openais_usage_sums_the_samples(target, bias, n, stream):
    client = openai.OpenAI(base_url=f"{target.url}/v1", api_key="none")
    asked = {"model": "", "max_tokens": 12, "logit_bias": bias, "n": n, "stream": stream}
    asked |= {"stream_options": {"include_usage": True}} if stream else {}

    def details(reply):
        found = (list(reply)[-1] if stream else reply).usage.completion_tokens_details
        counts = found.to_dict() if found else {}
        assert counts.pop("reasoning_tokens", 0) == 0  # only SGLang 1.0.1 has it here
        return counts or None

    def chat(**fields):
        return details(client.chat.completions.create(messages=HELLO, **asked, **fields))

    expected = {name: n * count for name, count in COUNTS.items()}
    parts = [{"type": "text", "text": text} for text in (PREDICTION[:6], PREDICTION[6:])]
    for content in (PREDICTION, parts):
        assert chat(prediction={"type": "content", "content": content}) == expected
    custom = {"custom_params": {"spectre_prediction": PREDICTION}}
    assert details(client.completions.create(prompt="Hi", extra_body=custom, **asked)) == expected
    assert chat() is None


def test_each_prompt_of_a_batch_has_its_own(target, bias):
    common = {"max_new_tokens": 12, "logit_bias": bias}
    params = [common | {"custom_params": {"spectre_prediction": p}} for p in (PREDICTION, "", " a")]
    replies = target.post("/generate", {"text": ["Hi"] * 3, "sampling_params": params}).json()
    counts = [[reply["meta_info"].get(name) for name in COUNTS] for reply in replies]
    assert counts == [[8, 3], [None, None], [0, 1]]


def test_the_answer_does_not_depend_on_it(target):
    expected = target.generate("Hello", 24)["text"]
    for text in (expected, expected[:20] + " not so " + expected[30:], "<|im_end|>" * 9):
        reply = target.generate("Hello", 24, custom_params={"spectre_prediction": text})
        assert reply["text"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prediction": "private"}, "prediction: it must be"),
        ({"prediction": {"type": "private", "content": "private"}}, "prediction: it must be"),
        ({"prediction": {"type": "content", "content": [{"type": "image"}]}}, "it must be"),
        ({"prediction": {"type": "content", "content": " a" * (CONTEXT + 1)}}, f"holds {CONTEXT}"),
        ({"custom_params": {"spectre_prediction": "private" * 5000}}, "35000 characters"),
        ({"custom_params": {"spectre_prediction": [1, 2]}}, "spectre_prediction: it must be text"),
        ({"custom_params": {"spectre_prediction_ids": [10**9]}}, "spectre_prediction_ids"),
    ],
    ids=range(7),
)
def test_a_bad_one_is_refused_by_name_and_not_quoted(target, fields, cause, stream):
    response = target.post("/v1/chat/completions", {"messages": HELLO, "stream": stream, **fields})
    assert response.status_code == 400
    assert cause in response.json()["message"]
    assert "private" not in response.text


def test_a_server_that_is_no_target_ignores_it(drafter):
    fields = {"prediction": "ill-formed", "custom_params": {"spectre_prediction": PREDICTION}}
    reply = drafter.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 4, **fields})
    assert reply.json()["usage"]["completion_tokens"] == 4
    assert "prediction" not in json.dumps(reply.json()["usage"])

"""No value of a request ends a server or a link: it is served as meant, or refused by name."""

import random

import pytest
import requests

from support import bad_values
from support.bad_values import BODIES, FIELDS, VALUES
from support.served import at_once

SERVERS = ("target", "drafter", "tight_target", "tight_drafter")
# For some values of these SGLang's own route fails, with no harm to any other request.
ROUTE_FAILS = {"response_format", "max_output_tokens"}
ROUTE_FAILS |= {"parameters", "parameters.text", "parameters.image_data"}


def send(server, path, changes):
    case = bad_values.case(server, path, changes)
    return server.post(case.path, case.body)


def is_answered(server, path, changes):
    try:
        return send(server, path, changes).status_code in (200, 400, 404)
    except requests.exceptions.ChunkedEncodingError:
        return False


@pytest.mark.parametrize("name", SERVERS)
def test_no_value_in_any_field_does_harm(request, trio, tight_pair, name):
    server, rng = (
        request.getfixturevalue(name),
        random.Random(f"{name} {request.config.option.seed}"),
    )
    draws = len(VALUES) if request.config.option.slow else 2
    cases = [
        (path, field, {"stream": rng.random() < 0.3, field: value})
        for path, field in FIELDS
        for value in rng.sample(VALUES, draws)
    ]
    rng.shuffle(cases)
    drafter = tight_pair[1] if name.startswith("tight") else trio[1]
    with server.allowing_tracebacks(), drafter.counting() as counters:
        failed = at_once(lambda c: None if is_answered(server, c[0], c[2]) else c, cases, users=16)
    assert not [case for case in failed if case and case[1] not in ROUTE_FAILS]
    assert not counters.get("peer_faults")
    assert {path: send(server, path, {"stream": False}).status_code for path in BODIES} == (
        dict.fromkeys(BODIES, 200)
    )
    server.assert_nothing_leaked()


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/generate", "text", ""),
        ("/generate", "input_ids", [5, -1, 7]),
        ("/generate", "input_ids", [[5], [49152]]),
        ("/generate", "top_logprobs_num", 2**31),
        ("/generate", "top_logprobs_num", [2]),
        ("/generate", "logprob_start_len", -2),
        ("/generate", "custom_labels", {"team": "a"}),
        ("/generate", "positional_embed_overrides", 1),
        ("/generate", "session_params", {"id": [1]}),
        ("/generate", "sampling_params.n", 2**31 - 1),
        ("/generate", "sampling_params.top_k", 0.5),
        ("/generate", "sampling_params.ignore_eos", "please"),
        ("/generate", "lora_id", "another's"),
        ("/generate", "sampling_params.temperature", 1e300),
        ("/generate", "sampling_params.stop_token_ids", [-1]),
        ("/generate", "sampling_params.stop_regex", "(?<=a*)b"),
        ("/vertex_generate", "parameters.return_logprob", "please"),
        ("/vertex_generate", "parameters.sampling_params.is_normalized", True),
        ("/v1/completions", "logit_bias", {"5": "nan"}),
        ("/v1/chat/completions", "logit_bias", {"five": 1}),
        ("/v1/responses", "repetition_penalty", 1e-300),
        ("/api/generate", "options.top_k", 0.5),
        ("/api/chat", "options.top_p", 2),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(tight_target, drafter, plain, path, field, value):
    for server in (tight_target, drafter, plain):
        response = send(server, path, {field: value})
        assert response.status_code == 400
        assert field.rpartition(".")[2] in response.text
        assert bad_values.TEXT not in response.text


@pytest.mark.parametrize("path", ["/generate", "/api/generate"])
def test_a_stream_is_refused_as_its_route_allows(target, path):
    field = "options.top_k" if path.startswith("/api") else "sampling_params.n"
    response = send(target, path, {"stream": True, field: 0})
    assert response.status_code == 400 or '"code":400' in response.text
    assert field.rpartition(".")[2] in response.text


def test_an_embedding_of_the_wrong_width_is_refused(target):
    body = {"query": [5, 7], "items": [[8]], "label_token_ids": [5], "embed_override_token_id": 7}
    response = target.post("/v1/score", body | {"query_embed_overrides": [[0.5]]})
    assert (response.status_code, "embed_overrides" in response.text) == (400, True)


def test_a_number_is_taken_as_it_is_meant(tight_target):
    def ollama(**options):
        options |= {"temperature": 0.7, "seed": 3}
        response = send(tight_target, "/api/generate", {"options": options}).json()
        return response["response"], response["eval_count"]

    assert ollama(top_k=40.0, num_predict=8.0) == ollama(top_k=40, num_predict=8)
    params = {"temperature": 0.7, "sampling_seed": 3}
    huge, unlimited = (tight_target.generate("Once", 8, top_k=k, **params) for k in (2**31, -1))
    assert huge["text"] == unlimited["text"]
    assert (
        tight_target.generate("Once", 8.0, top_k=40.0, **params)["text"]
        == (tight_target.generate("Once", 8, top_k=40, **params)["text"])
    )


@pytest.mark.parametrize("name", ["tight_target", "drafter", "plain"])
def test_a_grammar_may_end_an_answer_before_its_least_length(request, name):
    def ask(params):
        answer = request.getfixturevalue(name).generate("Yes?", 12, min_new_tokens=6, **params)
        return answer["text"], answer["meta_info"]["finish_reason"]["type"]

    assert ask({"regex": "7"}) == ask({"regex": "7", "temperature": 1, "top_k": 5}) == ("7", "stop")
    assert len(ask({"regex": "7+", "logit_bias": {"2": 100}})[0]) == 6


def test_a_least_length_with_every_token_a_stop_is_refused(drafter):
    response = send(drafter, "/generate", {"sampling_params.stop_token_ids": [*range(49152)]})
    assert (response.status_code, "min_new_tokens" in response.text) == (400, True)


@pytest.mark.parametrize("stream", [False, True], ids=("whole", "streamed"))
@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_can_be_kept_from_drafters_on_every_route(target, path, stream):
    def ask(custom):
        bad_values.send_greedy(target, path, {"stream": stream, "custom_params": custom})

    # Left to choose, a target sends nothing to a drafter that a busy CPU has made slow.
    with target.settings(verify_budget="full"):
        target.repeat_until(lambda risen: risen["prompt_tokens.sent"], lambda: ask({}))
        with target.counting() as counters:
            ask({"spectre": "false"})
    assert counters["prompt_tokens.sent"] == 0
    assert counters["fallbacks.opt_out"] > 0
    with target.allowing_tracebacks():
        refusal = send(target, path, {"stream": stream, "custom_params": {"spectre_off": True}})
    assert refusal.status_code == 400 or stream
    assert "spectre_off" in refusal.text

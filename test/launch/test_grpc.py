"""SGLang's own gRPC listener, `--grpc-port`, which stands beside its HTTP server."""

import contextlib
import json

import grpc
import pytest
import requests
from google.protobuf.wrappers_pb2 import BytesValue

from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.srt.releases.targets import release_of
from support.served import TIMEOUT_S, eventually, role

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("grpc_port" in release_of().refused, reason="this SGLang has no listener"),
]


@contextlib.contextmanager
def listening(name, model, folder, *flags):
    flags = [*role(name, f"zmq://{HOST}:{free_port()}"), *SMALL_POOL, *flags]
    flags += ["--grpc-port", str(port := free_port())]
    with (
        Server(model, flags, log=folder / f"grpc-{name}.log") as server,
        grpc.insecure_channel(f"{HOST}:{port}") as channel,
    ):
        server.wait_ready()
        # Both messages have their JSON as bytes in field 1, as this stock type does.
        call = channel.unary_stream(
            "/sglang.runtime.v1.SglangService/ChatComplete",
            BytesValue.SerializeToString,
            BytesValue.FromString,
        )

        def ask(**fields):
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, **fields}
            chunks = call(BytesValue(value=json.dumps(body).encode()), timeout=TIMEOUT_S)
            return json.loads(b"".join(chunk.value for chunk in chunks))

        yield server, ask


@pytest.fixture(scope="module")
def chat(model, folder):
    profile = ["--spectre-cost-profile", str(folder / "cost.json")]
    with listening("target", model, folder, *profile) as (_, ask):
        yield ask


def test_a_drafters_own_users_get_what_they_get_over_http(model, folder):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "temperature": 0}
    with listening("draft", model, folder) as (server, ask):
        url = f"{server.url}/v1/chat/completions"
        expected = requests.post(url, json=body, timeout=TIMEOUT_S).json()["choices"][0]
        assert ask(**body)["choices"][0]["message"]["content"] == expected["message"]["content"]
        assert "stop_token_ids" in ask(stop_token_ids=[10**8])["message"]


def test_a_prediction_is_read(chat):
    reply = chat(prediction={"type": "content", "content": " the" * 8}, logit_bias={"260": 100})
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 8


def test_a_misplaced_opt_out_and_a_bad_value_are_refused(chat):
    assert "belongs in custom_params" in chat(spectre=False)["message"]
    assert "stop_token_ids" in chat(stop_token_ids=[10**8])["message"]


def test_a_stricter_policy_holds(model, folder, link, pair):
    flags = [
        "--spectre-drafters",
        link,
        "--spectre-remote",
        "on-request",
        "--spectre-lookup",
        "off",
    ]
    flags += [
        "--spectre-verify-budget",
        "full",
        "--spectre-cost-profile",
        str(folder / "cost.json"),
    ]
    with listening("target", model, folder, *flags) as (server, ask):

        def sent(**fields):
            ask(**fields)
            status = requests.get(f"{server.url}/spectre", timeout=TIMEOUT_S).json()
            return status["drafters"][0]["up"], status["counters"]["prompt_tokens.sent"]

        eventually(lambda: sent()[0])
        assert sent() == (True, 0)
        eventually(lambda: sent(custom_params={"spectre": True})[1])

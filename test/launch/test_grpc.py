"""SGLang's own gRPC listener, `--grpc-port`, which stands beside its HTTP server."""

import json

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.srt.releases.targets import release_of
from support.served import TIMEOUT_S, role

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("grpc_port" in release_of().refused, reason="this SGLang has no listener"),
]


@pytest.fixture(scope="module")
def chat(model, folder):
    flags = [*role("target", f"zmq://{HOST}:{free_port()}"), *SMALL_POOL]
    flags += ["--grpc-port", str(port := free_port())]
    flags += ["--spectre-cost-profile", str(folder / "cost.json")]
    with (
        Server(model, flags, log=folder / "grpc.log") as server,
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

        yield ask


def test_a_prediction_is_read(chat):
    reply = chat(prediction={"type": "content", "content": " the" * 8}, logit_bias={"260": 100})
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 8


def test_a_misplaced_opt_out_and_a_bad_value_are_refused(chat):
    assert "belongs in custom_params" in chat(spectre=False)["message"]
    assert "stop_token_ids" in chat(stop_token_ids=[10**8])["message"]

"""One server with one flag of ours. It has no admin key, and sends its traces to a receiver."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST
from support.served import Served, eventually

NO_END = {"ignore_eos": True}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        self.spans += [span for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def receiver():
    server, receiver = grpc.server(ThreadPoolExecutor(2)), Receiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    yield receiver
    server.stop(0)


@pytest.fixture(scope="module")
def alone(model, folder, receiver):
    flags = ["--spectre-remote", "never", "--spectre-verify-budget", "full", *SMALL_POOL]
    flags += ["--spectre-cost-profile", str(folder / "cost.json")]
    flags += ["--enable-trace", "--otlp-traces-endpoint", f"{HOST}:{receiver.port}"]
    options = {"log": folder / "alone.log", "env": {"OMP_NUM_THREADS": "1"}}
    with Served(model, flags, admin_key=None, **options) as server:
        server.wait_ready()
        yield server


def twice(server, salt):
    return [server.generate("Hi", 24, {"cache_salt": salt}, **NO_END) for _ in range(2)]


def test_it_speculates_with_no_drafter(alone):
    first, second = twice(alone, "a")
    assert first["output_ids"] == second["output_ids"]
    assert second["meta_info"]["spectre"]["accepted_tokens"]["memory"] >= 16
    assert alone.status()["drafters"] == []


@pytest.mark.parametrize("change", [{"remote": "on-request"}, {"drafters": [f"zmq://{HOST}:1"]}])
def test_without_an_admin_key_nobody_can_redirect_prompts(alone, change):
    before = alone.status()["settings"]
    response = alone.post("/spectre", change)
    assert (response.status_code, "--admin-api-key" in response.text) == (403, True)
    alone.post("/set_internal_state", {"server_args": {f"spectre:{json.dumps(change)}": 1}})
    assert alone.status()["settings"] == before
    assert alone.post("/spectre", {"remote": "never"}).ok


def test_shadow_counts_what_the_same_request_then_gains(alone):
    with alone.settings(state="shadow"):
        alone.generate("Hi", 24, {"cache_salt": "b"}, **NO_END)
        with alone.counting() as risen:
            alone.generate("Hi", 24, {"cache_salt": "b"}, **NO_END)
    tokens = {k.partition(".")[2]: n for k, n in risen.items() if "shadow_tokens" in k and n}
    assert sum(tokens.values()) == risen["rounds.plain"] == 23
    account = twice(alone, "c")[1]["meta_info"]["spectre"]
    assert tokens == account["accepted_tokens"] | {"none": account["rounds"]}
    assert 0 < risen["shadow_seconds.speculative"] < risen["shadow_seconds.plain"]


def test_traces_have_the_stages_of_speculation(alone, receiver):
    trace = "5" * 32
    body = {"text": "Hi", "cache_salt": "d"}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 24, **NO_END}
    alone.post("/generate", body)
    headers = {"traceparent": f"00-{trace}-{'1' * 16}-01"}
    meta = alone.post("/generate", body, headers=headers).json()["meta_info"]

    def named(name):
        return [s for s in receiver.spans if (s.trace_id.hex(), s.name) == (trace, name)]

    drafted = meta["spectre"]["rounds"] - sum(meta["spectre"]["rounds_without_draft"].values())
    eventually(lambda: len(named("spec_verify")) == len(named("spec_draft")) == drafted)
    attributes = [pair for span in named("spec_verify") for pair in span.attributes]
    correct = sum(pair.value.int_value for pair in attributes if pair.key == "num_correct_drafts")
    assert correct == meta["spec_num_correct_drafts"] > 0
    for draft, verify in zip(named("spec_draft"), named("spec_verify"), strict=True):
        assert draft.start_time_unix_nano < verify.start_time_unix_nano < verify.end_time_unix_nano

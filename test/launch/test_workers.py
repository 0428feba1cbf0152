"""With `--tokenizer-worker-num`, each worker does all that a single HTTP process does."""

import contextlib
import json

import psutil
import pytest

from families.answers import CHAINS, assert_drafts_change_nothing
from support.served import ADMIN_KEY, eventually


def processes(server, title):
    found = []
    for process in psutil.Process(server.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith(f"sglang::{title}"):
                found.append(process)
    return found


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def events(response):
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith(b"data: {")]


@pytest.fixture(params=[0, 1])
def one_worker(request, pair):
    """Each server has only this worker to take connections."""
    with contextlib.ExitStack() as stack:
        for server in pair:
            for other in processes(server, "tokenizer_worker")[1 - request.param :][:1]:
                stack.enter_context(stopped(other))
        yield


def test_drafts_are_accepted_and_change_nothing(target, drafter):
    with target.settings(lookup="off"):
        assert_drafts_change_nothing(target, cases=range(2))
    assert target.metric("sglang_spec_draft_tokens_total") > 0
    assert drafter.metric("sglang_spec_state", state="on") == 1


@pytest.mark.usefixtures("one_worker")
class TestEachWorker:
    def test_settings_need_the_admin_key(self, pair):
        for server in pair:
            assert server.post("/spectre", {"state": "paused"}).status_code == 401
            assert server.admin("/spectre", {"state": "on"}).json()["settings"]["state"] == "on"

    def test_no_route_and_no_log_shows_the_admin_key(self, pair):
        for server in pair:
            paths = server.get("/openapi.json").json()["paths"]
            # The health checks say nothing, and take a second each.
            readable = (path for path in paths if "get" in paths[path] and "health" not in path)
            said = {path: server.get(path).text for path in readable}
            assert "--admin-api-key <redacted>" in said["/server_info"]
            assert [path for path, text in said.items() if ADMIN_KEY in text] == []
            assert ADMIN_KEY not in server.log.read_text()

    def test_a_bad_value_is_refused(self, pair):
        for server in pair:
            response = server.post("/generate", {"input_ids": [10**8]})
            assert (response.status_code, "input_ids" in response.text) == (400, True)

    def test_a_chat_stream_goes_token_by_token(self, target):
        body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "logprobs": True}
        body |= {"max_tokens": 24, "temperature": 0, "logit_bias": {"260": 100}}
        with target.settings(**CHAINS), target.counting() as risen:
            chunks = events(target.post("/v1/chat/completions", body, stream=True))
        logprobs = filter(None, (chunk["choices"][0].get("logprobs") for chunk in chunks))
        assert [len(entry["content"]) for entry in logprobs] == [1] * 24
        assert risen["draft_tokens.accepted"] > 0

    def test_a_judged_answer_says_so(self, target):
        body = {"prompt": "Hello", "max_tokens": 9, "temperature": 0, "ignore_eos": True}
        body["custom_params"] = {"spectre_parse": True, "spectre_parse_threshold": 0}

        def judged_tokens():
            return target.post("/v1/completions", body).json()["sglext"]["spectre_judged_tokens"]

        assert eventually(judged_tokens) == 8


@pytest.mark.parametrize("role", ["target", pytest.param("drafter", marks=pytest.mark.slow)])
def test_on_sigterm_an_idle_worker_does_not_cut_the_others_requests(request, role):
    """This ends the server, and so comes last."""
    server, params = request.getfixturevalue(role), {"max_new_tokens": 200, "ignore_eos": True}
    with stopped(*processes(server, "scheduler")):
        body = {"text": "Hello", "sampling_params": params, "stream": True}
        response = server.post("/generate", body, stream=True)
        server.terminate()
        eventually(lambda: len(processes(server, "tokenizer_worker")) == 1)
    assert server.status()["settings"]["state"] == ("paused" if role == "drafter" else "on")
    assert events(response)[-1]["meta_info"]["completion_tokens"] == 200
    eventually(lambda: not server.running)

"""What a client has kept back reaches no drafter, and what a log level hides reaches no file."""

import contextlib
import json
import pickle
import re
import sys

import openai
import pytest
import requests
from deploy.tools import daemon

from families.answers import CHAINS
from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, free_port
from support import bad_values
from support.bad_values import send_greedy as send
from support.served import ADMIN_KEY, TIMEOUT_S, Served, eventually, role

OFF = {"custom_params": {"spectre": False}}
PARSE = {"spectre_parse": True, "spectre_parse_threshold": 0}
SECRET = "xq7zv"  # no word, so that the tiny model's random answers cannot hold it
SALT, PREDICTION = "a-salt-that-no-file-may-show", f" the {SECRET} cat" * 9
NO_END = {"ignore_eos": True}


@pytest.fixture
def target(pair):
    """A request that is drafted from its own text would not be sent in any case."""
    with pair[0].settings(**CHAINS, lookup="off"):
        yield pair[0]


@contextlib.contextmanager
def kept_back(target):
    with target.counting() as risen:
        yield
    assert risen["fallbacks.opt_out"] > 0
    assert not risen["prompt_tokens.sent"]


def is_sent(target, ask):
    return target.repeat_until(lambda risen: risen["prompt_tokens.sent"], ask)


def test_what_comes_through_a_router_that_drops_opt_outs_stays_local(target, tmp_path):
    url = f"http://{HOST}:{(port := free_port())}"
    flags = f"--host={HOST}", f"--port={port}", f"--prometheus-port={free_port()}"
    command = sys.executable, "-m", "smg.launch_router", *flags, "--worker-urls", target.url
    body = {"text": "Hi", "model": target.model, "sampling_params": {"max_new_tokens": 8} | NO_END}

    def ask(address, **headers):
        with contextlib.suppress(requests.ConnectionError):
            return requests.post(
                f"{address}/generate", json=body, headers=headers, timeout=TIMEOUT_S
            )

    with daemon(*command, folder=tmp_path) as router, target.counting() as risen:
        router.until(lambda: ask(url), timeout_s=120)
        assert not ask(url, **{"X-Spectre": "false"}).json()["meta_info"]["spectre"]["remote"]
    assert not risen["prompt_tokens.sent"]
    assert "launch with --spectre-remote always" in target.log.read_text()
    is_sent(target, lambda: ask(target.url))


@pytest.mark.parametrize("streaming", [False, True], ids=("session", "streaming session"))
class TestSessions:
    @pytest.fixture
    def open_session(self, target, streaming):
        opened = []

        def open_one():
            fields = {"capacity_of_str_len": 1000, "streaming": streaming}
            session = {"id": target.post("/open_session", fields).json()}
            opened.append(session["id"])

            def turn(tokens, **custom):
                fields = {"session_params": session}
                answer = target.generate("Hi", tokens, fields, custom_params=custom, **NO_END)
                session["rid"] = answer["meta_info"]["id"]
                return answer["meta_info"]

            return turn

        yield open_one
        for name in opened:
            target.post("/close_session", {"session_id": name})

    def test_an_opt_out_lasts_even_if_its_turn_ends_with_its_prefill(self, target, open_session):
        turn, other = open_session(), open_session()
        with kept_back(target):
            first, *_ = turn(1, spectre=False), turn(1)
            assert turn(8)["prompt_tokens"] > first["prompt_tokens"]
            turn(8, spectre=True)
            assert turn(8, **PARSE)["spectre_judged_tokens"] == 0
        is_sent(target, lambda: other(8))

    def test_parse_goes_on_where_every_turn_has_asked_for_it(self, open_session):
        turn = open_session()
        turn(4, spectre=False, **PARSE)
        eventually(lambda: turn(4, **PARSE)["spectre_judged_tokens"])


@pytest.mark.parametrize("first", [{}, {"stream": True}, {"background": True}], ids=str)
def test_an_opt_out_lasts_for_the_responses_that_follow(target, first):
    """One client keeps one connection, and so the worker that has stored its responses."""
    responses = openai.OpenAI(base_url=f"{target.url}/v1", api_key="none").responses

    def turn(previous=None, **fields):
        asked = {"model": target.model, "input": "Hi", "max_output_tokens": 8, "temperature": 0}
        reply = responses.create(previous_response_id=previous, **asked, **fields)
        name = list(reply)[-1].response.id if fields.get("stream") else reply.id
        eventually(lambda: responses.retrieve(name).status not in ("queued", "in_progress"))
        return name

    with kept_back(target):
        second = turn(turn(extra_body=OFF, **first))
        turn(second, extra_body={"custom_params": {"spectre": True}})
    is_sent(target, lambda: turn(turn(**first)))


def test_it_lasts_after_a_response_that_was_stored_and_then_refused(target):
    responses = openai.OpenAI(base_url=f"{target.url}/v1", api_key="none").responses
    asked = {"model": target.model, "input": "Hi", "max_output_tokens": 8}
    with target.allowing_tracebacks():
        refused = responses.create(**asked, background=True, extra_body={"spectre": False}).id
        eventually(lambda: responses.retrieve(refused).status == "failed")
    with kept_back(target):
        responses.create(**asked, previous_response_id=refused)


@pytest.mark.parametrize("path", bad_values.BODIES)
def test_an_opt_out_holds_wherever_it_stands(target, path):
    for changes in (OFF, {"extra_body": OFF}, {"sampling_params.custom_params.spectre": False}):
        with kept_back(target):
            send(target, path, changes)
    for options in ({"params": {"spectre": "false"}}, {"headers": {"X-Spectre": "off"}}):
        with kept_back(target):
            send(target, path, {}, **options)


def test_it_holds_in_a_vertex_instance(target):
    with kept_back(target):
        send(target, "/vertex_generate", {"instances": [{"text": "Hi"}, {"text": "Ho", **OFF}]})


def test_in_a_batch_it_holds_for_every_sample_of_the_prompts_that_it_is_said_for(target):
    params = {"max_new_tokens": 6, "n": 2, **NO_END}
    batch = {"text": ["Hi", "Ho"], "sampling_params": [params, params]}
    with kept_back(target):
        send(target, "/generate", batch | OFF)
        nested = params | {"custom_params": {"extra_body": OFF}}
        send(target, "/generate", batch | {"sampling_params": [nested, nested]})
        send(target, "/v1/completions", {"prompt": ["Hi", "Ho"], "n": 2, **OFF})
    mixed = {"input_ids": [[500] * 300, [600] * 5], "sampling_params": [params | OFF, params]}
    _, risen = is_sent(target, lambda: send(target, "/generate", mixed))
    assert risen["prompt_tokens.sent"] < 300


@pytest.mark.slow
def test_the_servers_own_opt_out_holds_on_every_route(model, link, drafter, tmp_path):
    flags = [*role("target", link), *SMALL_POOL, "--preferred-sampling-params", json.dumps(OFF)]
    flags += ["--spectre-cost-profile", str(tmp_path / "cost.json")]
    with Served(model, flags, log=tmp_path / "target.log") as target:
        target.wait_ready()
        eventually(target.drafters_up)
        others = {
            "/generate": "sampling_params.",
            "/vertex_generate": "parameters.sampling_params.",
        }
        for path in bad_values.BODIES:
            field = others.get(path, "") + "custom_params"
            for changes in ({}, {field: {"a": 1}}, {field: {"spectre_prediction": "Hi"}}):
                with kept_back(target):
                    send(target, path, changes)
            is_sent(target, lambda p=path, f=field: send(target, p, {f: {"spectre": True}}))


@pytest.fixture
def one_connection():
    """To the one worker whose logging it sets."""
    with requests.Session() as session:
        session.headers["Authorization"] = f"Bearer {ADMIN_KEY}"

        def post(server, path, body):
            response = session.post(server.url + path, json=body, timeout=TIMEOUT_S)
            assert response.ok, response.text

        yield post


@pytest.mark.parametrize(("level", "form"), [(1, "text"), (1, "json"), (3, "text")])
@pytest.mark.parametrize("name", ["target", "drafter"])
def test_no_log_shows_a_salt_or_a_prediction_beside_a_hidden_prompt(
    request, one_connection, folder, tmp_path, name, level, form
):
    server = request.getfixturevalue(name)
    settings = {"log_requests": True, "log_requests_level": level, "log_requests_format": form}
    settings |= {"dump_requests_folder": str(tmp_path), "dump_requests_threshold": 1}
    one_connection(server, "/configure_logging", settings)
    start, custom = len(server.log.read_text()), {"spectre_prediction": PREDICTION}
    bodies = {
        "/v1/chat/completions": {"cache_salt": SALT, "extra_key": SALT, "custom_params": custom},
        "/generate": {"text": ["Hi", "Ho"], "cache_salt": [SALT] * 2, "custom_params": custom},
    }
    for path, changes in bodies.items():
        one_connection(server, path, bad_values.case(server, path, changes).body)
    off = {"log_requests": False, "dump_requests_folder": ""}
    one_connection(server, "/configure_logging", off)
    logged = server.log.read_text()[start:]
    assert "<redacted>" in logged
    assert SALT not in logged
    assert level > 1 or not any(sign in logged for sign in (SECRET, "prediction_ids"))

    def dumped():
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # it is still being written
            return [pickle.loads(file.read_bytes())["requests"] for file in tmp_path.glob("*.pkl")]

    (alias,) = {obj.cache_salt for dump in eventually(dumped) for obj, *_ in dump}
    assert re.fullmatch("<redacted>-[0-9a-f]{16}", alias)
    assert alias in logged
    if name == "target":
        exported = lambda: "".join(f.read_text() for f in (folder / "exports").iterdir())  # noqa: E731
        eventually(lambda: "<redacted>" in exported())
        assert not any(sign in exported() for sign in (SALT, SECRET, "prediction_ids"))

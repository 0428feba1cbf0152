"""The operator decides what leaves the target, and sees what each request got."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from families.answers import CHAINS
from sglang_spec import __version__
from support import bad_values
from support.served import eventually

NO_END = {"ignore_eos": True}
PARSE = {"spectre_parse": True, "spectre_parse_threshold": 0}


@pytest.fixture
def target(pair):
    with pair[0].settings(**CHAINS, lookup="off"):
        eventually(pair[0].drafters_up)
        yield pair[0]


@contextlib.contextmanager
def nothing_leaves(target):
    with target.counting() as risen:
        yield risen
    assert not risen["prompt_tokens.sent"]


def is_sent(target, ask):
    return target.repeat_until(lambda risen: risen["prompt_tokens.sent"], ask)[0]


def send(target, path, changes=None, **headers):
    named = {f"X-{name}".replace("_", "-"): value for name, value in headers.items()}
    bad_values.send_greedy(target, path, changes or {}, headers=named)


def ask(target, tokens=12, fields=None, prompt="Hi", **custom):
    return target.generate(prompt, tokens, fields, custom_params=custom, **NO_END)["meta_info"]


YES = {"custom_params": {"spectre": True}}


@pytest.mark.parametrize("path", bad_values.BODIES)
def test_the_strictest_of_server_header_and_body_holds_on_every_route(target, path):
    with nothing_leaves(target) as risen:
        send(target, path, YES, Spectre="local")
        send(target, path, {"custom_params": {"spectre": "local"}}, Spectre="true")
        with target.settings(remote="never"):
            send(target, path, YES, Spectre="true")
        with target.settings(remote="on-request"):
            send(target, path)
    assert risen["fallbacks.local"] > 0 == risen["fallbacks.opt_out"]
    with target.settings(remote="on-request"):
        is_sent(target, lambda: send(target, path, YES))
        is_sent(target, lambda: send(target, path, Spectre="true", Spectre_Salt="a"))


def test_it_holds_in_shadow_and_for_parse(target):
    with nothing_leaves(target):
        assert ask(target, spectre="local", **PARSE)["spectre_parse"]["outcome"] == "local"
        send(target, "/generate", {"custom_params": PARSE}, Spectre="false")
        for remote in ("on-request", "never"):
            with target.settings(remote=remote):
                assert not ask(target, spectre=False, **PARSE)["spectre_judged_tokens"]
                with target.settings(state="shadow"):
                    ask(target)


def test_a_yes_does_not_send_the_earlier_responses_that_had_none(target):
    responses = openai.OpenAI(base_url=f"{target.url}/v1", api_key="none").responses

    def turn(previous=None, **fields):
        asked = {"model": target.model, "input": "Hi", "max_output_tokens": 8}
        return responses.create(previous_response_id=previous, **asked, **fields).id

    with target.settings(remote="on-request"):
        with nothing_leaves(target):
            turn(turn(), extra_body=YES)
        is_sent(target, lambda: turn(turn(extra_body=YES), extra_body=YES))


@contextlib.contextmanager
def a_long_request(target, rid):
    """Yields what will be its `meta_info`."""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, target, 1900, {"rid": rid})
        try:
            yield answer
        finally:
            target.admin("/abort_request", {"rid": rid})


def holders(target):
    return [link["address"] for link in target.status()["drafters"] if link["requests"]]


def test_a_stricter_policy_takes_running_requests_back(target, drafter):
    with a_long_request(target, "taken back") as answer:
        eventually(lambda: holders(target))
        with target.settings(remote="never"):
            assert not holders(target)
            assert target.status()["estimates"]["drafter_addresses"] == 0  # so no alert misses them
        with nothing_leaves(target) as _, target.counting() as risen:  # though it is loose again
            before = target.status()["counters"]["fallbacks.local"]
            eventually(lambda: target.status()["counters"]["fallbacks.local"] > before + 5)
        assert not risen["source_tokens.remote.accepted"] + risen["source_tokens.remote.rejected"]
        eventually(lambda: not any(peer["requests"] for peer in drafter.status()["targets"]))
    assert answer.result()["spectre"]["remote"] is False
    assert "remote changed from 'always' to 'never'" in target.log.read_text()


def test_requests_move_to_a_new_list_of_drafters(target, drafter, link, other_link):
    with a_long_request(target, "moved") as answer:
        assert eventually(lambda: holders(target)) == [link]
        with target.settings(drafters=[link, other_link]):
            eventually(lambda: target.drafters_up() == 2)
            assert holders(target) == [link]
            target.admin("/spectre", {"drafters": [other_link]})
            eventually(lambda: holders(target) == [other_link])
            eventually(lambda: len(drafter.status()["targets"]) == 1)
            target.admin("/spectre", {"drafters": []})
            eventually(lambda: not drafter.status()["targets"])
            target.admin("/abort_request", {"rid": "moved"})
            assert answer.result()["spectre"]["drafter"] == other_link


def recalled(target, ask_once):
    with target.counting() as risen:
        ask_once()
    return risen["source_tokens.memory.accepted"] + risen["source_tokens.memory.rejected"] > 0


@pytest.mark.parametrize("path", bad_values.BODIES)
def test_every_route_takes_a_salt_from_the_header_or_the_body(target, path):
    own = {"cache_salt": f"body {path}"}

    def recalls(changes, **headers):
        return recalled(target, lambda: send(target, path, changes, **headers))

    with target.settings(remote="never"):
        assert [recalls({}), recalls({}), recalls(own), recalls(own)] == [False] * 3 + [True]
        assert [recalls({}, Spectre_Salt=path) for _ in range(2)] == [False, True]
        assert not recalls(own, Spectre_Salt=path)


def test_a_local_answer_is_no_draft_for_a_request_that_a_drafter_follows(target):
    def recalls(**custom):
        return recalled(target, lambda: ask(target, fields={"cache_salt": "mixed"}, **custom))

    assert [recalls(spectre="local"), recalls(spectre="local"), recalls()] == [False, True, False]


def test_each_answer_says_why_it_was_slow(target, drafter):
    def reasons(**custom):
        account = ask(target, **custom)["spectre"]
        assert (account["rounds"], account["drafter"], account["accepted_tokens"]) == (11, None, {})
        return account["rounds_without_draft"], target.status()["limit"]["cause"]

    with target.settings(mode="auto"):  # each change of a setting starts `limit` afresh
        assert reasons(spectre=False) == ({"opt_out": 11}, "opt_out")
    assert reasons(spectre="local") == ({"local": 11}, "local")
    with drafter.settings(state="paused"):
        eventually(lambda: target.status()["drafters"][0]["state"] == "paused")
        assert reasons() == ({"drafter_paused": 11}, "paused")
    with target.settings(drafters="zmq://127.0.0.1:" + str(target.port)):
        assert reasons() == ({"no_drafter": 11}, "no_drafter")


def test_the_account_agrees_with_sglangs_own_counts(target, link):
    meta, risen = target.repeat_until(
        lambda risen: risen["draft_tokens.accepted"], lambda: ask(target, 40)
    )
    account = meta["spectre"]
    assert (account["drafter"], account["rounds"]) == (link, meta["spec_verify_ct"])
    assert account["accepted_tokens"] == {"remote": meta["spec_num_correct_drafts"]}
    assert 0 < account["wait_seconds"] <= risen["round_seconds.wait"] + 1e-6


def test_openai_clients_get_an_account_for_each_choice(target):
    body = {"prompt": ["Hi", "Ho"], "max_tokens": 4, "custom_params": {"spectre": False}, **NO_END}
    accounts = target.post("/v1/completions", body).json()["sglext"]["spectre"]
    assert [account["rounds_without_draft"] for account in accounts] == [{"opt_out": 3}] * 2
    lines = target.post("/v1/completions", body | {"stream": True}).text.split("data: ")
    chunks = [json.loads(line) for line in lines if line.startswith("{")]
    assert [chunk["sglext"]["spectre"] for chunk in chunks if chunk.get("sglext")] == accounts


def test_each_role_shows_its_own_version_and_its_peers(target, drafter, link):
    assert target.status()["drafters"][0]["version"] == __version__
    assert {peer["version"] for peer in drafter.status()["targets"]} == {__version__}
    for server in (target, drafter):
        eventually(lambda s=server: s.metric("sglang_spec_build_info", version=__version__) == 2)
    assert target.metric("sglang_spec_build_info", peer=link) == 1

import asyncio
import dataclasses
import itertools
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from sglang_spec.config.consent import WORDS, stays_local
from sglang_spec.config.options import Options
from sglang_spec.srt.http import salts
from sglang_spec.srt.http.custom_params import normalize
from sglang_spec.srt.http.opt_outs import doubts_about, follow_responses, words_around
from sglang_spec.srt.options import attach
from sglang_spec.srt.sessions import inherit_opt_out


def request_with(*headers):
    raw = [(name.lower().encode(), value.encode()) for name, value in headers]
    return Request({"type": "http", "headers": raw, "query_string": b""})


def normalized(params=None, body=None, defaults=None, headers=()):
    params = dict(params or {})
    normalize(params, body or {}, defaults or {}, words_around(request_with(*headers), body or {}))
    return params.get("custom_params")


@pytest.mark.parametrize(
    ("values", "meant"), [((False, 0, "false", "off"), False), ((True, 1, "true", "on"), True)]
)
def test_the_scheduler_gets_a_bool_wherever_it_was_said(values, meant):
    for value in values:
        said = {"custom_params": {"spectre": value}}
        places = {"params": said}, {"body": said}, {"body": {"options": said}}, {"defaults": said}
        for place in places:
            assert normalized(**place)["spectre"] is meant


def test_an_opt_out_is_not_lost_to_a_default_or_a_null():
    body, on = {"custom_params": {"spectre": False}}, {"custom_params": {"spectre": True}}
    assert normalized(body=body, defaults=on) == {"spectre": False}
    assert normalized({"custom_params": None}, body) == {"spectre": False}


OFF = {"custom_params": {"spectre": False}}


@pytest.mark.parametrize(
    "params",
    [{}, *({"custom_params": c} for c in (None, {}, {"a": 1}, {"spectre": None}))],
    ids=str,
)
def test_the_servers_opt_out_holds_unless_a_request_says_otherwise(params):
    assert normalized(params, params, OFF)["spectre"] is False
    assert normalized(params, {"custom_params": {"spectre": True}}, OFF)["spectre"] is True


def test_the_servers_wish_for_parse_does_not_outdo_a_clients_opt_out():
    parse = {"custom_params": {"spectre_parse": True}}
    assert normalized(body=OFF, defaults=parse) == normalized(OFF, {}, parse) == {"spectre": False}


@pytest.mark.parametrize(
    "body",
    [
        {"extra_body": OFF},
        {"extra_body": {"spectre": "no"}},
        {"extra_body": {"custom_params": {"spectre_off": True}}},
        {"sampling_params": OFF},
        {"sampling_params": [OFF]},
        {"instances": [{"text": "a"}, {"text": "b", "sampling_params": OFF}]},
        {"custom_params": OFF},
        {"customParams": {"Spectre": False}},
        {"custom_params.spectre": False},
        {"disable_spectre": True},
        {"metadata": {"spectre": "false"}},
        {"chat_template_kwargs": {"spectre": False}},
        {"input": [{"role": "user", "content": [{"type": "input_text", "text": "a", **OFF}]}]},
    ],
    ids=str,
)
def test_an_opt_out_holds_wherever_it_stands_and_whatever_else_is_said(body):
    assert normalized({"custom_params": {"spectre": True}}, body)["spectre"] is False


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": '{"custom_params": {"spectre": false}}'}]},
        {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": OFF}]}]},
        {"messages": [{"tool_calls": [{"function": {"arguments": OFF}}]}]},
        {"tools": [{"function": {"parameters": {"properties": {"spectre": False}}}}]},
        *({name: {"schema": {"default": OFF}}} for name in ("response_format", "text", "format")),
        {"extra_body": {"custom_params": {"spectre": True, "spectre_parse": False}}},
        {"input_ids": [[1, 2], [3]], "stop": ["spectre"], "user": "spectre"},
    ],
    ids=str,
)
def test_a_clients_own_text_and_schemas_say_nothing(body):
    assert normalized(body=body) is None


def test_other_keys_stay_as_they_are():
    custom = {"token_ids": [[1]], "spectre_parse": "audit"}
    assert normalized({"custom_params": {**custom, "spectre": None}}) == custom
    assert normalized(body={"custom_params": {"thinking_budget": 1}}) is None


def test_a_route_that_must_answer_exactly_is_not_overruled():
    exact, body = {"spectre_parse": False}, {"custom_params": {"spectre_parse": True}}
    assert normalized({"custom_params": exact}, body) == exact


@pytest.mark.parametrize(
    ("body", "named"),
    [
        *(({"custom_params": {"spectre": v}}, "spectre") for v in ("no", "", 2, [False])),
        ({"custom_params": {"spectre_off": True}}, "spectre_off"),
        ({"custom_params": {"Spectre": False}}, "Spectre"),
        ({"custom_params": {"spectre_parse_threshold": 2}}, "spectre_parse_threshold"),
        ({"custom_params": '{"spectre": false}'}, "custom_params"),
        ({"spectre": False}, "spectre"),
        ({"options": {"spectre": False}}, "spectre"),
    ],
    ids=str,
)
def test_what_we_do_not_know_is_refused(body, named):
    with pytest.raises(ValueError, match=named):
        normalized(body=body)


@pytest.mark.parametrize(("header", "own"), list(itertools.product(WORDS, WORDS)))
@pytest.mark.parametrize("name", ["X-Spectre", "X-Request-Id-Spectre"])
def test_of_header_and_body_the_stricter_holds(name, header, own):
    headers = [] if header is None else [(name, str(header))]
    custom = normalized(body={"custom_params": {"spectre": own}}, headers=headers) or {}
    expected = next((word for word in (False, "local", True) if word in (header, own)), None)
    assert custom.get("spectre") == expected


@pytest.mark.parametrize("values", [["true", "local"], ["local", "true"], ["true, LOCAL "]])
def test_a_clients_header_does_not_hide_a_proxys(values):
    assert normalized(headers=[("X-Spectre", value) for value in values]) == {"spectre": "local"}


def test_a_router_is_doubted_until_the_operator_has_given_a_policy():
    routed = request_with(("Accept", "*/*"), ("X-Request-Id-Spectre", "true"))
    target = Options(role="target", has_admin=True)
    assert doubts_about(routed, target) == {"local"}
    assert not doubts_about(routed, dataclasses.replace(target, trusts_routers=True))
    for client in (
        [("Accept", "*/*"), ("User-Agent", "curl")],
        [("Accept-Encoding", "identity")],
        [],
    ):
        assert not doubts_about(request_with(*client), target)
    assert not doubts_about(None, target)


def test_a_response_that_came_through_a_router_stays_local_when_it_is_continued_without_one():
    attach(server_args := SimpleNamespace(), Options(role="target", has_admin=True))
    manager = SimpleNamespace(preferred_sampling_params=None, server_args=server_args)
    serving = SimpleNamespace(enable_response_store=True, tokenizer_manager=manager)

    async def words(_serving, _body, request):
        return words_around(request, {})

    def ask(name, earlier, *headers):
        body = SimpleNamespace(request_id=name, previous_response_id=earlier, store=True)
        return asyncio.run(follow_responses(words, serving, body, request_with(*headers)))

    ask("routed", None, ("Accept", "*/*"))
    ask("direct", None)
    assert "local" in ask("after routed", "routed")
    assert "local" not in ask("after direct", "direct")


def test_a_header_that_means_nothing_is_refused():
    with pytest.raises(ValueError, match="X-Spectre"):
        normalized(headers=[("X-Spectre", "no thanks")])


@pytest.mark.parametrize("header", ["false", "local"])
@pytest.mark.parametrize("own", [False, None, True])
def test_no_body_wins_parse_back_from_a_header(header, own):
    body = {"custom_params": {"spectre": own, "spectre_parse": True}}
    custom = normalized(body=body, headers=[("X-Spectre", header)])
    assert stays_local(custom["spectre"], "always") or not custom["spectre_parse"]


def test_a_misplaced_local_holds_and_a_misplaced_yes_is_no_consent():
    assert normalized(body={"metadata": {"spectre": "local"}}) == {"spectre": "local"}
    assert normalized(body={"metadata": {"spectre": True}}) is None


@pytest.mark.parametrize("policy", ["always", "on-request"])
@pytest.mark.parametrize("parse", [False, True])
def test_no_turn_of_a_session_lets_out_the_text_of_one_that_stayed(policy, parse):
    def leaves(custom):
        wants_drafter = custom["spectre"] is not False or custom["spectre_parse"]
        return wants_drafter and not stays_local(custom["spectre"], policy)

    for words in itertools.product(WORDS, repeat=3):
        session, may_leave = SimpleNamespace(), True
        for place, word in enumerate(words):
            params = SimpleNamespace(
                custom_params={"spectre": word, "spectre_parse": parse or place > 0}
            )
            may_leave = may_leave and leaves(params.custom_params)
            inherit_opt_out(lambda *_: None, session, SimpleNamespace(sampling_params=params))
            assert may_leave or not leaves(params.custom_params), words


def salt_of(headers=(), body=None):
    obj = SimpleNamespace(cache_salt=None)
    salts.settle(obj, request_with(*(("X-Spectre-Salt", salt) for salt in headers)), body or {})
    return obj.cache_salt


def test_a_salt_that_has_passed_a_router_is_the_same_salt_and_no_opt_out():
    header, obj = ("X-Request-Id-Spectre-Salt", "alice"), SimpleNamespace(cache_salt=None)
    salts.settle(obj, request_with(header), {})
    assert (obj.cache_salt, normalized(headers=[header])) == (salt_of(["alice"]), None)


def test_a_bodys_salt_only_narrows_the_headers():
    alice = salt_of(["alice"])
    others = [salt_of(["bob"], {"cache_salt": own}) for own in (None, "alice", alice)]
    others += [salt_of([], {"cache_salt": own}) for own in (None, "alice", alice)]
    others += [salt_of(["alice", "bob"]), salt_of(["alice"], {"cache_salt": "x"})]
    assert len({alice, *others}) == 1 + len(others)
    assert alice == salt_of(["alice"], {"cache_salt": ""})
    assert salt_of([], {"options": {"cache_salt": "x"}}) == "x"

import pytest

from sglang_spec.srt.http.custom_params import normalize, opts_out


def normalized(params=None, body=None, defaults=None):
    params = dict(params or {})
    normalize(params, body or {}, defaults or {}, opts_out(body or {}))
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

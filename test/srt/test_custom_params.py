import pytest

from sglang_spec.srt.http.custom_params import normalize


def normalized(params=None, body=None, defaults=None):
    params = dict(params or {})
    normalize(params, body or {}, defaults or {})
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

"""Drafts from earlier answers, from a client's prediction and from a grammar."""

import json

import pytest

from support.served import MEDIUM, NO_END

PROMPT = "<|im_start|>user\nWhy is the sea salty?<|im_end|>\n<|im_start|>assistant\n"
TOKENS = 36
FIELDS = ("name_of_the_city", "country_that_it_lies_in", "language_spoken_there")
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 12} for name in FIELDS},
    "required": FIELDS,
}


@pytest.fixture(params=["target", "tight_target"])
def server(request):
    """It verifies whatever it has, so that no count depends on how busy the machine is."""
    target = request.getfixturevalue(request.param)
    with target.settings(verify_budget="full", lookup="off", mode="parallel"):
        target.flush()
        yield target


@pytest.fixture(scope="module")
def expected(trio):
    return trio[2].generate(PROMPT, TOKENS, **NO_END)


def ask(server, source, salt=None, prompt=PROMPT, tokens=TOKENS, **params):
    """The answer, and the source's accepted and rejected tokens."""
    with server.counting() as counters:
        answer = server.generate(prompt, tokens, {"cache_salt": salt}, **NO_END | params)
    return answer, *(
        counters.get(f"source_tokens.{source}.{outcome}", 0) for outcome in ("accepted", "rejected")
    )


def recalled(server, salt=None, **params):
    return sum(ask(server, "memory", salt, tokens=6, **params)[1:])


def test_an_answer_is_drafted_whole_from_the_same_salts_last_one(server, expected):
    assert ask(server, "memory", "alice")[1:] == (0, 0)
    answer, accepted, _ = ask(server, "memory", "alice")
    assert answer["output_ids"] == expected["output_ids"]
    assert accepted >= 24
    assert answer["meta_info"]["spec_verify_ct"] <= 6


def test_memory_keeps_salts_apart_and_leaves_out_who_opts_out(target):
    opting_out = {"custom_params": {"spectre": False}}
    with target.settings(verify_budget="full"):
        target.flush()
        assert [bool(recalled(target, salt)) for salt in ("a", "b", None, None, "a")] == [
            *(False, False, False, False, True)
        ]
        assert not recalled(target, "a", **opting_out)
        assert not recalled(target, "c", **opting_out) + recalled(target, "c")
        with target.settings(memory="shared"):
            assert [bool(recalled(target, salt)) for salt in (None, "d", None)] == [
                *(False, False, True)
            ]


def test_a_flush_and_turning_it_off_each_empty_memory_and_new_weights_do_not(target):
    def turn_off():
        with target.settings(memory="off"):
            pass

    with target.settings(verify_budget="full"):
        recalled(target, "a")
        with target.asleep(weights=MEDIUM):
            pass
        for empty in (target.flush, turn_off):
            assert recalled(target, "a")
            empty()
            assert not recalled(target, "a")


def test_a_prediction_is_followed_past_an_edit_and_changes_nothing(server, expected):
    words = expected["text"].split(" ")
    edited = " ".join([*words[:8], "purple", "elephants", *words[9:]])
    custom = {"custom_params": {"spectre_prediction": edited}}
    answer, accepted, rejected = ask(server, "prediction", **custom)
    assert answer["output_ids"] == expected["output_ids"]
    assert accepted >= 22
    assert rejected > 0


def test_what_a_grammar_forces_is_drafted(server, plain):
    shape = {"json_schema": json.dumps(SCHEMA), "logit_bias": None, "tokens": 64}
    prompt = PROMPT.replace("Why is the sea salty?", "Describe Paris in JSON.")
    answer, accepted, rejected = ask(server, "grammar", prompt=prompt, **shape)
    assert answer["output_ids"] == plain.generate(prompt, **shape)["output_ids"]
    assert accepted > max(rejected, len(answer["output_ids"]) / 3)

"""Pausing, shadowing and resuming, with no restart."""

import pytest

from support.served import ADMIN_KEY, eventually

PROMPT = "<|im_start|>user\nWrite a Python function that adds.<|im_end|>\n<|im_start|>assistant\n"


def test_only_the_admin_may_switch(target, drafter):
    for server in (target, drafter):
        assert server.post("/spectre", {"state": "paused"}).status_code in (401, 403)
        assert server.status()["settings"]["state"] == "on"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"state": "off"}, "on|paused|shadow"),
        ({"mode": "parallel", "colour": 1}, "colour"),
        ([], "object"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(target, body, cause):
    before = target.status()["settings"]
    response = target.post("/spectre", body, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert target.status()["settings"] == before


def test_pausing_either_role_stops_the_drafts_and_resuming_brings_them_back(target, drafter):
    def ask():
        with target.counting() as counters:
            return target.generate(PROMPT)["text"], counters

    def drafters_state():
        return target.status()["drafters"][0]["state"]

    # Left to choose, a target does not ask a drafter that a busy CPU has made slow.
    with target.settings(lookup="off", verify_budget="full", num_steps=3):
        for server in (target, drafter):
            with server.settings(state="paused"):
                eventually(lambda s=server: s.metric("sglang_spec_state", state="paused") == 1)
                eventually(lambda s=server: s is target or drafters_state() == "paused")
                paused_text, counters = ask()
            assert counters["rounds.plain"] == 31
            assert counters["fallbacks.drafter_busy"] == 0
            target.repeat_until(
                lambda risen: risen["draft_tokens.accepted"], lambda: ask()[0], paused_text
            )


def test_shadow_verifies_no_draft_but_tells_the_gain(target):
    with target.settings(state="paused"):
        target.generate(PROMPT, 60, ignore_eos=True)
    idle = target.status()["estimates"]["speedup"]
    with target.settings(state="shadow", verify_budget="full"), target.counting() as counters:
        target.generate("one, two, three, " * 8, 60, ignore_eos=True)
    assert counters["fallbacks.shadow"] == counters["rounds.plain"] == 59
    assert target.status()["estimates"]["speedup"] > idle + 0.1


def test_the_metrics_that_the_readme_names_are_on_sglangs_own_page(target):
    target.generate(PROMPT)
    counters = target.status()["counters"]
    accepted = counters["draft_tokens.accepted"]
    eventually(
        lambda: target.metric("sglang_spec_draft_tokens_total", outcome="accepted") == accepted
    )
    assert target.metric("sglang_spec_rounds_total") > 0
    assert target.metric("sglang_spec_drafter_up") == 1
    assert "sglang-spec: drafters up:" in target.log.read_text()

"""Either server may be missing, frozen, foreign or gone, and the other loses nothing."""

import json
import signal

import pytest

from families.answers import CHAINS
from support.served import eventually, role

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
TOKENS = 60
# GPT-2 has one token for a number that SmolLM2 writes digit by digit.
COUNTING = "The years were 1990, 1991, 1992, 1993,"


@pytest.fixture
def expected(plain):
    return plain.generate(PROMPT, TOKENS, ignore_eos=True)["output_ids"]


def answer_through(target, drafter, mishap):
    params = {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    body = {"text": PROMPT, "sampling_params": params, "stream": True}
    lines = target.post("/generate", body, stream=True).iter_lines()
    eventually(lambda: drafter.status()["kv_tokens"])
    mishap()
    return (json.loads(line[6:])["output_ids"] for line in lines if line.startswith(b"data: {"))


def assert_speculates(target):
    eventually(target.drafters_up)
    with target.settings(lookup="off"):
        eventually(lambda: target.generate(PROMPT)["meta_info"]["spec_num_correct_drafts"])


def test_a_frozen_drafter_is_not_waited_for(target, drafter, expected):
    """In this mode every round would wait. The breaker skips 1, 4, 16 and then 64 of them."""
    accepted = lambda: target.status()["counters"].get("draft_tokens.accepted", 0)  # noqa: E731
    before = accepted()

    def freeze():
        eventually(lambda: accepted() > before)  # until then the target waits for nothing
        drafter.send_signal(signal.SIGSTOP)

    try:
        with target.settings(mode="ordinary", lookup="off"):
            answer = answer_through(target, drafter, freeze)
            with target.counting() as counted:
                *_, ids = answer
    finally:
        drafter.send_signal(signal.SIGCONT)
    assert ids == expected
    assert counted.get("missed_deadlines", 0) <= 4
    assert counted.get("rounds.ordinary", 0) <= 5  # one may have been under way
    assert_speculates(target)
    drafter.assert_nothing_leaked()


def test_the_leases_of_a_silent_target_run_out(target, drafter, expected):
    try:
        answer = answer_through(target, drafter, lambda: target.send_signal(signal.SIGSTOP))
        drafter.assert_nothing_leaked()
    finally:
        target.send_signal(signal.SIGCONT)
    assert list(answer)[-1] == expected
    assert_speculates(target)


def test_secrets_appear_in_no_log_or_server_info(tight_target, tight_drafter, token_file):
    assert_speculates(tight_target)  # so both have had the prompt
    for server in (tight_target, tight_drafter):
        shown = (
            server.log.read_text() + server.get("/server_info").text + json.dumps(server.status())
        )
        assert token_file.read_text().strip() not in shown
        assert "sky blue" not in shown


def test_a_drafter_may_die_and_return_and_one_with_another_tokenizer_stands_in(
    tight_target, tight_drafter, plain, expected, launch, links, token_file
):
    """One test, so that the two launches share their minute."""
    *_, ids = answer_through(tight_target, tight_drafter, tight_drafter.stop)
    assert ids == expected

    flags = [*role("draft", links.stranger), "--spectre-token-file", str(token_file)]
    stranger = launch("stranger", "openai-community/gpt2", flags, 0, as_gpu=True)
    tight_drafter.start()
    stranger.wait_ready()
    tight_drafter.wait_ready()
    eventually(lambda: tight_target.drafters_up() == 2)
    assert {d["model"]: d["translated"] for d in tight_target.status()["drafters"]} == {
        tight_drafter.model: False,
        stranger.model: True,
    }
    assert [target["translated"] for target in stranger.status()["targets"]] == [True]
    fixed = CHAINS | {"lookup": "off", "num_steps": 3}
    with tight_drafter.settings(state="paused"), tight_target.settings(**fixed):
        for params in {}, {"temperature": 0.7, "sampling_seed": 5}:
            tight_target.repeat_until(
                lambda risen: risen["source_tokens.remote.accepted"],
                lambda p=params: tight_target.generate(COUNTING, 24, **p)["output_ids"],
                plain.generate(COUNTING, 24, **params)["output_ids"],
            )
        with tight_target.settings(mode="parallel", verify_budget="auto"):
            assert tight_target.generate(PROMPT, TOKENS, ignore_eos=True)["output_ids"] == expected
    assert stranger.generate("Hello, my name is", 4)["text"]
    stranger.assert_nothing_leaked()
    stranger.stop()

    assert_speculates(tight_target)
    tight_target.assert_nothing_leaked()

"""Single features of a request, at the edges that random requests seldom reach."""

import itertools
import json
import os
import subprocess
import sys

import pytest
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

from families.answers import CHAINS
from support import surface
from support.served import at_once

COUNTING = "one, two, three, four, five, six, seven, eight, nine, ten, one, two, three,"
STORY = "<|im_start|>user\nTell me a story about a fox.<|im_end|>\n<|im_start|>assistant\n"


def same(answers):
    """Holds that they agree, and returns the first."""
    kept = [
        (
            a["text"],
            a["output_ids"],
            a["meta_info"]["finish_reason"],
            a["meta_info"]["completion_tokens"],
        )
        for a in answers
    ]
    assert all(other == kept[0] for other in kept)
    return answers[0]


@pytest.mark.parametrize(
    "params",
    [
        {"stop": "ix, se"},
        {"stop": ["eight", "six"]},
        {"stop": "six", "stop_token_ids": [4475]},
        {"stop": "eight", "max_new_tokens": 9},
        {"stop": "five", "min_new_tokens": 7},
        *({"max_new_tokens": n} for n in (0, 1, 2, 5)),
    ],
    ids=str,
)
def test_an_end_inside_an_accepted_block_is_where_plain_decoding_ends(target, plain, params):
    with target.settings(verify_budget="full"):
        answer = same([server.generate(COUNTING, **params) for server in (target, plain)])
    meta = answer["meta_info"]
    assert meta["completion_tokens"] < 3 or meta["spec_accept_length"] > 1


@pytest.mark.parametrize(
    "fields",
    [{}, {"logprob_start_len": 0}, {"top_logprobs_num": 2, "token_ids_logprob": [28]}],
    ids=str,
)
def test_a_request_for_no_tokens_has_the_logprobs_of_plain_decoding(target, plain, fields):
    body = {"text": COUNTING, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    ours, theirs = (
        surface.answer(s, surface.Case("/generate", body | fields)) for s in (target, plain)
    )
    assert ours[0]["output_token_logprobs"] == []
    assert ours == theirs


def test_an_answer_runs_to_the_end_of_the_context_window(target, plain):
    window = plain.get("/server_info").json()["context_length"]
    prompt = ([582, 28, 827, 28, 1296, 28] * 500)[: window - 20]
    ask = lambda server: server.generate(prompt, None, ignore_eos=True)  # noqa: E731
    with target.settings(verify_budget="full"):
        meta = same(at_once(ask, (target, plain)))["meta_info"]
    assert meta["finish_reason"]["type"] == "length"
    assert meta["spec_accept_length"] > 2


@pytest.mark.parametrize("script", surface.SCRIPTS, ids=("call", "two calls", "reasoning"))
def test_streaming_parsers_lose_nothing_of_a_block(target, plain, script):
    case = surface.scripted_chat(script, stream=True)
    with target.settings(verify_budget="full"), target.counting() as counters:
        answer = surface.answer(target, case)
    assert counters["draft_tokens.accepted"] > 5
    assert answer == surface.answer(plain, case)
    message = answer[0]["delta"]
    assert ("three" in message.get("reasoning_content", "")) == ("<think>" in script)
    calls = [json.loads(c["function"]["arguments"]) for c in message.get("tool_calls", {}).values()]
    assert calls == [{"city": "Paris", "size": 20}] * script.count("<tool_call>")


def test_all_penalties_together_give_the_same_logprobs(target, plain):
    params = {"frequency_penalty": 0.3, "presence_penalty": 0.1, "repetition_penalty": 1.1}
    answers = (
        s.generate(COUNTING, 16, {"return_logprob": True}, **params) for s in (target, plain)
    )
    ours, theirs = (answer["meta_info"]["output_token_logprobs"] for answer in answers)
    assert ours == theirs


def test_a_seed_gives_one_text_in_every_mode_and_batch(target, plain):
    params = {"temperature": 0.8, "top_p": 0.95, "sampling_seed": 7, "ignore_eos": True}
    answers = [plain.generate(STORY, **params)]
    for mode in ("ordinary", "parallel"):
        with target.settings(mode=mode, lookup="off"):
            answers.append(target.generate(STORY, **params))
    company = [params, {"temperature": 0}, {"temperature": 1.5, "top_k": 5}, {"min_p": 0.1}]
    answers.append(at_once(lambda own: target.generate(STORY, **own), company)[0])
    same(answers)
    assert target.generate(STORY, **params | {"sampling_seed": 8})["text"] != answers[0]["text"]


def test_the_drafter_shares_the_noise_even_if_it_reads_only_part_of_the_prompt(target, plain):
    """At this temperature two independent draws would hardly ever agree."""
    prompt = "<|im_start|>user\n" + " ".join(surface.PROMPTS[:4] * 8) + "<|im_end|>\n" + STORY
    params = {"temperature": 5, "top_k": 50, "sampling_seed": 1, "ignore_eos": True}
    expected = plain.generate(prompt, 60, **params)
    with target.settings(**CHAINS, prompt_keep=0.1, lookup="off", num_steps=1):
        answer, counters = target.repeat_until(
            lambda risen: risen["draft_tokens.accepted"] + risen["draft_tokens.rejected"] >= 20,
            lambda: same([target.generate(prompt, 60, **params), expected]),
        )
    assert counters["prompt_tokens.skipped"] > 0
    assert answer["meta_info"]["spec_accept_rate"] > 0.25


@pytest.mark.parametrize(
    ("reason", "params", "fields"),
    [
        ("opt_out", {"spectre": False}, {}),
        (
            "logit_processor",
            {"token_ids": [2531]},
            {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()},
        ),
    ],
)
def test_what_cannot_be_sped_up_decodes_plainly_and_is_counted(
    target, plain, reason, params, fields
):
    with target.settings(verify_budget="full"), target.counting() as counters:
        same([s.generate(COUNTING, 8, fields, custom_params=params) for s in (target, plain)])
    assert counters[f"fallbacks.{reason}"] == counters["rounds.plain"] == 7
    assert counters["prompt_tokens.sent"] == 0


def test_acceptance_figures_are_exact(target):
    def ask():
        before = target.metric("sglang:spec_verify_calls_total")
        meta = target.generate(STORY, 48, ignore_eos=True)["meta_info"]
        return meta, target.metric("sglang:spec_verify_calls_total") - before

    with target.settings(**CHAINS, num_steps=3):
        (meta, calls), counters = target.repeat_until(
            lambda risen: risen["draft_tokens.accepted"] and risen["draft_tokens.rejected"], ask
        )
    accepted, rejected = counters["draft_tokens.accepted"], counters["draft_tokens.rejected"]
    rounds = sum(n for name, n in counters.items() if name.startswith("rounds."))
    assert meta["completion_tokens"] == 1 + rounds + accepted
    assert meta["spec_verify_ct"] == rounds
    assert meta["spec_num_correct_drafts"] == accepted
    assert meta["spec_num_proposed_drafts"] == accepted + rejected
    assert meta["spec_accept_rate"] == accepted / (accepted + rejected)
    assert meta["spec_accept_length"] == (rounds + accepted) / rounds
    assert calls == rounds


def test_sglangs_gauges_hold_for_drafts_of_varying_length(target):
    """They cover the last 40 steps, in which every draft is right and has two tokens."""
    prompt = [582, 28, 827, 28, 1296, 28] * 12
    with target.settings(verify_budget="full", num_steps=2):
        meta = target.generate(prompt, 250, ignore_eos=True)["meta_info"]
    assert meta["spec_accept_rate"] == 1
    assert target.metric("sglang:spec_accept_rate") == 1
    assert target.metric("sglang:spec_accept_length") == 3


def test_sglangs_own_load_generator_works_unchanged(target, tmp_path):
    words = f"""--backend sglang --base-url {target.url} --output-file {tmp_path}/result.jsonl
        --dataset-name random-ids --num-prompts 3 --random-input-len 12 --random-output-len 8
        --random-range-ratio 1"""
    command = [sys.executable, "-m", "sglang.benchmark.serving", *words.split()]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (3, 24)


def test_equally_likely_tokens_are_listed_alike_in_any_batch(target, plain):
    """The grammar allows one token at a time, so all the others tie."""

    def listed(server, count):
        fields = {"return_logprob": True, "top_logprobs_num": count}
        answer = server.generate(STORY, 12, fields, regex=r"1{20}")
        return [[entry[1] for entry in top] for top in answer["meta_info"]["output_top_logprobs"]]

    alone = listed(plain, 3)
    assert [top[1:] for top in alone] == [[0, 1]] * 12
    assert at_once(lambda count: listed(target, count), (3, 2, 20))[0] == alone


def test_equally_likely_tokens_of_a_prompt_are_listed_by_their_ids(target):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 200}
    tops = target.generate(STORY, 1, fields)["meta_info"]["input_top_logprobs"][1:]
    ties = [(a[1], b[1]) for top in tops for a, b in itertools.pairwise(top) if a[0] == b[0]]
    assert ties
    assert all(first < second for first, second in ties)


@pytest.mark.parametrize("regex", ["7", "(one|two), three"])
def test_a_grammar_whose_end_is_ignored_goes_on_as_on_a_plain_server(target, plain, regex):
    def tokens(server, **custom):
        answer = server.generate(STORY, 12, regex=regex, ignore_eos=True, custom_params=custom)
        return answer["output_ids"]

    assert tokens(target, spectre_prediction="7<|im_end|><|im_end|>") == tokens(plain)


@pytest.mark.parametrize("kind", ["stop", "stop_regex"])
def test_no_part_of_a_stop_is_streamed_when_its_characters_are_split(target, plain, kind):
    params = {"temperature": 0, "ebnf": 'root ::= "今天天气很好"', kind: ["天气"]}
    body = {"model": "default", "prompt": STORY, "max_tokens": 24, "stream": True, **params}
    for server in (target, plain):
        assert surface.answer(server, surface.Case("/v1/completions", body))[0]["text"] == "今天"

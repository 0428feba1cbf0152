"""The drafter's own users, while it drafts."""

import contextlib
import json
import os
import signal
import threading
import time

from families.answers import CHAINS
from support import surface
from support.served import NO_END, at_once, eventually

CHATS = [f"<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n" for p in surface.PROMPTS]
OWNERS_METRICS = ("num_requests_total", "prompt_tokens_total", "generation_tokens_total")
# Left to choose, a target stops asking a drafter that a busy CPU has made slow.
INSIST = CHAINS | {"lookup": "off"}


@contextlib.contextmanager
def drafting(target, drafter):
    stop = threading.Event()

    def keep_asking():
        while not stop.is_set():
            target.generate(CHATS[0], 64)

    thread = threading.Thread(target=keep_asking)
    with target.settings(**INSIST):
        thread.start()
        try:
            eventually(lambda: drafter.status()["kv_tokens"])
            yield
        finally:
            stop.set()
            thread.join()


def own_answers(drafter, tokens, users, penalty=1.2):
    params = [{}, {"temperature": 0.9, "sampling_seed": 1}, {"repetition_penalty": penalty}] * 3

    def ask(i):
        fields = {"return_logprob": True}
        answer = drafter.generate(CHATS[i], tokens, fields, **NO_END, **params[i])
        return answer["meta_info"]["output_token_logprobs"]

    drafter.flush()
    return at_once(ask, range(users))


def test_their_answers_do_not_change_when_drafts_share_their_batches(target, drafter):
    alone = own_answers(drafter, 40, users=3)
    with drafter.settings(tenant_slowdown=1), drafting(target, drafter), drafter.counting() as rise:
        assert own_answers(drafter, 40, users=3) == alone
    assert rise["drafter_steps.shared"] > 0


def test_their_parsers_get_single_tokens_though_the_http_process_lags(drafter):
    """Drafting can make it lag, and SGLang then joins the outputs that have piled up."""
    body = {"model": "any", "messages": [{"role": "user", "content": surface.PROMPTS[0]}]}
    body |= {"stream": True, "logprobs": True, "temperature": 0, "max_tokens": 24, **NO_END}

    def pieces(lag_s):
        with drafter.post("/v1/chat/completions", body, stream=True) as response:
            lines = response.iter_lines(chunk_size=None)
            next(lines)
            os.kill(drafter.pid, signal.SIGSTOP)
            try:
                time.sleep(lag_s)
            finally:
                os.kill(drafter.pid, signal.SIGCONT)
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return [event["choices"][0]["delta"].get("content") for event in events]

    assert len(unhindered := pieces(0)) > 20
    assert pieces(2) == unhindered


def test_a_user_of_an_idle_drafter_is_announced_before_the_first_step(drafter):
    with drafter.probing("calls") as notes:
        drafter.generate(CHATS[0], 2)
    calls = [name for name, _ in notes if name != "turn"]
    assert calls[0] == "announced"
    assert set(calls[1:]) == {"forward"}


def test_with_no_slowdown_allowed_no_draft_enters_their_batches(target, drafter):
    with drafter.settings(tenant_slowdown=0), drafting(target, drafter), drafter.counting() as rise:
        own_answers(drafter, 40, users=1)
    assert rise["drafter_steps.shared"] == 0


def test_drafting_stays_out_of_the_metrics_that_bill_and_scale(target, drafter):
    drafter.generate("Hello", 2)
    before = [drafter.metric(f"sglang:{name}") for name in OWNERS_METRICS]
    rows = drafter.metric("sglang_spec_drafted_rows_total")
    with drafting(target, drafter):
        eventually(lambda: drafter.metric("sglang_spec_drafted_rows_total") > rows)
        loads = drafter.get("/v1/loads").json()["loads"][0]
    assert [loads[f"num_{name}"] for name in ("running_reqs", "waiting_reqs", "used_tokens")] == [
        0
    ] * 3
    assert [drafter.metric(f"sglang:{name}") for name in OWNERS_METRICS] == before
    assert min(before) > 0


def test_draft_kv_yields_to_them_even_when_they_must_retract(tight_target, tight_drafter, drafter):
    # Only one of the two has the overlap scheduler, under which SGLang's penalties lag a token.
    expected = own_answers(drafter, 56, users=9, penalty=1)
    with tight_drafter.settings(tenant_slowdown=1), drafting(tight_target, tight_drafter):
        assert own_answers(tight_drafter, 56, users=9, penalty=1) == expected
        tight_drafter.repeat_until(
            lambda risen: risen["drafter_steps.shared"] > 4,
            lambda: own_answers(tight_drafter, 56, users=2),
            expected[:2],
        )
    assert "Retract requests" in tight_drafter.log.read_text()
    tight_drafter.assert_nothing_leaked()


def test_a_text_longer_than_the_drafter_can_hold_is_still_drafted_for(tight_target, plain):
    prompt = " ".join(surface.PROMPTS[:4] * 3) + CHATS[0]
    with tight_target.settings(**INSIST):
        _, counters = tight_target.repeat_until(
            lambda risen: risen["source_tokens.remote.accepted"] > 20,
            lambda: tight_target.generate(prompt, 100, ignore_eos=True)["text"],
            plain.generate(prompt, 100, ignore_eos=True)["text"],
        )
    assert counters["prompt_tokens.sent"] > 250  # more than its window: handed over a second time
    assert counters["prompt_tokens.skipped"] > 0

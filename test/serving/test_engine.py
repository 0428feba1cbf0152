"""SGLang's own machinery keeps working on both servers while drafts flow."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import safe_open, save_file
from sglang.srt.managers.mm_utils import tensor_hash
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from families.answers import CHAINS
from support import surface
from support.served import NO_END, SMALL, TIMEOUT_S, eventually

CHATS = [f"<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n" for p in surface.PROMPTS]


class Endless:
    """A stream that the drafter holds KV for, and that would go on for long."""

    def __init__(self, target, drafter, **fields):
        params = {"max_new_tokens": 580, "temperature": 0, "ignore_eos": True}
        body = {"text": CHATS[0], "sampling_params": params, "stream": True, **fields}
        self.response = target.post("/generate", body, stream=True)
        lines = self.response.iter_lines()
        self.events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        self.read_until(lambda _: drafter.status()["kv_tokens"])

    def read_until(self, condition):
        return next(filter(condition, self.events))


@pytest.fixture
def waiting(target):
    """The target waits for whole chains, so that how fast the machine is decides nothing."""
    with target.settings(**CHAINS):
        yield


@contextlib.contextmanager
def held(server):
    """Its requests stand still."""
    server.admin("/pause_generation", {"mode": "in_place"})
    try:
        yield
    finally:
        server.admin("/continue_generation", {})


@contextlib.contextmanager
def other_weights(server, folder):
    """Changes the first layer's values, and so makes all KV from before stale."""
    name = "model.layers.0.self_attn.v_proj.weight"
    with safe_open(cached_file(server.model, "model.safetensors"), "pt") as weights:
        save_file({name: weights.get_tensor(name) * 1.5}, folder / "model.safetensors")
    AutoConfig.from_pretrained(server.model).save_pretrained(folder)
    server.admin("/update_weights_from_disk", {"model_path": str(folder)})
    try:
        yield
    finally:
        server.admin("/update_weights_from_disk", {"model_path": server.model})


def logprobs(server):
    answer = server.generate(CHATS[1], 12, {"return_logprob": True})
    return answer["meta_info"]["output_token_logprobs"]


def assert_uses_new_weights_only(server, old):
    new = logprobs(server)
    server.flush()
    assert new == logprobs(server) != old


def test_the_cpu_platform_computes_what_transformers_computes(drafter):
    fields = {"return_logprob": True, "logprob_start_len": 0}
    meta = drafter.generate(CHATS[0], 12, fields)["meta_info"]
    ours, ids, _ = zip(*meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True)
    ids = torch.tensor(ids)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)(ids[None]).logits
    theirs = logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).flatten()
    assert (torch.tensor(ours[1:]) - theirs).abs().mean() < 0.06  # bf16 against fp32


def test_the_prefix_cache_hits_as_often_as_without_a_drafter(target, plain):
    def conversation(server):
        server.flush()
        first = server.generate(CHATS[0], 24)
        second = server.generate(CHATS[0] + first["text"] + " And", 8)
        return second["text"], second["meta_info"]["cached_tokens"]

    text, cached = conversation(target)
    assert (text, cached) == conversation(plain)
    assert cached > 24


@pytest.mark.parametrize("name", ["target", "tight_target"])
def test_the_prefix_cache_keeps_only_kv_that_was_written(request, plain, name):
    """Each turn ends inside a right prediction. The next reads all that it may have left."""
    server, fields = request.getfixturevalue(name), {"return_logprob": True}
    prompt = list(range(500, 508))
    whole = plain.generate(prompt, 16, **NO_END)
    tokens, right = whole["output_ids"], {"spectre_prediction": whole["text"]}
    expected = plain.generate(prompt + tokens, 1, fields)["meta_info"]["output_token_logprobs"]
    for end in ({"max_new_tokens": 8}, {"max_new_tokens": 9}, {"stop_token_ids": tokens[9:10]}):
        server.flush()
        with server.settings(**CHAINS):
            ended = server.generate(prompt, 16, custom_params=right, **NO_END, **end)["output_ids"]
        meta = server.generate(prompt + tokens, 1, fields)["meta_info"]
        assert meta["output_token_logprobs"] == expected
        assert meta["cached_tokens"] >= (len(prompt) + len(ended) - 1) // 4 * 4  # whole pages


@pytest.mark.parametrize("state", ["on", "paused"])
@pytest.mark.parametrize("name", ["target", "tight_target"])
def test_a_streaming_session_keeps_only_kv_that_was_written(request, plain, name, state):
    params = {"temperature": 0, "ignore_eos": True}
    turns = [
        {"input_ids": [token], "sampling_params": params | {"max_new_tokens": count}}
        for token, count in ((500, 2), (600, 8))
    ]
    conversation, server = surface.Conversation(True, turns), request.getfixturevalue(name)
    with server.settings(state=state):
        answers = surface.converse(server, conversation)
    assert answers == surface.converse(plain, conversation)
    assert answers[1][1] == 2


@pytest.mark.usefixtures("waiting")
def test_both_servers_may_sleep_and_wake_in_the_middle_of_an_answer(target, drafter, plain):
    old, stream = logprobs(drafter), Endless(target, drafter)
    with target.asleep(), drafter.asleep():
        assert not drafter.status()["kv_tokens"]
    woken = stream.read_until(lambda event: event["meta_info"]["num_retractions"])
    stream.read_until(lambda _: drafter.status()["kv_tokens"])
    last = stream.read_until(lambda event: len(event["output_ids"]) > len(woken["output_ids"]) + 8)
    stream.response.close()
    tokens = last["output_ids"]
    assert tokens == plain.generate(CHATS[0], len(tokens), ignore_eos=True)["output_ids"]
    assert logprobs(drafter) == old
    drafter.assert_nothing_leaked()
    target.assert_nothing_leaked()


@pytest.mark.usefixtures("waiting")
def test_an_aborted_or_dropped_request_frees_both_servers(target, drafter):
    stream = Endless(target, drafter, rid="doomed")
    target.admin("/abort_request", {"rid": "doomed"})
    assert list(stream.events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    drafter.assert_nothing_leaked()

    Endless(target, drafter).response.close()
    drafter.assert_nothing_leaked()
    target.assert_nothing_leaked()


@pytest.mark.usefixtures("waiting")
@pytest.mark.parametrize("new_weights", [False, True])
def test_a_drafter_may_flush_or_take_new_weights_in_the_middle_of_an_answer(
    target, drafter, plain, tmp_path, new_weights
):
    old, stream = logprobs(drafter), Endless(target, drafter)
    with contextlib.ExitStack() as changes:
        with held(target):
            eventually(lambda: drafter.status()["kv_tokens"])
            with drafter.counting() as counters:
                if new_weights:
                    changes.enter_context(other_weights(drafter, tmp_path))
                else:
                    drafter.flush()
            assert counters["refusals.flush"] == 1
            if new_weights:
                assert_uses_new_weights_only(drafter, old)
            eventually(target.drafters_up)
        stream.read_until(lambda _: drafter.status()["kv_tokens"])
        last = stream.read_until(lambda event: len(event["output_ids"]) > 60)
        stream.response.close()
    assert last["output_ids"][:60] == plain.generate(CHATS[0], 60, ignore_eos=True)["output_ids"]
    assert logprobs(drafter) == old
    drafter.assert_nothing_leaked()


@pytest.mark.usefixtures("waiting")
def test_a_target_takes_new_weights_and_goes_on_speculating(target, tmp_path):
    old = logprobs(target)
    with other_weights(target, tmp_path):
        assert_uses_new_weights_only(target, old)
        eventually(lambda: target.generate(CHATS[0])["meta_info"]["spec_num_correct_drafts"])
    assert logprobs(target) == old


def test_the_weights_checksums_are_those_of_the_stored_weights(drafter):
    name = "model.layers.0.mlp.down_proj.weight"
    (rank,) = drafter.admin("/weights_checker", {"action": "checksum"}).json()["ranks"]
    with safe_open(cached_file(drafter.model, "model.safetensors"), "pt") as weights:
        stored = weights.get_tensor(name)
    assert rank["checksums"][name] == f"{tensor_hash(stored):016x}"


def test_requests_retracted_for_lack_of_kv_end_as_if_nothing_had_happened(
    tight_target, tight_drafter, plain
):
    kinds = [{}, {"frequency_penalty": 0.5}, {"temperature": 0.7, "sampling_seed": 3}] * 3
    params = [{"temperature": 0, "max_new_tokens": 56, **NO_END, **kind} for kind in kinds]
    batch = {"text": CHATS[: len(params)], "sampling_params": params}
    expected = [answer["output_ids"] for answer in plain.post("/generate", batch).json()]

    def both_run_short():
        """As one batch, the requests arrive together however busy the machine is."""
        with tight_drafter.counting() as counters:
            answers = tight_target.post("/generate", batch).json()
        assert [answer["output_ids"] for answer in answers] == expected
        retracted = any(answer["meta_info"]["num_retractions"] for answer in answers)
        return retracted and counters["refusals.memory"]

    with tight_target.settings(verify_budget=0.15):
        eventually(both_run_short, TIMEOUT_S)
    tight_target.assert_nothing_leaked()
    tight_drafter.assert_nothing_leaked()

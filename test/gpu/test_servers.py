"""Real servers on a GPU, with tiny models.

Kernels round differently by batch shape, so an answer is held against a prefill of the same
tokens: each must have been the best, or all but tied with it, and must have the same logprob.
"""

import random

import pytest
import torch

ROUNDING = 0.15  # of a logprob in fp16; the wrong keys move it by several times as much
POOL = ["--dtype", "float16", "--mem-fraction-static", "0.3"]
SETUPS = {
    "flashinfer": "--attention-backend flashinfer",
    "flashinfer-eager": "--attention-backend flashinfer --disable-cuda-graph",
    "flashinfer-tp2": "--attention-backend flashinfer --tp-size 2",
    "fa3": "--attention-backend fa3",
}


@pytest.fixture(scope="module")
def drafter(device, tmp_path_factory):
    pytest.importorskip("sglang")
    from families.servers import drafter_of
    from sglang_spec.cli.servers import HOST, free_port
    from support import tiny_models

    folder, link = tmp_path_factory.mktemp("drafter"), f"zmq://{HOST}:{free_port()}"
    with drafter_of(tiny_models.qwen3(folder), link, folder, *POOL) as server:
        server.wait_ready()
        yield server


def assert_agrees_with_prefill(server, case):
    rng = random.Random(case)
    prompt = [rng.randrange(100, 49000) for _ in range(rng.randint(3, 200))]
    meta = server.generate(prompt, 48, {"return_logprob": True}, ignore_eos=True)["meta_info"]
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    scored = server.generate([*prompt, *tokens], 1, scoring)["meta_info"]
    again = [entry[0] for entry in scored["input_token_logprobs"][len(prompt) :]]
    best = [top[0][0] for top in scored["input_top_logprobs"][len(prompt) :]]
    assert list(logprobs) == pytest.approx(again, abs=ROUNDING)
    assert again == pytest.approx(best, abs=ROUNDING)
    return meta["spec_num_correct_drafts"]


@pytest.mark.parametrize("setup", SETUPS)
def test_drafts_are_accepted_and_the_answers_are_the_models(drafter, setup, tmp_path, request):
    from families.answers import CHAINS, TREES
    from families.servers import target_of
    from support import tiny_models
    from support.served import at_once

    flags = SETUPS[setup]
    if "fa3" in flags:
        request.getfixturevalue("fa3_device")
    if "--tp-size" in flags and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = tiny_models.qwen3_moe(tmp_path)
    with target_of(model, drafter, tmp_path, *POOL, *flags.split()) as target:
        for settings in (CHAINS, TREES):
            with target.settings(**settings):
                accepted = at_once(lambda case: assert_agrees_with_prefill(target, case), range(7))
            assert sum(accepted) >= len(accepted)
        target.assert_nothing_leaked()

"""A short training run, with two processes and a kill, whose head is then served."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from sglang_spec.cli.main import main
from support.served import MEDIUM, at_once, eventually, role

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
PROMPT = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
PROMPT += "<|im_start|>user\nCount from 1 to 40.<|im_end|>\n<|im_start|>assistant\n"
TOKENS = 32


@pytest.fixture(scope="module")
def command(trio, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dspark")
    asked = [f"Count from 1 to {end}." for end in range(20, 32)]
    rows = [{"messages": [{"role": "user", "content": text}]} for text in asked[:6]]
    rows += [{"conversations": [{"from": "human", "value": text}]} for text in asked[6:]]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = f"""train dspark --model {MEDIUM}
        --prompts {folder}/prompts.jsonl --output {folder}/head
        --max-new-tokens {TOKENS} --target-layers 2,30 --heads 2 --intermediate-size 64
        --markov-rank 16 --block-size 3 --anchors 16 --batch-size 1 --epochs 12 --save-every 1"""
    return words.split(), folder / "head"


@pytest.fixture(scope="module")
def head(command):
    words, folder = command
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "sglang_spec.cli", *words]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    first = psutil.Popen(torchrun, env=env)
    try:
        state = folder / "unfinished.safetensors"
        eventually(lambda: state.exists() or first.poll() is not None, 900)
        assert first.poll() is None
    finally:
        for process in (*first.children(recursive=True), first) if first.poll() is None else ():
            process.kill()
        first.wait()
    second = subprocess.run(torchrun, env=env, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert "Going on from step" in second.stderr
    assert "Starting target" not in second.stderr
    return folder


@pytest.fixture(scope="module")
def served(head, launch, links):
    flags = [*role("target", links.drafter), "--spectre-dspark-path", str(head)]
    flags += ["--spectre-lookup", "off", "--chunked-prefill-size", "16", "--context-length", "640"]
    server = launch("head-target", MEDIUM, flags, 0)
    server.wait_ready()
    yield server
    server.stop()


@pytest.fixture
def alone(served, drafter):
    with drafter.settings(state="paused"):
        yield served


def test_acceptance_rises_and_the_report_says_so(head):
    report = json.loads((head / "report.json").read_text())
    assert report["accept_length"] > report["untrained_accept_length"] + 0.5
    assert len(report["by_position"]) == 3
    assert report["expected_speedup"] > 0
    assert (head / "calibration.png").stat().st_size


def test_a_finished_head_is_not_overwritten(head, command, capsys):
    assert main(command[0]) == 2
    assert "holds a finished model" in capsys.readouterr().err


def test_the_head_drafts_alike_after_a_chunked_prefill_and_from_the_prefix_cache(alone, plain):
    alone.flush()
    with alone.settings(verify_budget="full"), alone.counting() as counters:
        fresh, cached = (alone.generate(PROMPT, TOKENS) for _ in range(2))
    assert (
        fresh["output_ids"] == cached["output_ids"] == plain.generate(PROMPT, TOKENS)["output_ids"]
    )
    assert fresh["meta_info"]["cached_tokens"] == 0 < cached["meta_info"]["cached_tokens"]
    histograms = [a["meta_info"]["spec_correct_drafts_histogram"] for a in (fresh, cached)]
    assert histograms[0] == histograms[1]
    assert counters["source_tokens.head.accepted"] > TOKENS / 2
    assert counters["source_tokens.remote.accepted"] == 0


def test_sampled_answers_and_logprobs_are_unchanged(alone, plain):
    def ask(server, seed):
        params = {"temperature": 0.3 * seed, "sampling_seed": seed, "top_p": 0.9}
        answer = server.generate(PROMPT, 20, {"return_logprob": True}, **params)
        return answer["meta_info"]["output_token_logprobs"]

    with alone.settings(verify_budget="full"), alone.counting() as counters:
        ours = at_once(lambda seed: ask(alone, seed), range(1, 4))
    assert ours == at_once(lambda seed: ask(plain, seed), range(1, 4))
    assert counters["source_tokens.head.accepted"] > 0


def test_what_the_head_never_learned_is_drafted_by_the_pool(served, plain):
    prompt = PROMPT.replace("Count from 1 to 40", "Explain why the sky is blue")
    eventually(served.drafters_up)

    def pool_outdoes_head(risen):
        return risen["source_tokens.remote.accepted"] > risen["source_tokens.head.accepted"]

    text = plain.generate(prompt, TOKENS)["text"]
    with served.settings(mode="ordinary"):
        served.repeat_until(
            pool_outdoes_head, lambda: served.generate(prompt, TOKENS)["text"], text
        )
    served.assert_nothing_leaked()

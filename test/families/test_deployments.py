"""Large deployments, in miniature on one machine's loopback."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from families.answers import (
    CHAINS,
    SAMPLINGS,
    ask,
    assert_computes_what_transformers_does,
    assert_drafts_change_nothing,
)
from families.servers import SMALL_POOL, drafter_of, target_flags, target_of
from sglang_spec.cli.servers import HOST, Server, free_port
from support import plugins, tiny_models
from support.served import NO_END, Served, at_once, eventually

pytestmark = pytest.mark.slow
RUNNING = "num_running_reqs"


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    folder, link = tmp_path_factory.mktemp("drafter"), f"zmq://{HOST}:{free_port()}"
    with drafter_of(tiny_models.qwen3(folder), link, folder) as server:
        yield server


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HOST_IP", HOST)
    return tiny_models.qwen3(tmp_path, seed=3)


@contextlib.contextmanager
def router(log, *flags):
    front = Served("router", log=log)
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags]
    command += ["--host", HOST, "--port", str(front.port)]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]

    def is_ready():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{front.url}/readiness", timeout=60).ok

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            eventually(is_ready)
            yield front
        finally:
            process.kill()


def test_a_decode_server_behind_the_router(drafter, model, tmp_path):
    pytest.importorskip("mooncake.engine", exc_type=ImportError)
    pytest.importorskip("sglang_router")
    port = str(free_port())
    transfer = ["--disaggregation-transfer-backend", "mooncake_tcp"]
    transfer += ["--disaggregation-bootstrap-port", port, "--disaggregation-mode"]
    small = ["--max-total-tokens", "256", "--num-reserved-decode-tokens", "4"]
    small += ["--disaggregation-decode-polling-interval", "2", "--spectre-remote", "always"]
    flags = [*SMALL_POOL, "--spectre-invariant-sampling", *transfer, "prefill"]
    poison = plugins.environment(tmp_path, "support.poison")
    with (
        Server(model, flags, log=tmp_path / "prefill.log") as prefill,
        Served(model, SMALL_POOL, log=tmp_path / "plain.log") as plain,
        target_of(model, drafter, tmp_path, *transfer, "decode", *small, env=poison) as decode,
    ):
        prefill.wait_ready()
        workers = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url]
        with router(tmp_path / "router.log", *workers) as front:
            assert_drafts_change_nothing(decode, front)
            plain.wait_ready()
            with decode.settings(**CHAINS):
                assert_retractions_change_nothing(decode, front, plain)
        decode.check_alive()


def assert_retractions_change_nothing(decode, front, plain):
    """First for lack of KV, which is backed up and restored, and then for a pause."""
    kinds = [*SAMPLINGS, {"regex": "[a-z ]{900}"}]

    def answer(server, params):
        reply = server.generate(list(range(500, 520)), 100, **NO_END, **params)
        return reply["output_ids"], reply["meta_info"]["num_retractions"]

    expected = [answer(plain, params)[0] for params in kinds]

    def runs_short():
        tokens, retractions = zip(
            *at_once(lambda params: answer(front, params), kinds), strict=True
        )
        assert list(tokens) == expected
        return any(retractions)

    def is_paused_midway():
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(answer, front, {})
            eventually(lambda: asked.done() or decode.get("/v1/loads").json()["loads"][0][RUNNING])
            decode.admin("/pause_generation", {"mode": "retract"})
            decode.admin("/continue_generation", {})
        tokens, retractions = asked.result()
        assert tokens == expected[0]
        return retractions

    eventually(runs_short)
    eventually(is_paused_midway)


def test_each_replica_is_a_client_of_its_own(drafter, model, tmp_path):
    with target_of(model, drafter, tmp_path, "--dp-size", "2") as target:
        eventually(lambda: target.status()["other_replicas"][0]["drafters"][0]["up"])
        assert_drafts_change_nothing(target)
        assert target.status()["other_replicas"][0]["counters"]["draft_tokens.accepted"] > 0


def test_a_target_on_two_nodes(drafter, model, tmp_path):
    flags = ["--tp-size", "2", "--nnodes", "2", "--dist-init-addr", f"{HOST}:{free_port()}"]
    second = [*target_flags(drafter, tmp_path), *flags, "--node-rank", "1"]
    with (
        Server(model, second, log=tmp_path / "second.log"),
        target_of(model, drafter, tmp_path, *flags) as target,
    ):
        assert_drafts_change_nothing(target)


def test_a_drafter_with_its_experts_on_two_nodes(model, tmp_path):
    flags = ["--tp-size", "2", "--ep-size", "2", "--nnodes", "2"]
    flags += ["--dist-init-addr", f"{HOST}:{free_port()}"]
    experts = tiny_models.qwen3_moe(tmp_path / "experts")
    # On shared cores the ranks would spin for each other.
    cores, link = sorted(os.sched_getaffinity(0)), f"zmq://{HOST}:{free_port()}"
    drafter = drafter_of(experts, link, tmp_path, *flags, cores=cores[:1])
    second = [*drafter.flags, "--node-rank", "1"]
    slow = plugins.environment(tmp_path, "support.slow_steps")
    with (
        drafter,
        Server(experts, second, cores=cores[-1:], log=tmp_path / "second.log"),
        target_of(model, drafter, tmp_path, env=slow) as target,
    ):
        assert_computes_what_transformers_does(drafter)
        alone = [ask(drafter, case)[0] for case in range(2)]
        long = lambda: target.generate([500, 600], 60, ignore_eos=True)["text"]  # noqa: E731
        with target.settings(state="paused"):
            expected = long()
        with target.settings(**CHAINS):
            target.repeat_until(lambda rise: rise["source_tokens.remote.accepted"], long, expected)
        jobs = [(server, case) for case in range(2) for server in (drafter, target)]
        with target.settings(**CHAINS):
            assert at_once(lambda job: ask(*job)[0], jobs)[::2] == alone

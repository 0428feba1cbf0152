"""Large deployments, in miniature on one machine's loopback."""

import contextlib
import subprocess
import sys

import pytest
import requests

from families.answers import assert_drafts_change_nothing
from families.servers import SMALL_POOL, drafter_of, target_flags, target_of
from sglang_spec.cli.servers import HOST, Server, free_port
from support import tiny_models
from support.served import Served, eventually

pytestmark = pytest.mark.slow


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
    small = ["--disaggregation-decode-retraction-backup", "cpu_tensor"]  # the default wants 10 GiB
    flags = [*SMALL_POOL, "--spectre-invariant-sampling", *transfer, "prefill"]
    with (
        Server(model, flags, log=tmp_path / "prefill.log") as prefill,
        target_of(model, drafter, tmp_path, *transfer, "decode", *small) as decode,
    ):
        prefill.wait_ready()
        workers = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url]
        with router(tmp_path / "router.log", *workers) as front:
            assert_drafts_change_nothing(decode, front)
        decode.check_alive()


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

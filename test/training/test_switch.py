"""The command beside a real drafter, which it moves from one adapter to the next."""

from pathlib import Path

import pytest
import requests
from training import logs
from training.logs import ANIMALS, COLOURS

from families.servers import drafter_of
from sglang_spec.cli.client import ADMIN_KEY_VARIABLE
from sglang_spec.cli.servers import free_port
from sglang_spec.config.adapters import by_target
from support.served import ADMIN_KEY

ROOM = ["--enable-lora", "--max-lora-rank", "4", "--lora-target-modules", "o_proj", "down_proj"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    link = f"zmq://127.0.0.1:{free_port()}"
    with drafter_of(tiny, link, tmp_path_factory.mktemp("drafter"), *ROOM) as server:
        server.wait_ready()
        yield server


@pytest.fixture
def drafter(server, monkeypatch):
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, ADMIN_KEY)
    return server


def test_a_drafter_switches_only_to_a_better_adapter_and_other_targets_keep_theirs(
    train, drafter, tmp_path
):
    def learn(answer, output, *flags):
        status, printed = train(logs.of(answer), output, "--drafter-url", drafter.url, *flags)
        assert status < 2, printed
        return status

    def status():
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        return requests.get(f"{drafter.url}/spectre", headers=headers).json()

    def in_use():
        names, paths = by_target(status()["settings"]["draft_adapter"]), status()["draft_adapters"]
        return {target: Path(paths[name]).name for target, name in names.items()}

    assert (learn(COLOURS, "first", "--go-on"), in_use()) == (0, {"": "first"})
    [first] = status()["draft_adapters"]
    # It beats having no adapter, but not the present one.
    assert (learn(COLOURS, "brief", "--epochs", 1), in_use()) == (1, {"": "first"})
    report = logs.report(tmp_path / "brief")
    assert report["hit_rate"] > report["earlier_hit_rates"]["none"]
    assert learn(ANIMALS, "zoo", "--identity", "zoo") == 0
    assert in_use() == {"": "first", "zoo": "zoo"}
    assert learn("one two three four", "second", "--go-on") == 0
    assert in_use() == {"": "second", "zoo": "zoo"}
    with drafter.allowing_tracebacks():
        assert not drafter.as_admin("/unload_lora_adapter", {"lora_name": first}).ok
    assert "draft-" not in drafter.get("/v1/models").text


def test_a_running_server_answers_and_its_own_model_has_nothing_to_learn(train, drafter, tmp_path):
    flags = ["--target-url", drafter.url, "--max-new-tokens", 8]
    assert train(logs.of(None), "new", *flags)[0] == 1
    assert logs.report(tmp_path / "new")["earlier_hit_rates"]["none"] > 0.8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rank", "8"], "--max-lora-rank 8"),
        (["--modules", "qkv_proj"], "--lora-target-modules qkv_proj"),
        (["--draft-model", "org/other"], "but --draft-model is org/other"),
    ],
)
def test_a_drafter_that_could_not_use_the_adapter_is_named_before_training(
    train, drafter, flags, cause
):
    status, printed = train(logs.of(COLOURS), "new", "--drafter-url", drafter.url, *flags)
    assert (status, cause in printed, "Training ..." in printed) == (2, True, False)


@pytest.mark.slow
def test_a_drafter_that_has_no_admin_key_is_named_before_training(train, tiny, tmp_path):
    link = f"zmq://127.0.0.1:{free_port()}"
    with drafter_of(tiny, link, tmp_path, *ROOM, admin_key=None) as keyless:
        keyless.wait_ready()
        status, printed = train(logs.of(COLOURS), "new", "--drafter-url", keyless.url)
    assert (status, "--admin-api-key" in printed, "Training ..." in printed) == (2, True, False)


def test_a_missing_admin_key_is_named_before_training(train, server):
    status, printed = train(logs.of(COLOURS), "new", "--drafter-url", server.url)
    assert (status, ADMIN_KEY_VARIABLE in printed, "Training ..." in printed) == (2, True, False)

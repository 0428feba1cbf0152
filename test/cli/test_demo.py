import subprocess
import sys

import psutil
import pytest

from support.mock_server import launches


@pytest.fixture
def demo(command, mock_sglang, model, tmp_path):
    common = ["--model", model, "--draft-model", model, "--log-dir", tmp_path / "logs"]
    yield lambda *argv: command("demo", *common, "--max-new-tokens", 10, *argv)
    assert not any(psutil.pid_exists(pid) for x in launches(mock_sglang) for pid in x["pids"])


def test_the_demo_shows_text_as_text_and_compares_with_a_plain_server(demo, mock_sglang):
    hostile = "[red]\x1b[2J:smile:"
    status, out, err = demo("--prompt", f"Say {hostile}", f"--model-flags=--mock-suffix {hostile}")
    assert status == 0
    assert "identical" in out
    assert "Speedup: " in out
    assert "too few to tell a ratio from noise" in out
    assert out.count(r"[red]\x1b[2J:smile:") == 11
    assert "\x1b" not in out + err
    *pair, plain = launches(mock_sglang)
    drafter, target = sorted(pair, key=lambda launch: "target" in launch["argv"])
    assert not any("spec" in arg for arg in plain["argv"] if arg.startswith("--"))
    assert plain["alive"] == 0
    assert plain["cores"] == target["cores"]
    assert len(psutil.Process().cpu_affinity()) == 1 or drafter["cores"] != target["cores"]


def test_the_demo_fails_if_the_answers_differ(demo):
    status, out, _ = demo("--target-flags=--mock-wrong-from 4")
    assert status == 1
    assert "prompt 3 differ after 4 tokens" in out
    assert "Speedup: " not in out


def test_the_demo_claims_no_speedup_if_nothing_was_speculated(demo):
    status, out, _ = demo("--target-flags=--mock-state shadow")
    assert status == 0
    assert "Nothing was speculated" in out
    assert "Speedup: " not in out


def test_a_server_that_dies_is_explained_by_its_log(demo):
    status, _, err = demo("--target-flags=--mock-failure exit")
    assert status == 2
    assert "mock: out of memory" in err


def test_the_command_starts_without_the_heavy_libraries():
    code = "import sys, sglang_spec.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sglang", "torch", "transformers", "matplotlib"}.intersection(loaded)

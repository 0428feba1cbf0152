import json
import sys

import pytest

from sglang_spec.cli import doctor

HEALTHY = {"sglang": "0.5.23", "supported": True, "failed_patches": [], "platform": "cpu"}


@pytest.mark.parametrize(
    ("report", "expected", "text"),
    [
        ({**HEALTHY, "kernels": "avx2", "threads": 2}, 0, "Platform cpu, kernels avx2, threads 2"),
        ({**HEALTHY, "supported": False}, 1, "is not supported"),
        ({**HEALTHY, "failed_patches": ["sampler"]}, 1, "did not take hold: sampler"),
        ({**HEALTHY, "platform": "unknown"}, 0, "warn SGLang found no platform"),
        (None, 1, "SGLang does not load"),
    ],
)
def test_the_install_is_judged_by_the_selfcheck(command, monkeypatch, report, expected, text):
    code = f"print('noise'); print({json.dumps(report)!r})" if report else "import no_such_module"
    monkeypatch.setattr(doctor, "SELFCHECK", [sys.executable, "-c", code])
    status, out, _ = command("doctor")
    assert status == expected
    assert text in out


@pytest.mark.parametrize(
    ("variable", "value", "shut_out"),
    [
        ("SGLANG_PLUGINS", "other,sglang_spec_cpu", True),
        ("SGLANG_PLUGINS", "other, sglang_spec", False),
        ("SGLANG_PLUGINS", "", False),
        ("SGLANG_PLATFORM", "other", True),
        ("SGLANG_PLATFORM", "sglang_spec_cpu", False),
    ],
)
def test_a_variable_that_shuts_the_plugin_out_fails(
    command, monkeypatch, variable, value, shut_out
):
    code = f"print({json.dumps(HEALTHY)!r})"
    monkeypatch.setattr(doctor, "SELFCHECK", [sys.executable, "-c", code])
    monkeypatch.setenv(variable, value)
    status, out, _ = command("doctor")
    assert (status == 1) == (f"FAIL {variable}={value} " in out) == shut_out


def test_a_list_of_plugins_that_leaves_no_platform_fails(command, monkeypatch):
    code = f"print({json.dumps(HEALTHY | {'platform': 'unknown'})!r})"
    monkeypatch.setattr(doctor, "SELFCHECK", [sys.executable, "-c", code])
    monkeypatch.setenv("SGLANG_PLUGINS", "sglang_spec")
    status, out, _ = command("doctor")
    assert status == 1
    assert "add sglang_spec_cpu" in out


@pytest.mark.parametrize(
    ("weight_bytes", "reverse", "expected", "text"),
    [
        (80, False, 0, "ok   The drafter's weights are 8%"),
        (600, False, 0, "choose a smaller drafter"),
        (80, True, 1, "another tokenizer"),
    ],
)
def test_a_pair_of_models(command, model, make_model, weight_bytes, reverse, expected, text):
    small = make_model(weight_bytes, reverse=reverse)
    status, out, _ = command("doctor", "--skip-install", "--model", model, "--draft-model", small)
    assert status == expected
    assert text in out


def test_a_target_fails_only_if_no_drafter_is_up(command, serve):
    target = serve("target")
    target.drafters.append({"address": "b", "up": False, "reason": "tokenizer: \x1b[2J"})
    status, out, _ = command("doctor", "--skip-install", "--url", target.url)
    assert status == 0
    assert r"warn Drafter b is down: tokenizer: \x1b[2J" in out
    assert "the target's family" in out
    del target.drafters[0]
    assert command("doctor", "--skip-install", "--url", target.url)[0] == 1


def test_what_keeps_running_servers_from_gaining_is_named(command, serve):
    target, drafter = serve("target"), serve("draft")
    target.settings["state"] = "shadow"
    target.counters = {"draft_tokens.accepted": 10, "draft_tokens.rejected": 990}
    target.counters |= {"rounds.plain": 900, "rounds.parallel": 100}
    _, out, _ = command("doctor", "--skip-install", "--url", target.url, "--url", drafter.url)
    for warning in ("Its state is shadow", "1% of the draft", "90% of its rounds", "No target"):
        assert f"warn {warning}" in out


def test_a_drafter_that_is_up_but_of_no_use_is_named(command, serve):
    target = serve("target")
    target.parse = {"score": "likelihood", "draft_model": "org/small"}
    assert "warn" not in command("doctor", "--skip-install", "--url", target.url)[1]
    target.drafters[0] |= {"room": 0, "model": "other"}
    _, out, _ = command("doctor", "--skip-install", "--url", target.url)
    assert "warn PARSE was calibrated with org/small" in out
    assert "warn Drafter zmq://mock:1 is up, but takes no requests" in out


def test_a_plain_server_and_a_stopped_one_both_fail(command, serve):
    plain, stopped = serve(), serve()
    stopped.__exit__()
    status, out, _ = command("doctor", "--skip-install", "--url", stopped.url, "--url", plain.url)
    assert status == 1
    assert "No answer from" in out
    assert "neither a target nor a drafter" in out


def test_a_wrong_key_is_told_from_a_missing_one(command, serve, monkeypatch):
    argv = ("doctor", "--skip-install", "--url", serve("target", api_key="right").url)
    assert "wants a key" in command(*argv)[1]
    monkeypatch.setenv("SGLANG_SPEC_API_KEY", "mistaken")
    status, out, _ = command(*argv)
    assert status == 1
    assert "refused the key in SGLANG_SPEC_API_KEY:" in out
    assert "mistaken" not in out


def test_a_server_with_its_own_key_is_sent_no_other(command, serve, monkeypatch):
    ours, theirs = serve("target", api_key="ours"), serve("draft", api_key="theirs")
    argv = ("doctor", "--skip-install", "--url", ours.url, "--url", theirs.url)
    variable = f"SGLANG_SPEC_API_KEY_127_0_0_1_{theirs.http.server_port}"
    monkeypatch.setenv("SGLANG_SPEC_API_KEY", "ours")
    monkeypatch.setenv("SGLANG_SPEC_ADMIN_KEY", "our admin")
    assert variable in command(*argv)[1]
    theirs.authorizations.clear()
    for key, expected in (("stale", 1), ("theirs", 0)):
        monkeypatch.setenv(variable, key)
        assert command(*argv)[0] == expected
    assert theirs.authorizations == {"Bearer stale", "Bearer theirs"}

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
        (80, True, 0, "so its drafts will be translated"),
    ],
)
def test_a_pair_of_models(command, model, make_model, weight_bytes, reverse, expected, text):
    small = make_model(weight_bytes, reverse=reverse)
    status, out, _ = command("doctor", "--skip-install", "--model", model, "--draft-model", small)
    assert status == expected
    assert text in out


def test_a_translating_drafter_is_named_and_is_no_use_to_parse(command, serve):
    target = serve("target")
    target.parse, target.drafters[0]["translated"] = {"score": "likelihood"}, True
    status, out, _ = command("doctor", "--skip-install", "--url", target.url)
    assert (status, "translates its drafts" in out) == (0, True)
    assert "warn PARSE takes no answers" in out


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
    target.counters |= {"shadow_seconds.plain": 30, "shadow_seconds.speculative": 12}
    target.counters |= {"shadow_tokens.remote": 500, "shadow_tokens.memory": 100}
    target.counters |= {"shadow_tokens.none": 400, "shadow_tokens.head": 0}
    _, out, _ = command("doctor", "--skip-install", "--url", target.url, "--url", drafter.url)
    for warning in ("Its state is shadow", "1% of the draft", "No target"):
        assert f"warn {warning}" in out
    assert "busy" not in out  # totals since the launch say nothing about the present load
    for result in ("saved 18.0 s of that (2.50x", "foresaw: remote 50%, memory 10%."):
        assert result in " ".join(out.split())


def test_a_drafter_that_is_up_but_of_no_use_is_named(command, serve):
    target = serve("target")
    target.parse = {"score": "likelihood", "draft_model": "org/small"}
    assert "warn" not in command("doctor", "--skip-install", "--url", target.url)[1]
    target.drafters[0] |= {"state": "refusing", "model": "other"}
    _, out, _ = command("doctor", "--skip-install", "--url", target.url)
    assert "warn PARSE was calibrated with org/small" in out
    assert "warn Drafter zmq://mock:1 answers, but takes no requests" in out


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


@pytest.mark.parametrize(
    ("turned_away", "texts"),
    [
        ({"token": 7, "tls": 0}, ["7 (token)", "--spectre-token-file"]),
        ({"tokenizer": 2}, ["2 (tokenizer)", "the target's family"]),
        ({"version": 1}, ["1 (version)", "the same sglang-spec"]),
    ],
)
def test_a_drafter_says_whom_it_turns_away(command, serve, turned_away, texts):
    drafter = serve("draft")
    argv = ("doctor", "--skip-install", "--url", drafter.url)
    assert "Give a target --spectre-drafters" in command(*argv)[1]
    drafter.more_status = {"turned_away": turned_away}
    _, out, _ = command(*argv)
    assert all(text in out for text in texts)
    assert out.count("warn Attempts turned away") == 1
    assert "Give a target --spectre-drafters" not in out
    drafter.more_status["targets"] = [{}]
    assert "note Attempts turned away" in command(*argv)[1]


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_servers_limit_is_a_note(command, serve, role):
    server = serve(role)
    server.more_status = {"limit": {"cause": "tenants", "advice": "Raise --some-flag."}}
    status, out, _ = command("doctor", "--skip-install", "--url", server.url)
    assert status == 0
    assert "note What limits drafting: tenants\n       Raise --some-flag." in out


@pytest.mark.parametrize(
    ("fields", "expected", "text"),
    [
        ({"state": "up", "limit": None}, 0, "ok   Drafter zmq://mock:1 is up"),
        ({"state": "up", "limit": {"cause": "c", "advice": "Do this."}}, 0, "Do this."),
        ({"state": "paused"}, 0, "warn Drafter zmq://mock:1 is paused"),
        ({"state": "refusing"}, 0, "warn Drafter zmq://mock:1 answers, but takes no"),
        ({"state": "refusing", "up": False, "reason": "full: x"}, 0, "warn Drafter"),
        ({"state": "refusing", "up": False, "reason": "tokenizer: x"}, 1, "target's family"),
        ({"state": "down", "up": False, "reason": "http_port"}, 1, "not its --port"),
    ],
)
def test_a_target_tells_the_state_of_each_drafter(command, serve, fields, expected, text):
    target = serve("target")
    target.drafters[0] |= fields
    status, out, _ = command("doctor", "--skip-install", "--url", target.url)
    assert status == expected
    assert text in out


@pytest.mark.parametrize("key", ["secret\nsecond line", "\u201csecret\u201d"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(command, serve, monkeypatch, key):
    monkeypatch.setenv("SGLANG_SPEC_API_KEY", key)
    status, out, err = command("doctor", "--skip-install", "--url", serve("target").url)
    assert status == 2
    assert "SGLANG_SPEC_API_KEY must be one line" in err
    assert "secret" not in out + err

import argparse
import json
import os

import pytest
import yaml

from sglang_spec.config.access import Access
from sglang_spec.config.address import Address
from sglang_spec.config.declare import ConfigError
from sglang_spec.config.live import LIVE, NotPermitted, changed, settings_of
from sglang_spec.config.options import FLAGS, Options, add_flags, read_options
from sglang_spec.config.values import take_flags

SPECTRE = "--speculative-algorithm SPECTRE"
TARGET, DRAFT = (f"{SPECTRE} --spectre-role {role}" for role in ("target", "draft"))


def read(line):
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--speculative-algorithm")
    parser.add_argument("--admin-api-key")
    add_flags(parser)
    return read_options(parser.parse_args(line.split()))


def test_a_launch_with_no_flag_of_ours_has_no_role():
    assert read("") == read("--speculative-algorithm EAGLE") == Options()


def test_the_two_roles_meet_by_default():
    assert read(TARGET).addresses == read(DRAFT).addresses == (Address("zmq", "127.0.0.1", 30009),)


def test_addresses_are_listed_without_repeats():
    options = read(f"{TARGET} --spectre-drafters zmq://a:1,grpc://[::1]:2/,zmq://A:1,")
    assert list(map(str, options.addresses)) == ["zmq://a:1", "grpc://[::1]:2"]


@pytest.mark.parametrize("role", [TARGET, DRAFT])
def test_the_papers_spelling_names_one_zmq_address(role):
    options = read(f"{role} --spectre-zmq-addr ::1 --spectre-zmq-port 5")
    assert list(map(str, options.addresses)) == ["zmq://[::1]:5"]


def test_words_shares_and_switches_are_read():
    options = read(f"{TARGET} --spectre-verify-budget full --spectre-prompt-keep 0.1")
    assert (options.verify_budget, options.prompt_keep) == ("full", 0.1)
    assert read(f"{DRAFT} --no-spectre-draft-priority").draft_priority is False


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("mode", "fast", "auto|ordinary|parallel"),
        ("drafters", "tcp://a:1", "zmq://host:port"),
        ("drafters", "zmq://a", "zmq://host:port"),
        ("drafters", "zmq://a:99999", "zmq://host:port"),
        ("drafters", ",", "zmq://host:port"),
        ("verify-budget", "2", "auto, full or a share"),
        ("prompt-keep", "nan", "auto or a share"),
        ("max-batch-size", "1.5", "a whole number from 1"),
        ("tenant-slowdown", "10%", "a number from 0"),
    ],
)
def test_a_bad_value_is_named_with_what_is_expected(flag, value, expected):
    with pytest.raises(argparse.ArgumentError) as refusal:
        read(f"{TARGET} --spectre-{flag} {value}")
    assert all(part in str(refusal.value) for part in (f"--spectre-{flag}", value, expected))


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (SPECTRE, "needs --spectre-role"),
        ("--spectre-role target", "needs --speculative-algorithm SPECTRE"),
        (f"{DRAFT} --spectre-mode auto", "--spectre-mode is for --spectre-role target"),
        (f"{TARGET} --spectre-listen zmq://a:1", "--spectre-listen is for --spectre-role draft"),
        (f"{TARGET} --spectre-drafters zmq://a:1 --spectre-zmq-port 2", "not both"),
        (f"{TARGET} --spectre-zmq-addr tcp://a", "a bare host"),
        (f"{DRAFT} --spectre-state shadow", "Only a target can shadow"),
        (f"{DRAFT} --spectre-listen zmq://0.0.0.0:1", "open to the network"),
    ],
)
def test_flags_that_do_not_fit_together_stop_the_launch_with_advice(line, advice):
    with pytest.raises(ConfigError, match=advice):
        read(line)


@pytest.mark.parametrize("role", LIVE)
def test_a_servers_settings_can_be_put_back_as_they_were_read(role):
    options = Options(role=role)
    paused = changed(options, {"state": "paused"})
    assert paused.state == "paused"
    assert changed(paused, settings_of(options)) == options


@pytest.mark.parametrize(
    ("role", "settings", "advice"),
    [
        ("target", {"cost_profile": "a"}, "cannot be set here"),
        ("target", {"drafters": "zmq://a:1"}, "drafters: .* --admin-api-key"),
        ("target", {"drafters": ["zmq://a:1", "a:2"]}, "drafters: expected zmq://host:port"),
        ("target", {"drafters": None}, "drafters: expected"),
        ("target", {"drafters": [f"zmq://a:{n}" for n in range(1, 258)]}, "at most 256"),
        ("target", {"num_steps": 4}, "num_steps: expected a whole number from 1 to 3"),
        ("target", {"mode": None}, "mode: expected"),
        ("draft", {"mode": "auto"}, "cannot be set here"),
        ("draft", {"state": "shadow"}, "only a target can shadow"),
    ],
)
def test_a_bad_change_to_a_running_server_is_refused(role, settings, advice):
    with pytest.raises(ConfigError, match=advice):
        changed(Options(role=role, num_steps=3, num_draft_tokens=4), settings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spectre-state: on", "--spectre-state=on"),
        ("spectre_lookup: Off", "--spectre-lookup=off"),
        ("spectre-tree: false", "--spectre-tree=off"),
        ("spectre-draft-priority: false", "--no-spectre-draft-priority"),
        ("spectre-draft-priority: 'No'", "--no-spectre-draft-priority"),
        ("no-spectre-draft-priority: true", "--no-spectre-draft-priority"),
        ("spectre-insecure: yes", "--spectre-insecure"),
        ("spectre-insecure: 'false'", ""),
        ("spectre-drafters:\n- zmq://a:1\n- zmq://b:2", "--spectre-drafters=zmq://a:1,zmq://b:2"),
        ("spectre-record-layers: [0, 2]", "--spectre-record-layers=0,2"),
        ("spectre-token-file: ~/token", f"--spectre-token-file={os.path.expanduser('~/token')}"),
        ("spectre-parse-question: |\n  -Right?\n", "--spectre-parse-question=-Right?"),
        ("spectre-guesses:", ""),
    ],
)
def test_a_config_file_is_read_as_people_write_it(text, words):
    config = yaml.safe_load(f"port: 1\n{text}")
    assert take_flags(config, FLAGS) == words.split()
    assert config == {"port": 1}


@pytest.mark.parametrize("flag", FLAGS, ids=lambda flag: flag.name)
def test_every_default_and_every_choice_can_be_written_in_a_config_file(flag):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_flags(parser)

    def written(text):
        config = yaml.safe_load(f"{flag.spelling[2:]}: {text}")
        value = getattr(parser.parse_args(take_flags(config, FLAGS)), flag.dest)
        return flag.default if value is None else value

    if flag.parse is None:
        assert (written("true"), written("false")) == (True, False)
    elif isinstance(flag.default, tuple):
        assert not flag.default or written(list(map(str, flag.default))) == flag.default
    else:
        assert written(json.dumps(flag.default)) == flag.default
    for word in filter(str.islower, (flag.metavar or "").split("|")):
        assert written(word) == word


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("spectre-insecure: maybe", "spectre-insecure: expected true or false"),
        ("spectre-parse-verdicts: [Yes, No]", "in quotes"),
        ("spectre-token-file: [a, b]", "spectre-token-file: expected FILE"),
        ("spectre-drafters: [{host: a}]", "spectre-drafters: expected URL"),
    ],
)
def test_a_value_of_the_wrong_shape_is_named(text, advice):
    with pytest.raises(ConfigError, match=advice):
        take_flags(yaml.safe_load(text), FLAGS)


def test_a_new_drafter_is_held_to_what_a_launch_demands(tmp_path):
    (tmp_path / "token").write_text("a-long-secret-for-this-test")
    options = Options(
        role="target", has_admin=True, access=Access(token_file=str(tmp_path / "token"))
    )
    with pytest.raises(ConfigError, match="unencrypted"):
        changed(options, {"drafters": ["grpc://drafter.example:1"]})


def test_an_adapter_drafts_only_where_clients_cannot_load_it_for_themselves():
    with pytest.raises(ConfigError, match="--admin-api-key"):
        read(f"{DRAFT} --spectre-draft-adapter mine")
    with pytest.raises(NotPermitted, match="--admin-api-key"):
        changed(read(DRAFT), {"draft_adapter": "mine"})
    options = read(f"{DRAFT} --spectre-draft-adapter mine --admin-api-key key")
    assert changed(options, {"draft_adapter": "other"}).draft_adapter == "other"


def test_one_flag_makes_a_target_that_has_no_drafter():
    options = read("--spectre-remote never")
    assert (options.role, options.drafters) == ("target", ())

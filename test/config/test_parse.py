import argparse
import json
import shlex
from pathlib import Path

import pytest

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import add_flags, read_options
from sglang_spec.config.parse import Judging, Terms, Yield, terms_of

STORED = Path(__file__).with_name("data") / "parse-v1.json"


def options(line, model="org/large"):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    args = parser.parse_args(["--spectre-role", "target", *shlex.split(line)])
    return read_options(
        argparse.Namespace(**vars(args), speculative_algorithm="SPECTRE", model_path=model)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_calibration_sets_how_the_server_judges(tmp_path, encoding):
    (file := tmp_path / "parse.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    found = options(f"--spectre-parse all --spectre-parse-calibration {file}", "/models/large")
    assert found.judging == Judging("verdict", 0.9, "Right?", ("Aye", "Nay"), 16, resume=False)


def test_a_stored_calibration_of_the_second_format_keeps_its_resuming_and_its_yield():
    file = STORED.with_name("parse-v2.json")
    found = options(f"--spectre-parse all --spectre-parse-calibration {file}")
    assert found.judging == Judging("likelihood", 0.25, gap=16, resume=True)
    assert found.parse_yield == Yield(18.5, 1.25)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model": "org/other"}, "", "is for org/other, not org/large"),
        ({"model": "org/large-chat"}, "", "is for org/large-chat, not org/large"),
        ({"judging": None}, "", "no threshold both safe and faster"),
        ({"version": 3}, "", "has format 3"),
        ({"version": "1"}, "", "has format '1'"),
        ({"judging": {"threshold": 7}}, "", "threshold"),
        ({}, "--spectre-parse-gap 8", "Remove --spectre-parse-gap"),
    ],
)
def test_a_calibration_that_cannot_be_used_says_why(tmp_path, changes, flags, cause):
    (file := tmp_path / "parse.json").write_text(
        json.dumps(json.loads(STORED.read_text()) | changes)
    )
    with pytest.raises(ConfigError, match=cause):
        options(f"--spectre-parse all --spectre-parse-calibration {file} {flags}")


def test_a_setting_of_parse_does_not_turn_it_on():
    assert options("").parse == "off"
    with pytest.raises(ConfigError, match="needs --spectre-parse request or all"):
        options("--spectre-parse-threshold 0.5")


def test_a_head_needs_no_drafter_unless_parse_does():
    assert options("--spectre-dspark-path head").drafters == ()
    assert options("--spectre-dspark-path head --spectre-parse all").drafters
    assert options("--spectre-dspark-path head --spectre-zmq-port 7").drafters[0].port == 7


@pytest.mark.parametrize(
    ("fields", "default", "terms"),
    [
        ({}, False, None),
        ({"spectre_parse_threshold": 0.1}, False, None),
        ({"spectre_parse": False}, True, None),
        ({"other": [1]}, True, Terms("likelihood", 0.6)),
        ({"spectre_parse": True, "spectre_parse_threshold": 0}, False, Terms("likelihood", 0)),
        ({"spectre_parse_score": "verdict"}, True, Terms("verdict", 0.997)),
        ({"spectre_parse_resume": True}, True, Terms("likelihood", 0.6, resume=True)),
        ({"spectre_parse": "audit"}, False, Terms("likelihood", 0.6, audit=True)),
    ],
)
def test_what_a_request_asks(fields, default, terms):
    assert terms_of(fields, Judging(threshold=0.6), default=default) == terms

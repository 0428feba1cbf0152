"""A calibration from start to end, against a target whose answers are made up."""

import json
import types

import pytest

from sglang_spec.cli.calibrate import command, trial
from sglang_spec.cli.client import DrafterLink, Status
from sglang_spec.cli.generate import Answer
from sglang_spec.cli.main import main
from sglang_spec.config.parse import read_calibration

RIGHT, WRONG, LENGTH = 7, 8, 20


class Target:
    """Drafts of even examples are right and likely; those of odd ones wrong and unlikely."""

    url = "made-up"

    def __init__(self):
        self.asked, self.breaks_after, self.wrong_when_live = 0, None, False

    def require(self, _role):
        return Status("target", drafters=[DrafterLink("a", True, "small")], parse={})

    def model_info(self):
        return {"model_path": "large"}

    def wait_for_drafter(self):
        pass

    async def generate(self, _session, _client, request):
        self.asked += 1
        if self.asked == self.breaks_after:
            raise KeyboardInterrupt
        number, fields = request.input_ids[0], request.custom_params
        draft = [1] * (LENGTH - 1) + [WRONG if number % 2 else RIGHT]
        score, tokens = (0.2 if number % 2 else 0.8) + number / 1e4, [0] * LENGTH + [RIGHT]
        report = {"draft": draft, "boundaries": [LENGTH], "is_finished": True}
        report |= {"scores": {"likelihood": [score], "verdict": [0.5]}, "judged_rows": LENGTH}
        report |= {"drafted_tokens": LENGTH, "draft_seconds": 0.1, "judge_seconds": 0.1}
        report |= {"segments": [[LENGTH]], "passes": 1}
        meta = {"spectre_parse": report}
        seconds = 1.8 if fields["spectre_parse"] is False else 2
        if fields["spectre_parse"] is True and score >= fields["spectre_parse_threshold"]:
            tokens, seconds = [0, WRONG] if self.wrong_when_live else [0, *draft], 0.2
            meta["spectre_judged_tokens"] = LENGTH
        chunks = [(0, 1), (seconds, LENGTH)]
        return Answer(request, 0, chunks, tokens, "", meta)


@pytest.fixture
def target(monkeypatch, tmp_path):
    made_up = Target()
    tokenizer = types.SimpleNamespace(
        encode=lambda messages, **_: [int(messages[0]["content"])], decode=lambda ids: str(ids[-1])
    )
    monkeypatch.setattr(command, "Client", lambda _url: made_up)
    monkeypatch.setattr(command.models, "Tokenizer", lambda _model: tokenizer)
    monkeypatch.setattr(trial, "generate", made_up.generate)
    monkeypatch.chdir(tmp_path)
    write({"prompt": str(number), "answer": RIGHT} for number in range(300))
    return made_up


def write(rows):
    with open("examples.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def calibrate(*flags):
    return main(
        ["calibrate", "parse", "--examples", "examples.jsonl", "--target-url", "x:1", *flags]
    )


def test_the_score_that_separates_is_chosen_and_checked_on_held_out_examples(target):
    assert calibrate() == 0
    calibration = read_calibration("parse.json")
    assert calibration.judging.score == "likelihood"
    assert 0.8 <= calibration.judging.threshold < 0.82
    assert (calibration.evidence["held_out"]["count"], calibration.draft_model) == (75, "small")
    assert (calibration.version, calibration.judging.resume) == (2, True)
    assert calibration.mean_yield.seconds == pytest.approx(0.2)
    share = calibration.mean_yield.tokens / LENGTH
    assert calibration.evidence["served_speedup"] == pytest.approx(1.8 / (2 - 1.8 * share))


def test_without_resuming_it_writes_a_file_that_the_first_release_reads(target):
    assert calibrate("--no-resume") == 0
    calibration = read_calibration("parse.json")
    assert (calibration.version, calibration.judging.resume) == (1, False)


def test_a_choice_that_fails_the_held_out_check_is_not_shipped(target, capsys):
    target.wrong_when_live = True
    assert calibrate() == 1
    assert "beyond the bound" in capsys.readouterr().out
    assert read_calibration("parse.json").judging is None


def test_a_drafter_that_translates_is_named_before_any_work(target, capsys):
    links = [DrafterLink("a", True, "small", translated=True)]
    target.require = lambda _role: Status("target", drafters=links, parse={})
    assert (calibrate(), target.asked) == (2, 0)
    assert "has the target's tokenizer" in capsys.readouterr().err


def test_examples_that_were_kept_from_drafters_are_not_sent(target, capsys):
    kept = {"answer": RIGHT, "custom_params": {"spectre": "local"}}
    write({"prompt": str(number)} | kept for number in range(9))
    assert (calibrate(), target.asked) == (2, 0)
    assert "kept from drafters: 9" in capsys.readouterr().err


def test_it_goes_on_after_an_interruption_that_left_half_a_line(target):
    target.breaks_after = 100
    assert calibrate("--no-resume") == 130
    with open("parse.json.progress", "a") as file:
        file.write('{"version": 1, "ke')
    assert calibrate("--no-resume") == 0
    assert target.asked == 1 + 225 + command.TIMED + 2 * 75


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"prompt": "1", "answer": "a"}, {"prompt": "2"}], [], 'examples.jsonl:2 has no "answer"'),
        ([{"prompt": "1", "answer": "a"}] * 9, [], "4 different examples"),
        ([], ["--output", "missing/parse.json"], "Cannot write"),
        ([], ["--output", "examples.jsonl"], "would overwrite"),
        ([], ["--plot", "missing/curve.png"], "Cannot write missing/curve.png"),
    ],
)
def test_bad_input_is_named_before_any_work(target, capsys, rows, flags, cause):
    write(rows)
    assert calibrate(*flags) == 2
    assert cause in capsys.readouterr().err
    assert not target.asked

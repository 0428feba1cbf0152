"""The files in data/ are parts of what a target wrote, on SGLang 0.5.23 or as they are named."""

import json
import pickle
from pathlib import Path

import pytest

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.prompts import read_prompts

DATA = Path(__file__).with_name("data")
LOG = (DATA / "server.log").read_text(encoding="utf-8")
GARE = "user\nOù est la gare?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="server.log"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_prompts(tmp_path / name)

    return read


def lines_with(words):
    return "".join(line for line in LOG.splitlines(True) if words in line)


def finished(meta=None, out=None, **request):
    meta = {"completion_tokens": 2, "finish_reason": {"type": "stop"}} | (meta or {})
    out = {"text": "Hi", "output_ids": [7, 2], "meta_info": meta} | (out or {})
    request = {"rid": "a", "text": "Hello", "sampling_params": {}} | request
    return json.dumps({"event": "request.finished", "obj": request, "out": out}) + "\n"


@pytest.mark.parametrize("name", ["server.log", "exported.log"])
def test_each_request_of_a_client_is_read_once(name, capsys):
    prompts = read_prompts(DATA / name)[:8]
    assert [len(prompt.input_ids) for prompt in prompts] == [37, 37, 31, 31, 31, 3, 0, 0]
    assert [prompt.messages[0]["content"] for prompt in prompts[-2:]] == ["One", "Other"]
    assert [prompt.options.get("n", 1) for prompt in prompts] == [1, 1, 2, 1, 1, 1, 1, 1]
    assert [n for n, prompt in enumerate(prompts) if prompt.kept_from_drafters] == [3, 4]
    assert prompts[0].messages[0]["content"].endswith(GARE)
    assert all(prompt.raw for prompt in prompts)
    # The second is a stream, whose exported record has only a monotonic time.
    waits = [prompt.arrived - prompts[0].arrived for prompt in prompts[1:3]]
    assert waits == pytest.approx([0.203, 0.419], abs=0.005)
    assert prompts[0].options["cache_salt"] == "<redacted>-5d1c09e2b7a4f386"
    assert "prediction" not in prompts[0].options
    assert not prompts[0].options["custom_params"]
    assert "prediction_(unlogged)" in capsys.readouterr().err


def test_a_log_has_the_answers_and_an_export_has_none():
    first = read_prompts(DATA / "server.log")[0].logged
    assert (first.text, first.output_ids) == ("Où est la", [63, 45586, 1264, 2618])
    assert not any(prompt.logged for prompt in read_prompts(DATA / "exported.log"))


def test_lower_levels_are_read_as_far_as_they_are_whole(capsys):
    last = read_prompts(DATA / "server.log")[-1]
    assert (len(last.input_ids), last.messages[0]["content"]) == (231, "")  # its text was cut
    assert "whole prompt (launch with --log-requests --log-requests-level 3" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace("\n[", "\n[pod/target-0/sglang] 2027-01-01T23:10:47.1Z ["),
        LOG + LOG.splitlines()[2][:200],
        lines_with('"request.received"'),
        lines_with('"request.finished"'),
        "".join(line[line.index("{") :] for line in lines_with('"event"').splitlines(True)),
    ],
    ids=["kubectl", "cut short", "received", "finished", "bare JSON"],
)
@pytest.mark.parametrize("name", ["server.log", "server.txt"])
def test_a_log_reads_the_same_however_it_was_collected(read, text, name):
    def asked(prompts):
        return [(p.input_ids or p.messages, p.options, p.spectre) for p in prompts]

    assert asked(read(text, name)) == asked(read(LOG))


def test_a_request_is_named_by_its_line_in_spite_of_progress_bars(read):
    assert read("Loading 0%\rLoading 100%\n" + lines_with("a0f5ec73"))[0].name == "server.log:2"


def test_the_lines_of_openai_requests_are_enough(read):
    prompts = read(lines_with('"request.received.openai"'))
    assert [(p.messages[0]["content"], p.spectre) for p in prompts[2:]] == [
        ("Two", None),
        ("Private", False),
        ("Header", False),
    ]


def test_a_prediction_goes_from_the_openai_line_to_its_request(read):
    body = {"messages": [{"content": "Edit"}], "custom_params": {"spectre_prediction": "Edited"}}
    sent = json.dumps({"event": "request.received.openai", "obj": body})
    sampling = {"custom_params": {"spectre_prediction": "0" * 32}}
    ours = finished(rid="b", text="<user>Edit<assistant>", sampling_params=sampling)
    other, edit = read(sent + finished() + ours)
    assert "prediction" not in other.options
    assert edit.options["prediction"] == {"type": "content", "content": "Edited"}


def test_a_stock_servers_salt_and_a_rid_that_is_used_again_are_kept(read):
    assert [p.options["cache_salt"] for p in read(finished(cache_salt="team") * 2)] == ["team"] * 2


@pytest.mark.parametrize(
    "record",
    [
        finished({"completion_tokens": 9}),
        finished({"finish_reason": {"type": "abort"}}),
    ],
    ids=["incremental", "aborted"],
)
def test_a_part_of_an_answer_is_no_answer(read, record):
    assert read(record)[0].logged is None


def test_an_export_that_is_joined_to_its_log_takes_nothing_from_it(read):
    logged = json.loads(finished()) | {"headers": {"x-spectre": "false"}}
    exported = {"request_parameters": json.dumps(logged["obj"])}
    [prompt] = read(json.dumps([logged, exported]))
    assert (prompt.spectre, prompt.logged.text) == (False, "Hi")


def test_the_server_may_have_kept_a_request_that_did_not_ask_for_it(read):
    sent, kept = (finished({"spectre": {"remote": x}}, rid=str(x)) for x in (True, False))
    assert [prompt.spectre for prompt in read(sent + kept)] == [None, "local"]


def test_the_samples_of_a_request_are_one_record_on_sglang_1_0_too():
    assert [prompt.options["n"] for prompt in read_prompts(DATA / "exported-1.0.1.log")] == [2]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (finished(image_data="cat.png"), "have an image"),
        (finished(session_params={"id": "s"}), "go on from a session"),
        (finished(sampling_params={"max_new_tokens": 0}), "ask for no text"),
        (finished(text=None, input_ids=[1] * 1024 + ["..."] + [1] * 1024), "were logged without"),
        ('{"request_parameters": 7}', "are not as SGLang wrote them"),
        ('{"event": "request.received", "obj": {"rid": "c", "text": "a"}}', "were refused or"),
        (finished({"finish_reason": {"type": "abort", "status_code": 400}}), "were refused or"),
    ],
    ids=["image", "session", "embedding", "cut", "damaged", "unanswered", "refused"],
)
def test_what_cannot_be_replayed_is_skipped_aloud(read, capsys, record, reason):
    assert len(read(finished(rid="b") + record)) == 1
    assert f"skipped records that {reason}" in capsys.readouterr().err


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("name", ["text.log", "text.txt", "dump.pkl"])
def test_a_text_log_or_a_dump_is_refused_with_the_flags_to_use(tmp_path, name):
    content = pickle.dumps(Trap()) if name == "dump.pkl" else (DATA / "text.log").read_bytes()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match="--log-requests-level 3 --log-requests-format json"):
        read_prompts(tmp_path / name)

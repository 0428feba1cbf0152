import json
from collections import Counter

import pytest

from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.prompts import Prompt, read_prompts

TEXT = "Où est\u2028la gare?"
USER = {"role": "user", "content": TEXT}
ANSWER = {"role": "assistant", "content": "Là."}
RECORDS = [
    {"question_id": 1, "category": "qa", "turns": [TEXT, "And then?"]},
    {"conversations": [{"from": "gpt", "value": "Hi"}, {"from": "human", "value": TEXT}]},
    {"messages": [USER, ANSWER]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]},
    {"custom_id": "a", "body": {"messages": [USER]}},
    [USER],
    {"prompt": TEXT},
    {"Question": TEXT, "answer": "4"},
    {"text": TEXT},
    TEXT,
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "p.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\r\n \r\n".join(["", *LINES, ""]), json.dumps(RECORDS, indent=2)],
    ids=["lines", "windows", "array"],
)
def test_every_format_reads_the_same_however_it_was_saved(read, text, encoding):
    assert [p.messages for p in read(text.encode(encoding))] == [[USER]] * len(RECORDS)


def test_a_conversation_keeps_its_history_up_to_the_last_question(read):
    history = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER]
    assert read(json.dumps({"messages": [*history, ANSWER]}))[0].messages == history


def test_a_conversation_with_no_question_is_skipped_aloud(read, capsys):
    assert len(read('"a"\n{"conversations": []}')) == 1
    assert "the first on line 2" in capsys.readouterr().err


def test_mt_bench_is_one_task(read):
    lines = [
        json.dumps({"category": c, "turns": ["a"]}) for c in ("math", "STEM", "math_reasoning")
    ]
    assert [p.task for p in read("\n".join(lines))] == ["chat", "chat", "math_reasoning"]


def test_prompts_are_named_by_their_place(read):
    assert [p.name for p in read('\n["a", "b",\n"c"]')] == ["p.jsonl:2", "p.jsonl:2#2", "p.jsonl:3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "secret"\n{"prompt": "b"}', "line 3: not JSON"),
        ('{"prompt": "a"}\n{"input": "secret"}', "line 2: found none of"),
        ('[\n{"prompt": "a"},\n{"prompt": 7}]', 'line 3: "prompt" is not text'),
        ('["a", " "]', 'line 1, item 2: "prompt" is empty'),
        ('{"turns": "secret"}', 'line 1: "turns" is not a list'),
        ('{"messages": [{"role": "system", "content": "secret"}]}', "no message is from the user"),
        ('{"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}', "is not text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('"a"\n"secret café"'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("\n\n", "holds no prompts"),
    ],
)
def test_bad_files_are_refused_by_line_without_quoting_them(read, content, message):
    with pytest.raises(CommandError, match=rf"p\.jsonl.*{message}") as refusal:
        read(content)
    assert "secret" not in str(refusal.value)


def draw(count, **sampling):
    prompts = [
        Prompt(f"{task}{n}", task, [{"role": "user", "content": task * n}])
        for task, size in {"a": 50, "b": 10, "c": 2}.items()
        for n in range(1, size + 1)
    ]
    encode = lambda messages: list(messages[0]["content"].encode())  # noqa: E731
    return sample(prompts + prompts[-1:], count, encode, SampleSettings(**sampling))


def test_a_sample_is_seeded_stratified_and_the_head_of_any_larger_one():
    assert Counter(request.task for request in draw(10)) == {"a": 4, "b": 4, "c": 2}
    assert draw(10) == draw(20)[:10] != draw(10, seed=1)
    assert len({request.seed for request in draw(10)}) == 10


def test_a_sample_keeps_to_the_lengths_and_has_no_repeats():
    names = sorted(request.name for request in draw(99, min_prompt_tokens=2, max_prompt_tokens=3))
    assert names == ["a2", "a3", "b2", "b3", "c2"]


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"question": "Q", "Answer": 0}, "0"),
        ({"prompt": "Q"}, ""),
        ({"turns": ["Q"], "reference": ["A", "B"]}, ""),
        (
            [
                {"role": r, "content": c}
                for r, c in zip(["user", "assistant"] * 2, "QARB", strict=True)
            ],
            "B",
        ),
        (
            {
                "conversations": [
                    {"from": r, "value": c}
                    for r, c in zip(["human", "gpt"] * 2, "QARB", strict=True)
                ]
            },
            "A",
        ),
    ],
)
def test_the_answer_is_the_one_to_the_question_that_is_taken(tmp_path, record, answer):
    (file := tmp_path / "examples.jsonl").write_text(json.dumps(record))
    assert read_prompts(file)[0].answer == answer

import csv
import gzip
import io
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
    {"conversation": [USER | {"hashed_ip": "x"}, ANSWER, USER]},
    {"conversation": [{"human": TEXT, "assistant": "Là."}]},
    {"instruction": TEXT, "input": "", "output": "Là.", "text": "Below is an instruction"},
    {"conversation": "c-17", "request": {"body": json.dumps({"messages": [USER]})}},
    TEXT,
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="p.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(path, **options)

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


FUNCTION = {"name": "find", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "find", "arguments": {"what": "gare"}}}
SYSTEM = {"role": "system", "content": "Be brief."}


def test_a_logged_request_keeps_all_that_shapes_its_answer(read, capsys):
    options = {
        "tools": [TOOL],
        "tool_choice": "required",
        "response_format": {"type": "json_object"},
        "prediction": {"type": "content", "content": "Là."},
        "stop": ["\n"],
        "temperature": 0.5,
    }
    logged = {"id": "1", "function": {"name": "find", "arguments": '{"what": "gare"}'}}
    result = {"role": "tool", "content": "Là.", "tool_call_id": "1"}
    body = options | {"system": "Be brief.", "max_completion_tokens": 9, "stream": True}
    body["messages"] = [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [logged]},
        result,
    ]
    body["extra_body"] = {"cache_salt": "[1]"}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    [prompt] = read(json.dumps(line))
    call = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "1"}]}
    assert list(prompt.turns()) == [[SYSTEM, USER, call, result]]
    assert prompt.options == options | {"max_tokens": 9, "cache_salt": "[1]"}
    assert capsys.readouterr().err == ""


def test_sharegpt_tools_become_openai_tools(read):
    turns = {"human": TEXT, "function_call": json.dumps(CALL["function"]), "observation": "Là."}
    record = {"conversations": [{"from": role, "value": value} for role, value in turns.items()]}
    [prompt] = read(json.dumps(record | {"tools": json.dumps([FUNCTION])}))
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert list(prompt.turns()) == [[USER], [USER, call, {"role": "tool", "content": "Là."}]]
    assert prompt.options == {"tools": [TOOL]}


def test_what_is_left_out_is_named(read, capsys):
    image = {"messages": [{"role": "user", "content": [{"image_url": "secret"}]}]}
    text = json.dumps([{"prompt": "a", "m": 4, "seed": "secret", "stop": "."}, image])
    assert read(text)[0].options == {"stop": "."}
    err = capsys.readouterr().err
    assert "not used: m, seed." in err
    assert "have an image or another part that is not text: 1" in err
    assert "secret" not in err
    read(text, uses_options=False)
    assert "not used: m, seed, stop." in capsys.readouterr().err


def test_an_alpaca_instruction_is_followed_by_its_input(read):
    [prompt] = read(json.dumps({"instruction": "Add.", "input": "1, 2", "output": "3"}))
    assert (prompt.messages[0]["content"], prompt.answer) == ("Add.\n\n1, 2", "3")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("above", ["", "sep=;\r\n", "Our prompts, by week\r\n\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_reads_the_same_however_it_was_saved(read, delimiter, above, encoding):
    long = 'Say "a, b; c"\n' + "d" * 200_000
    header = ["", " Prompt", "Max Tokens", "top_p", "tools"]
    rows = [header, [0, long, "9.0", "0,5", repr([TOOL])], [], ["", "", ""], header, [1, TEXT]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    first, second = read((above + text.getvalue()).encode(encoding), "P.CSV")
    assert (first.messages[0]["content"], first.options) == (
        long,
        {"max_tokens": 9, "top_p": 0.5, "tools": [TOOL]},
    )
    assert (second.messages, second.options) == ([USER], {})
    assert second.name == f"P.CSV:{7 + above.count(chr(10))}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '[INST] a, b\r\n\r\n"c" d \r\n'),
        ("p.txt", '{"prompt": "[INST] a, b"}\n"\\"c\\" d"'),
        ("p.csv", 'prompt\n[INST] a, b\n"""c"" d"'),
        ("p.csv", '```csv\nprompt\n[INST] a, b\n"""c"" d"\n```\n'),
        ("p.txt", '```\n[INST] a, b\n"c" d\n```'),
        ("p.jsonl", '```json\r\n{"prompt": "[INST] a, b"}\r\n"\\"c\\" d"\r\n```\r\n'),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_list_of_prompts_is_read_from_text_and_through_gzip(read, name, text, packed):
    prompts = read(gzip.compress(text.encode()), f"{name}.gz") if packed else read(text, name)
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["[INST] a, b", '"c" d']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "a,b\nsecret,1", "needs a header row that names one of"),
        ("p.csv", "id,prompt\n1,a\n2,secret, too", "line 3: not CSV .it has more cells"),
        ("p.csv", 'id,prompt\n1,"secret\n2,b', "line 2: not CSV"),
        ("p.csv", "prompt;max_tokens\nsecret;1.000", "line 2: .* separator of thousands"),
        ("p.gz", gzip.compress(b'"secret"')[:-9], "not a whole gzip file"),
    ],
)
def test_bad_tables_and_archives_are_refused(read, name, content, message):
    with pytest.raises(CommandError, match=message) as refusal:
        read(content, name)
    assert "secret" not in str(refusal.value)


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
        ('{"prompt": "a"}\n{"other": "secret"}', "line 2: found none of"),
        ('[\n{"prompt": "a"},\n{"prompt": 7}]', 'line 3: "prompt" is not text'),
        ('["a", " "]', 'line 1, item 2: "prompt" is empty'),
        ('{"turns": "secret"}', 'line 1: "turns" is not a list'),
        ('{"messages": [{"role": "system", "content": "secret"}]}', "no message is from the user"),
        ('{"messages": [{"role": "user", "content": [{"text": 7}]}]}', "is not text"),
        ('{"prompt": "a", "max_tokens": "secret"}', 'line 1: "max_tokens": Expected `int`'),
        ('{"prompt": "a", "tools": ["secret"]}', 'line 1: "tools": Expected `object`'),
        ('{"messages": [{"role": "assistant", "tool_calls": ["secret"]}]}', "a tool call needs"),
        ('{"prompt": "a", "temperature": NaN}', "must be from 0 to 100"),
        ("secret", "must end in .csv"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        (b"\x80\x04\x95\x81\x00\x00secret", "is not text in UTF-8"),
        ("\n\n", "holds no prompts"),
    ],
)
def test_bad_files_are_refused_by_line_without_quoting_them(read, content, message):
    with pytest.raises(CommandError, match=rf"p\.jsonl.*{message}") as refusal:
        read(content)
    assert "secret" not in str(refusal.value)


def encode(messages, **_):
    return list("".join(message["content"] for message in messages).encode())


def draw(count, **sampling):
    prompts = [
        Prompt(f"{task}{n}", task, [{"role": "user", "content": task * n}])
        for task, size in {"a": 50, "b": 10, "c": 2}.items()
        for n in range(1, size + 1)
    ]
    return sample(prompts + prompts[-1:], count, encode, SampleSettings(**sampling))


def test_a_sample_is_seeded_stratified_and_the_head_of_any_larger_one():
    assert Counter(request.task for request in draw(10)) == {"a": 4, "b": 3, "c": 3}
    assert draw(10) == draw(20)[:10] != draw(10, seed=1)
    assert len({request.seed for request in draw(10)}) == 10


def test_a_sample_keeps_to_the_lengths_and_keeps_repeats():
    names = sorted(request.name for request in draw(99, min_prompt_tokens=2, max_prompt_tokens=3))
    assert names == ["a2", "a3", "b2", "b3", "c2", "c2"]


def test_a_sample_in_order_is_the_head_of_the_file():
    assert [request.name for request in draw(3, in_order=True)] == ["a1", "a2", "a3"]


def turns_of(prompts, **settings):
    requests = sample(prompts, 9, encode, SampleSettings(in_order=True, **settings))
    return [[bytes(turn.input_ids).decode() for turn in request.turns] for request in requests]


def test_a_conversation_is_cut_where_it_outgrows_a_limit_and_repeats_no_turn(read):
    def chat(text):
        roles = ("user", "assistant")
        return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(text)]}

    prompts = read(json.dumps([chat("QA"), chat("QARBSC"), chat("XYZ")]))
    assert turns_of(prompts, max_turns=None) == [["Q"], ["QAR", "QARBS"], ["XYZ"]]
    for limit in ({"max_turns": 2}, {"max_prompt_tokens": 4}, {"context": 64 + 5}):
        assert turns_of(prompts[1:2], **{"max_turns": None} | limit) == [["Q", "QAR"]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [(99, 0.5), (64, 0)]), ({"max_new_tokens": 200, "temperature": 0}, [(99, 0), (200, 0)])],
)
def test_flags_cap_a_requests_length_and_replace_its_temperature(read, settings, expected):
    prompts = read('{"prompt": "a", "max_tokens": 99, "temperature": 0.5}\n"b"')
    requests = sample(prompts, 2, encode, SampleSettings(in_order=True, **settings))
    assert [(request.max_new_tokens, request.temperature) for request in requests] == expected


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"question": "Q", "Answer": 0}, "0"),
        ({"prompt": "Q"}, ""),
        ({"prompt": "Q", "reference": '["A"]'}, '["A"]'),
        ({"turns": ["Q"], "reference": ["A", "B"]}, "A"),
        ({"turns": ["Q"], "reference": [["A", "a"]]}, "A"),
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


def test_anthropic_and_responses_requests_become_openai_requests(read):
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {"what": "gare"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"text": "Là."}]}
    thought = {"type": "thinking", "thinking": "Hm."}
    anthropic = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            USER,
            {"role": "assistant", "content": [thought, {"type": "text", "text": "Wait."}, use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "find", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "find"},
        "max_tokens": 9,
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": TEXT}]},
            {"type": "reasoning", "summary": []},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "find",
                "arguments": '{"what": "gare"}',
            },
            {"type": "function_call_output", "call_id": "1", "output": "Là."},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "find"},
        "max_output_tokens": 9,
    }
    call = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL | {"id": "1"}]}
    expected = [SYSTEM, USER, call, {"role": "tool", "content": "Là.", "tool_call_id": "1"}]
    choice = {"type": "function", "function": {"name": "find"}}
    options = {"tools": [TOOL], "tool_choice": choice, "max_tokens": 9}
    prompts = read(json.dumps([anthropic, responses]))
    assert [(list(p.turns()), p.options) for p in prompts] == [([expected], options)] * 2


def test_a_responses_request_keeps_its_schema_and_needs_its_history(read, capsys):
    schema = {"name": "place", "schema": {"type": "object"}}
    asked = {"input": TEXT, "text": {"format": {"type": "json_schema", **schema}}}
    [prompt] = read(json.dumps([asked, {"input": "And?", "previous_response_id": "r"}]))
    assert prompt.messages == [USER]
    assert prompt.options == {"response_format": {"type": "json_schema", "json_schema": schema}}
    assert "go on from a session or a response" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("total", ["Total;;;50", ";;Grand Total:;50"])
def test_a_spreadsheet_is_read_by_its_column_without_its_total(read, encoding, total):
    texts = ["Où est l\u2019hôtel à 5 €?", "Total these: 1, 2"]
    rows = ["n;prompt;User message;cost", *(f"2;other;{text};25" for text in texts), total]
    prompts = read("\r\n".join(rows).encode(encoding), "p.csv", column="User message")
    assert [prompt.messages[0]["content"] for prompt in prompts] == texts
    assert prompts[0].options == {}


@pytest.mark.parametrize("column", ["Task", "Category", "URL"])
def test_a_column_may_have_the_name_of_a_label_and_is_then_no_label(read, column):
    [prompt] = read(f"{column}\n{TEXT}", "p.csv", column=column)
    assert (prompt.messages, prompt.task) == ([USER], "all")


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({}, None),
        ({"custom_params": {"spectre": True, "spectre_prediction": "a"}}, True),
        ({"custom_params": {"spectre": "off"}}, False),
        ({"custom_params": '{"spectre": 0}'}, False),
        ({"extra_body": {"custom_params": {"spectre": "local"}}}, "local"),
        ({"custom_params": {"spectre": False}, "body": {"custom_params": {}}}, False),
        ({"custom_params": {"Use_Spectre": True}}, False),
        ({"custom_params": {"spectre": "perhaps"}}, False),
        ({"custom_params": {"spectre": True}, "headers": {"X-Spectre": "local"}}, "local"),
        ({"headers": [["x-spectre", "false"]]}, False),
        ({"headers": [["X-Request-Id-Spectre", "local"]]}, "local"),
        ({"headers": {"X-Request-Id-Spectre": "true", "X-Request-Id-Spectre-Salt": "a"}}, True),
        ({"headers": {"X-Spectre": "true", "X-Spectre-Salt": "a"}}, True),
        ({"url": "/v1/chat/completions?spectre=false"}, False),
        ({"response": {"sglext": {"spectre": {"remote": False}}}}, "local"),
        ({"response": [{}, {"sglext": {"spectre": {"remote": False}}}]}, "local"),
        ({"meta_info": {"spectre": {"remote": True}}}, None),
        ({"tools": [{"name": "film", "parameters": {"spectre": {}}}]}, None),
    ],
)
def test_the_strictest_word_about_drafters_holds(read, fields, word):
    [prompt] = read(json.dumps({"prompt": "a"} | fields))
    assert (prompt.spectre, prompt.kept_from_drafters) == (word, word in (False, "local"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": TEXT, "completion": "Là."},
        {"messages": [USER, ANSWER, USER]},
        {"request": {"messages": [USER]}, "response": {"choices": [{"message": ANSWER}]}},
        {"prompt": TEXT, "response": {"body": {"choices": [{"text": "Là."}]}}},
        {"messages": [USER], "response": {"role": "assistant", "content": [{"text": "Là."}]}},
        {"input": TEXT, "response": {"text": {}, "output": [{"type": "reasoning"}, ANSWER]}},
    ],
)
def test_a_logged_answer_comes_with_all_that_was_before_it(read, record):
    logged = read(json.dumps(record))[0].logged
    assert (logged.messages, logged.text) == ([USER], "Là.")


def test_the_last_reply_is_the_logged_answer_and_a_reference_is_none(read):
    turns = [USER, ANSWER, USER, ANSWER | {"content": "Ici."}]
    talk, test = read(json.dumps([{"conversation": turns}, {"prompt": "a", "answer": "b"}]))
    assert (talk.logged.messages, talk.logged.text, test.logged) == (turns[:3], "Ici.", None)

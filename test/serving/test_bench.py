"""`sglang-spec bench` reads SGLang's real chat route as it reads the mock's."""

import json

from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.client import ADMIN_KEY_VARIABLE
from sglang_spec.cli.main import main
from support.served import ADMIN_KEY

KEY = "a_key_that_the_grammar_forces_for_many_tokens"
SCHEMA = {"type": "object", "properties": {KEY: {"type": "string"}}, "required": [KEY]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
RECORD = {"turns": ["Hello", "Again"], "response_format": FORMAT, "cache_salt": "bench"}


def test_a_conversation_with_a_schema_is_replayed(target, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, ADMIN_KEY)
    (prompts := tmp_path / "log.jsonl").write_text(json.dumps(RECORD | {"max_tokens": 10}))
    flags = {"target-url": target.url, "prompts": prompts, "output": tmp_path / "r.json"}
    flags |= {"repeats": 1, "variant": "on:verify_budget=full"}
    assert main(["bench", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    assert " grammar " in capsys.readouterr().out
    first, second = Results.read(tmp_path / "r.json").runs[1].requests
    assert first.output_tokens == second.output_tokens == 10
    assert 0 < first.verify_ct <= 9
    assert second.prompt_tokens > first.prompt_tokens + 10

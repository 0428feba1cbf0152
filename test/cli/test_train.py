import asyncio
import functools
import json
import types

import pytest
import torch
import transformers
from safetensors.torch import save_file

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Answer
from sglang_spec.cli.main import main
from sglang_spec.cli.train import answers, live, sizes
from support.served import SMALL

RECIPE = answers.Recipe(1, "org/large", (1, 2), 10, 0.0)


@pytest.mark.parametrize(
    ("count", "flags", "cause"),
    [
        (3, [], "takes 8 different prompts, and there are 3"),
        (9, ["--target-layers", "29"], "from 0 to 28"),
        (9, ["--cache-gb", "0.0001"], "9 prompts are left out"),
        (9, ["--max-new-tokens", "9000"], "leaves no room for a prompt"),
        (9, ["--cache", "/dev/null/cache"], "Cannot write"),
    ],
)
def test_bad_input_is_named_before_a_server_starts(tmp_path, capsys, count, flags, cause):
    (file := tmp_path / "prompts.jsonl").write_text(json.dumps([f"Say {n}" for n in range(count)]))
    words = ["--model", SMALL, "--prompts", str(file), "--output", str(tmp_path / "head")]
    assert main(["train", "dspark", *words, *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.log"))


def test_a_quantized_target_is_named_before_it_answers(command, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "model")
    table = torch.zeros(4, 4, dtype=torch.int8)
    save_file({"model.embed_tokens.weight": table}, tmp_path / "model/model.safetensors")
    (tmp_path / "prompts.jsonl").write_text(json.dumps([f"Say {n}" for n in range(9)]))
    words = ["--model", "model", "--prompts", "prompts.jsonl", "--output", "head"]
    status, _, err = command("train", "dspark", *words)
    assert (status, "has a quantized embed_tokens.weight" in err) == (2, True)


def test_a_seed_that_torch_cannot_take_is_named_at_once(command):
    status, _, err = command("train", "dspark", "--seed", 2**64)
    assert (status, "--seed: expected a whole number" in err) == (2, True)


def test_a_server_may_name_its_model_by_its_folder_in_the_hubs_cache():
    info = {"model_path": "/hub/models--org--large/snapshots/0a1b"}
    server = types.SimpleNamespace(url="x", model_info=lambda: info)
    live.require_model(server, "org/large", "--model")
    with pytest.raises(CommandError, match="but --model is org/small"):
        live.require_model(server, "org/small", "--model")


def test_a_cache_that_was_made_otherwise_is_not_mixed_in(tmp_path):
    answers.Cache(tmp_path, RECIPE, 1, 1).open()
    with pytest.raises(CommandError, match=r"layers \(1, 2\), not \(1, 3\)"):
        answers.Cache(tmp_path, answers.Recipe(1, "org/large", (1, 3), 10, 0.0), 1, 1).open()


@pytest.mark.parametrize("states_are_late", [False, True])
def test_the_cache_stays_within_its_bound_with_many_answers_under_way(
    tmp_path, monkeypatch, states_are_late
):
    cache = answers.Cache(tmp_path, RECIPE, 100_000, 1000)

    async def generate(_session, _client, request, **_):
        await asyncio.sleep(0)
        record = functools.partial(cache.path(request).write_bytes, bytes(8000))
        # Late for every other answer, so that a worker looks for room while another one waits.
        if states_are_late and request.input_ids[0] % 2:
            asyncio.get_running_loop().call_later(0.01, record)
        else:
            record()
        return Answer(request, 0, output_ids=[1, 2])

    monkeypatch.setattr(answers, "generate", generate)
    monkeypatch.setattr(answers.launch, "bring_up", lambda _servers: None)
    files = answers.collect(cache, [cache.request("", [n, 1]) for n in range(50)], [], 20)
    assert 85_000 < sum(file.stat().st_size for file in files) <= 100_000


def test_the_layers_are_deepspecs_for_its_own_target():
    assert sizes.spread_layers(36) == (1, 9, 17, 25, 33)
    assert sizes.spread_layers(2) == (0,)

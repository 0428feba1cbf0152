import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from training import logs
from training.logs import ANIMALS, COLOURS

from sglang_spec.cli.generate import Answer
from sglang_spec.cli.train import answers
from sglang_spec.training import adapter
from support import tiny_models

STORED = Path(__file__).with_name("data") / "v1"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def weights(folder):
    return load_file(Path(folder, adapter.WEIGHTS_FILE))


def answer_with(model, folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt")
    [tokens] = peft.PeftModel.from_pretrained(base, folder).generate(**inputs, max_new_tokens=6)
    return tokenizer.decode(tokens[-6:])


@pytest.fixture
def asked(tiny, monkeypatch):
    """Stands in for a launched target. Gives the prompts that it is sent."""
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(tiny), []

    async def generate(_session, _client, request, **_):
        prompts.append(tokenizer.decode(request.input_ids))
        return Answer(request, 0, output_ids=tokenizer.encode(COLOURS))

    monkeypatch.setattr(answers, "generate", generate)
    monkeypatch.setattr(answers.launch, "bring_up", lambda _servers: None)
    return prompts


def test_it_learns_from_logs_with_no_target_and_peft_opens_the_result(train, tiny, asked):
    assert train([*logs.of(COLOURS), {"prompt": "This was aborted."}], "new")[0] == 0
    report = logs.report(Path("new"))
    assert report["earlier_hit_rates"]["none"] < 0.1 < 0.8 < report["hit_rate"]
    assert (report["answers"], asked) == ({"training": 8, "testing": 4}, [])
    assert len({file.stat().st_mode for file in Path("new").iterdir()}) == 1
    turns = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\nSay list 77.<|im_end|>\n"
    assert answer_with(tiny, "new", f"{turns}<|im_start|>assistant\n") == COLOURS
    status, printed = train(logs.of(COLOURS), "new")
    assert (status, "holds a finished model" in printed) == (2, True)


def test_no_gain_is_a_failure(train):
    status, printed = train(logs.of(COLOURS), "new", "--learning-rate", "1e-8")
    assert (status, "no better" in printed) == (1, True)


def test_kept_requests_are_neither_sent_nor_trained_on(train, asked):
    kept = [
        {"prompt": "A secret.", "custom_params": {"spectre": False}},
        {"prompt": "A secret too.", "response": ANIMALS, "custom_params": {"spectre": "local"}},
    ]
    status, printed = train([*kept, *logs.of(None)], "with")
    assert (status, "kept from drafters: 2" in printed) == (0, True)
    assert len(asked) == 12
    assert not any("secret" in prompt for prompt in asked)
    assert not Path("with/cache").exists()
    train(logs.of(COLOURS), "without")
    torch.testing.assert_close(weights("with"), weights("without"))


def test_only_its_own_files_are_deleted_with_the_cache(train, asked):
    Path("new/cache").mkdir(parents=True)
    Path("new/cache/notes.txt").touch()
    assert train(logs.of(None), "new")[0] == 0
    assert [file.name for file in Path("new/cache").iterdir()] == ["notes.txt"]


def test_the_target_is_asked_once_for_replies_that_are_not_its_own(train, asked):
    for output in ("first", "second"):
        assert train(logs.of(ANIMALS), output, "--ask", "--cache", "kept")[0] == 0
    assert len(asked) == 12
    train(logs.of(COLOURS), "logged")
    torch.testing.assert_close(weights("second"), weights("logged"))


def test_a_run_that_is_stopped_ends_as_if_it_had_not_been(train, monkeypatch):
    train(logs.of(COLOURS), "whole")
    batch = adapter.AdapterTrainer._batch
    with monkeypatch.context() as patch:
        patch.setattr(adapter.AdapterTrainer, "_batch", lambda t: batch(t) if t.step < 9 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(logs.of(COLOURS), "stopped", "--save-every", 0)
    status, printed = train(logs.of(ANIMALS), "stopped")
    assert (status, "had other answers" in printed) == (2, True)
    status, printed = train(logs.of(COLOURS), "stopped")
    assert (status, "Going on from step 9" in printed) == (0, True)
    torch.testing.assert_close(weights("stopped"), weights("whole"))


def test_it_goes_on_from_an_adapter_of_the_first_format_and_must_beat_that(train):
    status, _ = train(logs.of(COLOURS), "same", "--go-on", STORED, "--learning-rate", "1e-8")
    report, stored = logs.report(Path("same")), logs.report(STORED)
    assert report["hit_rate"] == report["earlier_hit_rates"][str(STORED)] == stored["hit_rate"] == 1
    assert status == 1
    assert train(logs.of(ANIMALS), "newer", "--go-on", STORED)[0] == 0
    assert logs.report(Path("newer"))["earlier_hit_rates"][str(STORED)] < 0.1


def test_a_drafter_of_another_family_learns_too(train, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    other = tiny_models.qwen3(tmp_path / "other", tokenizer=tokenizer, vocab_size=len(tokenizer))
    assert train(logs.of(COLOURS), "new", "--draft-model", other)[0] == 0
    prompt = f"{SYSTEM}\n\nQuestion:\nSay list 77.\n\nAnswer:\n"
    assert answer_with(other, "new", prompt) == COLOURS


@pytest.mark.slow
def test_two_processes_train_one_adapter(tiny, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "sglang_spec.cli"]
    words = logs.command(tiny, logs.of(COLOURS), tmp_path, "new", "--epochs", 8)
    subprocess.run([*torchrun, *words], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert logs.report(tmp_path / "new")["hit_rate"] > 0.8


@pytest.mark.parametrize(
    ("count", "flags", "cause"),
    [
        (7, [], "takes 8 answers to different prompts, and there are 7"),
        (9, ["--go-on"], "need --drafter-url"),
        (9, ["--go-on", "nowhere"], "Cannot read the adapter in nowhere"),
        (9, ["--draft-model", "openai-community/gpt2"], "the layers that SGLang adapts"),
        (9, ["--output", "/dev/null/new"], "Cannot write"),
    ],
)
def test_bad_input_is_named_before_training(train, count, flags, cause):
    status, printed = train(logs.of(COLOURS, count), "new", *flags)
    assert (status, cause in printed, "Training ..." in printed) == (2, True, False)


@pytest.mark.parametrize("fault", ["another model's", "damaged weights", "damaged settings"])
def test_an_adapter_that_does_not_fit_is_named(train, tmp_path, fault):
    other = tiny_models.qwen3(tmp_path / "other", hidden_size=64)
    tiny_models.adapter_for(other, tmp_path / "old")
    if fault == "damaged weights":
        Path("old", adapter.WEIGHTS_FILE).write_bytes(b"cut")
    if fault == "damaged settings":
        Path("old", adapter.CONFIG_FILE).write_text(json.dumps({"r": 2}))
    status, printed = train(logs.of(COLOURS), "new", "--go-on", "old")
    assert (status, "old is not an adapter for this model" in printed) == (2, True)

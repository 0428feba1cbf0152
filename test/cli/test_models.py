import types

import huggingface_hub

from sglang_spec.cli import models


def test_a_download_takes_what_a_server_needs_and_the_weights_last(monkeypatch):
    needed = ["config.json", "merges.txt", "model.safetensors.index.json", "tokenizer.json"]
    others = ["README.md", "trainer_state.json", "onnx/config.json", "pytorch_model.bin"]
    files = [types.SimpleNamespace(rfilename=n) for n in ["a.safetensors", *others, *needed]]
    fetched = []
    listing = types.SimpleNamespace(siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda _: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: fetched.append(name))
    models.download("an-owner/a-model")
    assert fetched == [*needed, "a.safetensors"]


def test_the_context_length_of_a_model_with_no_rope_parameters(tmp_path):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 9, "rope_parameters": null}')
    assert models.context_length(str(tmp_path)) == 9

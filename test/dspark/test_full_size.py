"""The heads that DeepSpec publishes for Qwen3. `data/README.md` says how their shapes were got."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sglang_spec.dspark import checkpoint, config
from sglang_spec.dspark.drafting import Drafting
from sglang_spec.dspark.model import Head

HEADS = json.loads((Path(__file__).with_name("data") / "full-size.json").read_bytes())


@pytest.fixture(params=HEADS)
def shapes(request, tmp_path):
    (tmp_path / config.CONFIG_FILE).write_text(json.dumps(HEADS[request.param]["config"]))
    return HEADS[request.param]["tensors"]


def test_our_head_has_exactly_their_tensors(shapes, tmp_path):
    description, _ = config.read(tmp_path)
    vocabulary = torch.arange(description.vocab_size)
    with torch.device("meta"):
        head = Head(description, vocabulary)
    ours = {name: list(tensor.shape) for name, tensor in head.state_dict().items()}
    ours["markov_head.markov_w1.weight"][0] -= (
        1  # loading adds a row for tokens that it never drafts
    )
    assert ours == shapes


@pytest.mark.slow
def test_random_weights_load_and_draft_a_whole_block(shapes, tmp_path):
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(2**20 + 1)).bfloat16()
    sizes = {name: torch.Size(shape) for name, shape in shapes.items()}
    weights = tmp_path / config.WEIGHTS_FILE
    save_file(
        {k: noise.tile(s.numel() // 2**20 + 1)[: s.numel()].view(s) for k, s in sizes.items()},
        weights,
    )
    drafting = Drafting(*checkpoint.load(tmp_path), "cpu")
    weights.unlink()
    drafting.reserve(16)
    slots = torch.arange(1, 9)
    drafting.read(slots, slots - 1, torch.randn(8, shapes["fc.weight"][1]))
    forest = drafting.launch(slots[None], torch.tensor([[0, 8, 42]]), 8, [None], 7, 0.0).forest()
    assert set(forest.position) == set(range(9, 16))
    assert ((forest.confidence > 0) & (forest.confidence < 1)).all()

import json
import types
from pathlib import Path

import pytest
import torch
from dspark import heads
from safetensors.torch import load_file, save_file

from sglang_spec.config.declare import ConfigError
from sglang_spec.dspark import checkpoint, config
from sglang_spec.dspark.drafting import Drafting
from sglang_spec.dspark.features import Sample
from sglang_spec.protocol.messages import Sampling

DATA = Path(__file__).with_name("data")


def drafts(folder, sample, anchors, sampling=None):
    """First choices, as a server makes them: from scattered slots, for several texts at once."""
    drafting = Drafting(*checkpoint.load(folder), "cpu")
    drafting.reserve(64)
    slots = torch.randperm(64, generator=torch.Generator().manual_seed(0))[: len(sample.features)]
    for part in torch.arange(len(slots)).split(7):
        drafting.read(slots[part], part, sample.features[part])
    texts = torch.tensor([(0, n, sample.tokens[n]) for n in anchors])
    samplings = [sampling] * len(texts)
    pending = drafting.launch(slots[None], texts, max(anchors), samplings, heads.BLOCK, 0.0)
    (lengths, forest), chains = pending.forest(), []
    assert lengths.tolist() == [anchor + 1 for anchor in anchors]
    for end, count in zip(forest.counts.cumsum(), forest.counts, strict=True):
        parents, node = forest.parents[end - count : end].tolist(), 0
        chains.append([])
        while node in parents:
            node = parents.index(node) + 1
            chains[-1].append(int(forest.tokens[end - count + node - 1]))
    return chains


def test_a_served_head_drafts_what_training_would_score(saved, scrambled, files):
    sample, anchors, checked = Sample.load(files[0]), [6, 13, 22], 0
    for anchor, chain in zip(anchors, drafts(saved, sample, anchors), strict=True):
        tokens = torch.tensor(chain)
        sample.tokens[anchor + 1 : anchor + 1 + len(tokens)] = tokens
        logits = scrambled.predict([sample], torch.tensor([[anchor]])).logits[0, 0, : len(tokens)]
        chosen = logits.gather(1, scrambled.head.numbers[tokens][:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.03 * logits.std()  # serving is in bfloat16
        checked += len(tokens)
    assert checked >= 9


def test_a_sampled_draft_follows_its_seed(saved, files):
    sample = Sample.load(files[0])
    first = [drafts(saved, sample, [9], Sampling(s, 50.0, 0, 1, 0)) for s in (1, 1, 2)]
    assert first[0] == first[1] != first[2]


def test_without_our_notes_a_head_drafts_the_same_from_the_whole_vocabulary(saved, files):
    sample = Sample.load(files[0])
    short = drafts(saved, sample, [9])
    (saved / config.NOTES_FILE).unlink()
    assert len(checkpoint.load(saved)[0].vocabulary) == heads.VOCABULARY
    assert drafts(saved, sample, [9]) == short


def test_a_head_in_the_published_format_computes_what_its_makers_code_did():
    """`data/README.md` says where the files come from."""
    head, notes = checkpoint.load(DATA / "published")
    case, head = load_file(DATA / "published-outputs.safetensors"), head.float()
    length = torch.tensor([[len(case["features"])]])
    context = head.context(case["features"], torch.arange(length.item()))
    hidden = head.blocks(case["previous"][None, :1], length, context[None], length)[0, 0]
    logits, confidence = head.follow(hidden, head.lm_head(hidden), head.numbers[case["previous"]])
    torch.testing.assert_close(logits, case["logits"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(confidence, case["confidence"], atol=1e-4, rtol=1e-4)
    assert notes == config.Notes()


def test_a_head_of_the_first_format_opens_whole():
    head, notes = checkpoint.load(DATA / "v1")
    assert (notes.target, notes.calibration) == ("org/large", ((0.5, 0.25, -1.0),) * 2)
    assert head.vocabulary.tolist() == [3, 5, 8]


def test_whoever_may_read_a_heads_configuration_may_read_its_weights(saved):
    assert len({file.stat().st_mode for file in saved.iterdir()}) == 1


def edit(folder, name, **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def drop_tensor(folder):
    state = {k: v.clone() for k, v in load_file(folder / config.WEIGHTS_FILE).items()}
    del state["confidence_head.proj.weight"]
    save_file(state, folder / config.WEIGHTS_FILE)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit(f, config.CONFIG_FILE, markov_head_type="rnn"), "markov_head_type is rnn"),
        (lambda f: edit(f, config.CONFIG_FILE, architectures=["Other"]), "architectures"),
        (lambda f: edit(f, config.CONFIG_FILE, intermediate_size=8), "size mismatch"),
        (lambda f: edit(f, config.CONFIG_FILE, rope_parameters={"rope_theta": 1e999}), "theta"),
        (lambda f: edit(f, config.NOTES_FILE, calibration=[[1e999, 0, 0]]), r"calibration\[0\]"),
        (lambda f: edit(f, config.NOTES_FILE, version=2), "has format 2"),
        (lambda f: edit(f, config.NOTES_FILE, vocabulary=[999]), "another vocabulary"),
        (lambda f: (f / config.CONFIG_FILE).write_text("[]"), "does not describe"),
        (lambda f: (f / config.WEIGHTS_FILE).write_bytes(b"cut"), "Cannot load"),
        (lambda f: (f / config.WEIGHTS_FILE).unlink(), "has no model.safetensors"),
        (drop_tensor, "confidence_head.proj.weight"),
    ],
)
def test_a_damaged_head_is_refused_with_the_cause(saved, damage, cause):
    damage(saved)
    with pytest.raises(ConfigError, match=cause):
        checkpoint.load(saved)


def test_a_head_for_another_target_is_refused_by_name(saved):
    shape = {"hidden_size": heads.WIDTH, "vocab_size": heads.VOCABULARY}
    config.check_target(saved, "org/large", types.SimpleNamespace(**shape, num_hidden_layers=4))
    with pytest.raises(ConfigError, match="trained for org/large, not org/deep"):
        config.check_target(saved, "org/deep", types.SimpleNamespace(**shape, num_hidden_layers=9))
    with pytest.raises(ConfigError, match="there is no folder"):
        config.locate(str(saved / "missing"))

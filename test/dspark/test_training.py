import dataclasses

import pytest
import torch
from dspark import heads

from sglang_spec.dspark import evaluation
from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.optimizer import Levelled
from sglang_spec.dspark.training import Trainer, warmth
from sglang_spec.training.loop import Schedule

SCHEDULE = Schedule(steps=120, batch_size=4, learning_rate=1e-2, seed=0)
ANCHORS = 8


def test_a_block_sees_nothing_from_its_anchor_on_nor_any_other_block(scrambled, files):
    sample, anchors = Sample.load(files[0]), torch.tensor([[9, 20]])
    features = sample.features.clone()
    features[9:] = 1
    before = scrambled.predict([sample], anchors).logits[0]
    after = scrambled.predict([dataclasses.replace(sample, features=features)], anchors).logits[0]
    alone = scrambled.predict([sample], anchors[:, :1]).logits[0]
    torch.testing.assert_close(after[0], before[0])
    torch.testing.assert_close(alone[0], before[0], atol=1e-4, rtol=1e-4)
    assert (after[1] - before[1]).abs().max() > 0.1


def test_the_loss_is_the_papers(scrambled, files):
    sample, anchors = Sample.load(files[1]), torch.tensor([[27]])  # two tokens are left
    guess, vocabulary = scrambled.predict([sample], anchors), scrambled.head.vocabulary
    losses = []
    for k in range(2):
        draft = guess.logits[0, 0, k].softmax(0)
        target = (heads.EMBEDDING[vocabulary].float() @ sample.final[27 + k].float()).softmax(0)
        distance, told = (draft - target).abs().sum(), guess.confidence[0, 0, k].sigmoid()
        doubt = -(1 - distance / 2) * told.log() - distance / 2 * (1 - told).log()
        surprise = -draft[vocabulary == sample.tokens[28 + k]].log()[0]
        losses.append(0.1 * surprise + 0.9 * distance + doubt)
    second = torch.tensor(-1 / 4).exp()
    expected = (losses[0] + second * losses[1]) / (1 + second)
    torch.testing.assert_close(scrambled([sample], anchors, warmth(119, 120)), expected)


@pytest.mark.parametrize("rank", [8, pytest.param(0, marks=pytest.mark.slow)])
def test_a_head_learns_what_only_the_hidden_states_tell(files, tmp_path, rank):
    made = heads.objective(files, markov_rank=rank, confidence_head_with_markov=bool(rank))
    assert evaluation.replay(made, files[20:]).accept_length() < 1.2
    Trainer(made, files[:20], SCHEDULE, ANCHORS).run(tmp_path / "state", 1e9)
    assert evaluation.replay(made, files[20:]).by_position()[0] > 0.8


def test_a_run_that_is_killed_ends_as_if_it_had_not_been(files, tmp_path, monkeypatch):
    short = dataclasses.replace(SCHEDULE, steps=9)
    whole, killed, resumed = (heads.objective(files) for _ in range(3))
    Trainer(whole, files, short, ANCHORS).run(tmp_path / "whole", 1e9)
    first = Trainer(killed, files, short, ANCHORS)
    batch = first._batch
    monkeypatch.setattr(first, "_batch", lambda: batch() if first.step < 5 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        first.run(tmp_path / "state", 0)
    second = Trainer(resumed, files, short, ANCHORS)
    assert (second.restore(tmp_path / "state"), second.step) == (True, 5)
    second.run(tmp_path / "state", 0)
    torch.testing.assert_close(resumed.weights(), whole.weights(), atol=1e-4, rtol=1e-3)


def test_an_update_has_its_largest_singular_values_levelled():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(48, 60))
    left, right = (torch.linalg.qr(torch.randn(n, 48)).Q for n in (48, 60))
    optimizer = Levelled([{"params": [weight], "lr": 0.5}])
    for _ in range(30):
        weight.data.zero_()
        weight.grad = left * 0.7 ** torch.arange(48) @ right.T
        optimizer.step()
    values = torch.linalg.svdvals(weight.detach())[:6].tolist()
    assert values == pytest.approx([0.5, 0.5, 0.5, 0.5, 0.35, 0.245], rel=0.01)


def test_calibration_mends_an_overconfident_head_at_every_position():
    def rounds(seed):
        noise = torch.Generator().manual_seed(seed)
        truth = torch.randn(4000, 3, generator=noise) + torch.tensor([1.0, 0.5, 0.0])
        accepted = torch.bernoulli(truth.sigmoid(), generator=noise).cumprod(1)
        told = evaluation.evidence(3 * truth + 1, torch.full_like(truth, 0.5))
        return evaluation.Rounds(told, accepted)

    weights, unseen = evaluation.calibrate(rounds(0)), rounds(1)
    assert unseen.calibration_error(evaluation.uncalibrated(3)) > 0.1
    assert unseen.calibration_error(weights) < 0.025
    assert [scale for scale, _, _ in weights] == pytest.approx([1 / 3] * 3, abs=0.04)

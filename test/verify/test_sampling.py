import math

import numpy as np
import pytest
import torch
from scipy import stats

from sglang_spec.verify import candidates, noise, sampling
from support import sampling_cases

DRAWS = 4000
PROBS = torch.tensor([0.05, 0.4, 0.0, 0.25, 0.2, 0.1])
RELEASED = [
    2640, 2448, 528, 577, 256, 153, 2509, 52, 1023, 2936, 992, 1700, 729, 1492, 2000, 1100,
    462, 1009, 812, 1779, 589, 1958, 2660, 2356, 560, 2860, 1428, 659, 622, 2195, 1634, 1605,
    919, 908, 57, 2231,
]  # fmt: skip


def filters(rows, top_k=2**30, top_p=1.0, min_p=0.0):
    return [torch.tensor([value] * rows) for value in (top_k, top_p, min_p)]


def restricted(probs, **limits):
    return sampling.restrict(probs, *filters(len(probs), **limits))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    pair = [torch.arange(DRAWS), torch.full([DRAWS], 7)]
    pair = pair[:: 1 if varying == "seed" else -1]
    tokens = sampling.draw(PROBS.expand(DRAWS, -1), *pair, *filters(DRAWS))
    counts, possible = tokens.bincount(minlength=len(PROBS)), PROBS > 0
    assert counts[~possible].sum() == 0
    expected = PROBS[possible].double() / PROBS.double().sum() * DRAWS
    assert stats.chisquare(counts[possible], expected).pvalue > 0.001


def test_the_noise_is_part_of_the_wire_protocol_and_never_changes():
    ours = noise.exponential(noise.streams(np.array([1]), np.array([2])), np.arange(50))
    assert ours.tolist() == pytest.approx([reference_noise(1, 2, t) for t in range(50)], rel=1e-14)


def test_seeds_draw_the_tokens_that_they_drew_in_the_first_release():
    drawn = sampling.draw(*sampling_cases.draws(len(RELEASED), 3000))
    assert drawn.tolist() == RELEASED


def reference_noise(seed, position, token):
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    gamma = 0x9E3779B97F4A7C15
    bits = mix(mix(mix(seed) + position * gamma) + (token + 1) * gamma) >> 12
    return -math.log((bits + 0.5) / 2**52)


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.7}, [1, 3, 4]),
        ({"min_p": 0.2}, [1, 3, 4, 5]),
        ({"top_k": 4, "top_p": 0.5, "min_p": 0.1}, [1, 3]),
        ({}, [0, 1, 3, 4, 5]),
    ],
)
def test_filters_keep_what_sglang_keeps(limits, kept):
    assert restricted(PROBS[None], **limits)[0].nonzero().flatten().tolist() == kept


def test_a_wide_nucleus_next_door_changes_no_row():
    torch.manual_seed(0)
    probs = torch.stack([(5 * torch.randn(2000)).softmax(0), torch.randn(2000).softmax(0)])
    together = restricted(probs, top_p=0.9)
    assert together[1].count_nonzero() > 1000
    assert torch.equal(together[:1], restricted(probs[:1], top_p=0.9))


def test_a_drafter_with_the_targets_logits_names_the_targets_draw_first():
    torch.manual_seed(0)
    logits, positions = 4 * torch.randn(50, 32768), torch.arange(50)
    probs = (logits / 0.8).softmax(1)
    drawn = sampling.draw(probs, torch.full([50], 9), positions, *filters(50, top_k=20))
    settings = np.tile((0.8, 20.0, 1.0, 0.0), (50, 1))
    draws = candidates.Draws.of(np.full(50, 9), positions.numpy(), settings, "cpu")
    tokens, _ = candidates.propose(logits, draws)
    assert (drawn != logits.argmax(1)).sum() > 10
    assert (tokens[:, 0] == drawn).sum() >= 48


@pytest.mark.parametrize("size", [5, 1000, 49152, 49153])
def test_a_greedy_rows_candidates_are_its_best_tokens_whatever_the_vocabulary(size):
    logits = torch.randn(7, size, generator=torch.Generator().manual_seed(0))
    tokens, confidences = candidates.propose(logits)
    assert torch.equal(tokens, logits.topk(candidates.CANDIDATES).indices)
    assert torch.equal(confidences, confidences.sort(descending=True).values)
    assert (confidences.sum(1) <= 1).all()

import itertools
import random

import numpy as np
import pytest
from policy.simulated import KNEE, profile

from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target.budget import Budget
from sglang_spec.policy.target.trees import DRAFT

SIZE = 3
every_backend = pytest.mark.parametrize("widths", [(), (1, 2, 4), (4,)], ids=str)


def random_batch(seed, widths):
    """Survivals with ties among them, and a cost curve with steps and plateaus."""
    rng = random.Random(seed)
    survivals = np.zeros((rng.randint(1, 4), SIZE))
    for own in survivals:
        tenths = sorted(rng.choices(range(1, 11), k=rng.randint(0, SIZE)), reverse=True)
        own[: len(tenths)] = np.array(tenths) / 10
    seconds = list(itertools.accumulate([0.1, *rng.choices([0, 0, 0.01, 0.08], k=15)]))
    measured = profile(list(range(1, 17)), seconds, 0.001, 1e-6, rng.choice([0, 2e-5]))
    contexts = np.array([rng.randint(1, 2000) for _ in survivals])
    return survivals, CostModel(measured, widths), contexts, rng.uniform(1, 40)


def profit(survivals, cost, contexts, rate, counts):
    tokens = sum(own[:count].sum() for own, count in zip(survivals, counts, strict=True))
    return tokens - rate * (cost.time(contexts, counts) - cost.time(contexts, [0] * len(counts)))


@every_backend
def test_the_choice_is_the_best_of_all_that_are_possible(widths):
    for seed in range(150):
        survivals, *terms = batch = random_batch(seed, widths)
        every = itertools.product(*(range(np.count_nonzero(own) + 1) for own in survivals))
        choice = Budget(*terms, SIZE).choose(survivals)
        assert profit(*batch, choice.counts) == pytest.approx(choice.profit, abs=1e-9)
        assert choice.profit == pytest.approx(max(profit(*batch, c) for c in every), abs=1e-9)


def test_a_packed_step_takes_the_best_drafts_that_its_rows_and_reach_hold():
    for seed in range(150):
        survivals, cost, contexts, rate = random_batch(seed, (1, 2, 4))
        packing = CostModel(cost.profile, cost.widths, reaches=(1, 3, 4))
        best, plain_s = 0.0, cost.time(contexts, 0 * contexts)
        for counts in itertools.product(*(range(np.count_nonzero(own) + 1) for own in survivals)):
            size = 1 if sum(counts) <= len(counts) and max(counts) <= 2 else 3
            tokens = sum(own[:count].sum() for own, count in zip(survivals, counts, strict=True))
            best = max(best, tokens - rate * (cost.time(contexts, 0 * contexts + size) - plain_s))
        choice = Budget(packing, contexts, rate, SIZE).choose(survivals)
        assert choice.profit == pytest.approx(best, abs=1e-9)
        assert choice.counts.sum() <= choice.rows.sum()


@every_backend
def test_no_batch_of_tokens_below_the_price_pays(widths):
    for seed in range(100):
        survivals, cost, *terms = random_batch(seed, widths)
        budget = Budget(cost, *terms, SIZE)
        cheap, dear = (np.full_like(survivals, budget.price + margin) for margin in (-0.01, 0.01))
        assert not budget.choose(cheap.clip(0)).counts.any()
        assert cost.pair_s or budget.choose(dear).counts.any()


@pytest.mark.parametrize(("share", "counts"), [(0.25, [1, 0]), (0.5, [1, 1]), (1.0, [2, 2])])
def test_a_share_takes_the_likeliest_tokens_at_any_cost(share, counts):
    budget = Budget(CostModel(KNEE), np.array([10, 10]), 1e6, SIZE)
    assert budget.choose(np.array([[0.9, 0.1], [0.5, 0.4]]), share).counts.tolist() == counts


def test_a_forecast_adds_a_token_below_each_awaited_tip_in_every_step():
    free = Budget(CostModel(profile([1, 64], [0.1, 0.1])), np.array([10, 10]), 10.0, SIZE)
    drafts = np.zeros((2, SIZE + 1), DRAFT)
    drafts["survival"][:, 0] = drafts["unguessed"][:, 0] = 1
    assert free.forecast(drafts, np.array([1]), 0.5, 4) == pytest.approx(
        [0, 0.5, 0.75, 0.875, 0.875]
    )
    drafts[1, 1]["survival"], drafts[1, 1]["depth"], drafts["unguessed"][1, :2] = 0.8, 1, (0, 0.8)
    assert free.forecast(drafts, np.array([1]), 0.5, 2) == pytest.approx([0.8, 1.2, 1.2])


@pytest.mark.parametrize(
    ("requests", "branches", "sizes"),
    [(8, True, [0, 15, 31]), (8, False, [0, 3, 7, 15, 31]), (16, True, [0, 3, 7, 15, 31])],
)
def test_where_only_wide_steps_take_trees_a_round_with_trees_is_wide(requests, branches, sizes):
    cost = CostModel(profile([1, 128, 512], [0.02, 0.021, 0.08]), (1, 4, 8, 16, 32), tree_width=16)
    budget = Budget(cost, np.full(requests, 100), 1.0, 31, branches=branches)
    assert (budget.branches, budget.sizes.tolist()) == (len(sizes) == 3, sizes)


def test_padded_rows_that_are_paid_for_are_filled():
    measured = profile([1, 8, 32, 64], [0.01, 0.01, 0.04, 0.08], 0.002, 1e-6, 1e-6)
    survivals, contexts = np.array([[0.9, 0.1, 0.05]] * 4), np.full(4, 100)
    for widths, count in (((), 1), ((8,), 3)):
        budget = Budget(CostModel(measured, widths), contexts, 400, 7)
        assert budget.choose(survivals).counts.tolist() == [count] * 4


@pytest.mark.parametrize("widths", [(), (1, 2, 4, 8)], ids=["ragged", "padded"])
@pytest.mark.parametrize("share", [None, 1.0])
def test_a_large_batch_takes_no_more_of_long_drafts_than_a_step_has_room_for(widths, share):
    cost = CostModel(profile([1, 2048], [0.02, 0.021]), widths, most_rows=1024)
    budget = Budget(cost, np.full(256, 100), rate=1.0, size=7)
    assert set(budget.choose(np.full((256, budget.size), 0.9), share).counts) == {3}


@pytest.mark.parametrize("share", [None, 1.0])
def test_nor_does_a_packed_one_though_some_of_its_requests_have_more(share):
    cost = CostModel(profile([1, 2048], [0.02, 0.021]), (1, 2, 4, 8), 1024, (1, 8, 8, 8))
    survivals = np.tile([[0.9], [0.2]], (128, 7))
    choice = Budget(cost, np.full(256, 100), rate=1.0, size=7).choose(survivals, share)
    assert (choice.counts.sum(), choice.counts.max(), choice.size) == (768, 7, 3)

"""The drafter's plans, against the rows that its graphs hold. Every time here is simulated."""

import random

import msgspec
import numpy as np
import pytest
from policy.drafter import toy

from sglang_spec.policy.drafter.passes import DraftPass

WIDTHS = (1, 2, 4, 8, 16)


@pytest.mark.parametrize(("requests", "users"), [(2, 100), (64, 0), (40, 40)])
def test_every_step_of_a_pass_fits_a_graph_once_all_its_requests_are_padded(requests, users):
    profile, rng = toy.flat_until(1024, 0.001, 4e-6), random.Random(0)
    drafter = toy.ToyDrafter(profile=profile, widths=WIDTHS, slots=20_000, requests=requests)
    target, tenants, sizes = toy.ToyTarget(drafter), np.full(users, 10) if users else None, []
    target.open(*(toy.random_text(rng, 4) for _ in range(requests)))
    for turn in range(100):
        drafter.now += 0.001
        drafter.budget.note_turn(drafter.now, bool(users), decoded=users or None)
        if turn % 20 == 0:  # so many unread tokens are still part of a pass
            target.texts[0] += toy.random_text(rng, 11)
            target.ask()
        if work := drafter.plan(tenants):
            if isinstance(task := work.task, DraftPass):
                assert set(task.widths) <= set(WIDTHS)
                width = max(task.widths)
                sizes.append((work.shared, width * (len(task.rows) + users * work.shared)))
            drafter.run(work)
    assert any(shared == bool(users) for shared, _ in sizes)
    assert max(rows for _, rows in sizes) <= toy.GPU.most_rows


def test_rows_that_are_cheap_after_short_texts_are_not_after_long_ones():
    profile = msgspec.structs.replace(toy.flat_until(1024, 0.001, 4e-6), per_pair_s=2e-8)

    def widest(length):
        drafter, rng = (
            toy.ToyDrafter(profile=profile, widths=WIDTHS, slots=20_000),
            random.Random(0),
        )
        target = toy.ToyTarget(drafter)
        target.open(*(toy.random_text(rng, length) for _ in range(4)))
        target.ask()
        tasks = [work.task for work in drafter.run_all() if isinstance(work.task, DraftPass)]
        return max(width for task in tasks for width in task.widths[1:])

    assert widest(3000) <= widest(10) / 4

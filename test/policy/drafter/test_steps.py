"""What each row reads, and where KV slots go. The toy's device and targets check as they run."""

import collections
import random

import numpy as np
import pytest
from policy.drafter.toy import (
    MAX_CONTEXT,
    VOCABULARY,
    ToyDrafter,
    ToyTarget,
    flat_until,
    random_text,
)

from sglang_spec.policy.drafter.steps import LANES, MASKED_WIDTHS
from sglang_spec.protocol.draft_reqs import MOST_UNREAD
from sglang_spec.protocol.messages import MAX_DEPTH

DEAR_KEYS = flat_until(8, 0.002, 1e-5, key_s=1e-6)


def assert_that_slots_are_held_as_counted(drafter):
    reqs, held = drafter.reqs, [np.zeros(0, np.int32)]
    for entry in drafter.sessions.session_of:
        held += reqs.slots[entry, : reqs["cached"][entry]], reqs.nodes["slot"][entry, 1:]
        held[-1] = held[-1][: reqs["size"][entry] - 1]
    counts = np.bincount(np.concatenate(held), minlength=len(reqs.kv.holders))[1:]
    assert np.array_equal(counts, reqs.kv.holders[1:])
    assert drafter.device.free_slots() == (counts == 0).sum()


def open_one(target, rng):
    related = [target.texts[req].tokens for req in target.entries if rng.random() < 0.4]
    start = related[0][: rng.choice([20, 200, 9999])] if related else []
    own = random_text(rng, rng.choice([0 if start else 1, 2, 17, 40, 150, 400]))
    target.open(start + own, skipped=rng.choice([0, 0, 1000]))


def play_a_round(target, rng):
    """Texts mostly follow the trees. Now and then one leaps, or has a token the drafter lacks."""
    pending = {}
    for req in target.entries:
        path = rng.choice([(), *target.trees.get(req, ())])
        if rng.random() < 0.3:
            pending[req] = path[:MAX_DEPTH]
        else:
            more = random_text(rng, rng.choice([0, 0, 1, 1, 1, 3, 20, MOST_UNREAD + 9]))
            target.texts[req].extend([*path, *more, *[VOCABULARY + 5] * (rng.random() < 0.05)])
    outcomes = rng.choice([0, 1, 6])
    terms = rng.choice([0, 1, 4, 4, 9, MAX_DEPTH]), rng.choice([0.0, 0.02, 0.02, 0.2])
    target.ask(*terms, rng.random() < 0.8, outcomes, outcomes and pending, rng.choice([0, 0.01]))


def play(seed, lag, users, masks, leaving=0.0):
    rng = random.Random(seed)
    drafter = ToyDrafter(
        DEAR_KEYS,
        lag=lag,
        most_rows=rng.choice([6, 40, 512]),
        slots=rng.choice([700, 6000]),
        tenant_slowdown=rng.choice([0.3, 2.0]),
        draft_priority=seed % 3 > 0,
    )
    most = drafter.device.most_rows
    drafter.device.masked_widths = {w: most // w for w in MASKED_WIDTHS if masks and most >= w}
    targets, drafter.users = [ToyTarget(drafter, peer) for peer in range(2)], users
    for _ in range(50):
        target, chance = rng.choice(targets), rng.random()
        if chance < 0.3 and len(target.entries) < 4:
            open_one(target, rng)
        elif chance > 0.9 and target.entries:
            target.send(closes=[rng.choice(list(target.entries))])
            drafter.deliver()
        elif chance > 0.88:
            drafter.flush()
        play_a_round(target, rng)
        for _ in range(rng.choice([1, 2, 3, 8])):
            drafter.users = 0 if leaving and rng.random() < leaving else users
            drafter.turn()
            if not drafter.device.free_slots():  # the service then drops its largest request
                drafter.scheduler.finish_pass()
                drafter.sessions.drop([int(drafter.reqs["cached"].argmax())], "memory")
        if rng.random() < 0.3:
            drafter.device.give_back()
        assert_that_slots_are_held_as_counted(drafter)
    for target in targets:
        target.send(closes=list(target.entries))
    drafter.run_all()
    drafter.device.give_back()
    assert sorted(drafter.device.unborrowed) == list(range(1, len(drafter.reqs.kv.table)))
    assert not drafter.device.unread
    counts = {kind: drafter.steps(kind) for kind in ("alone", "shared")}
    return drafter.device.seen + collections.Counter(counts, nodes=sum(t.nodes for t in targets))


@pytest.mark.parametrize(
    ("users", "masks"), [(0, False), (0, True), (2, True)], ids=["alone", "masked", "riding"]
)
@pytest.mark.parametrize("lag", [0, 1])
def test_rows_read_their_own_text_and_path_and_every_slot_comes_back(
    lag, users, masks, pytestconfig
):
    seeds = range(first := pytestconfig.getoption("--seed"), first + 8)
    seen = sum((play(seed, lag, users, masks) for seed in seeds), collections.Counter())
    assert seen["masked"] > 100 if masks and not users else not seen["masked"]
    assert min(seen[kind] for kind in ("paths", "nodes")) > 100
    assert min(seen["prefills"], seen["shared" if users else "alone"]) > 10
    assert seen["passed"] > 100 if lag or users else not seen["passed"]


@pytest.mark.parametrize("lag", [0, 1])
def test_that_also_holds_where_users_leave_in_the_middle_of_a_pass(lag, pytestconfig):
    seeds = range(first := pytestconfig.getoption("--seed"), first + 8)
    assert sum(play(seed, lag, 2, True, leaving=0.1)["interrupted"] for seed in seeds) > 10


@pytest.mark.parametrize("lag", [0, 1])
def test_more_requests_than_lanes_take_them_from_each_other(lag):
    rng, count = random.Random(0), LANES + 50
    drafter = ToyDrafter(lag=lag, slots=20_000, requests=count)
    target = ToyTarget(drafter)
    target.open(*(random_text(rng, 2) for _ in range(count)))
    for _ in range(2):
        for text in target.texts.values():
            text.extend(random_text(rng, 1))
        target.ask(depth=2, floor=0.0, branch=False)
        drafter.run_all()
        assert [max(map(len, tree)) for tree in target.trees.values()] == [2] * count
    assert_that_slots_are_held_as_counted(drafter)


def test_a_request_that_keeps_its_lane_writes_few_cells_however_long_its_text():
    drafter, rng = ToyDrafter(), random.Random(0)
    target = ToyTarget(drafter)
    target.open(random_text(rng, 2000))
    for _ in range(5):
        target.texts[0].extend(random_text(rng, 1))
        target.ask(depth=4, floor=0.0, branch=False)
        steps = drafter.run_all()
    assert 0 < max(step.cells.shape[1] for step in steps) <= 4


def test_the_kv_of_an_accepted_draft_is_kept():
    drafter = ToyDrafter()
    target = ToyTarget(drafter)
    target.open([1, 2, 3])
    target.ask(depth=6, floor=0.0, branch=False)
    drafter.run_all()
    target.texts[0].extend(max(target.trees[0], key=len)[:4])
    target.ask(depth=6, floor=0.0, branch=False)
    assert [step.lengths.tolist() for step in drafter.run_all()] == [[9], [10], [11], [12]]


def widths_of_steps(requests, length, mask_s=0.0):
    drafter, rng = ToyDrafter(DEAR_KEYS, slots=20_000, requests=40), random.Random(0)
    drafter.device.masked_widths, drafter.device.mask_s = {4: 16, 8: 8}, mask_s
    target, widths = ToyTarget(drafter), []
    for _ in range(requests):
        target.open(random_text(rng, length))
        target.ask(depth=1)
        drafter.run_all()
    for _ in range(12):
        for text in target.texts.values():
            text.extend(random_text(rng, 1))
        target.ask(depth=4, floor=0.0)
        widths.append([step.seen.shape[1] for step in drafter.run_all()])
    assert len(target.trees) == requests
    return widths


@pytest.mark.parametrize(
    ("requests", "length", "width"),
    [(8, 400, 8), (9, 400, 4), (40, 400, 4), (40, 30, 0), (2, MAX_CONTEXT - 100, 0)],
    ids=["few", "more", "more than a step holds", "so many short ones", "no room for a tree"],
)
def test_masked_steps_are_as_wide_as_the_requests_allow(requests, length, width):
    assert widths_of_steps(requests, length)[-1][0] == width


def test_a_host_that_is_slow_with_masks_takes_them_only_where_they_save_more():
    short, long = (np.concatenate(widths_of_steps(2, n, mask_s=0.004)) > 0 for n in (50, 3000))
    assert short.mean() < 0.2
    assert long.all()

"""Which nodes a drafter has computed and sent once it has met an ask, one node at a time."""

import math
import random

import pytest
from policy.drafter import toy
from policy.drafter.toy import ToyDrafter, ToyTarget, paths_of, random_text

from sglang_spec.policy.drafter.worth import MIN_WORTH, assess
from sglang_spec.protocol.draft_reqs import NO_SLOT

every_seed = pytest.mark.parametrize("seed", range(8))


class Tree:
    """Of one request, on a device that computes only what the host has found worth it."""

    def __init__(self, seed):
        self._drafter = ToyDrafter(toy.CPU)
        self._target = ToyTarget(self._drafter)
        self._target.open(random_text(random.Random(seed), 8))

    def grow(self, **ask):
        self._target.ask(**ask)
        self._drafter.run_all()
        reqs = self._drafter.reqs
        paths, offered = paths_of(reqs.forest), assess(reqs).offered
        self.confidences = dict(zip(paths, reqs.forest.confidence, strict=True))
        self.computed = {paths[node] for node in (reqs.node_slots != NO_SLOT).nonzero()[0]}
        self.offered = {paths[node] for node in offered.nonzero()[0]}
        return self

    def chance(self, path, given=0):
        """That the text takes this path, given that it takes its first tokens."""
        return math.prod(self.confidences[path[: n + 1]] for n in range(given, len(path)))


@every_seed
def test_a_drafter_goes_on_from_just_the_nodes_whose_chance_reaches_the_floor(seed):
    tree = Tree(seed).grow(depth=4, floor=0.05)
    assert tree.computed == {p for p in tree.confidences if len(p) < 4 and tree.chance(p) >= 0.05}
    assert tree.computed < tree.offered
    assert all(path[:-1] in {(), *tree.offered} for path in tree.offered)


@every_seed
def test_with_no_floor_a_chain_is_as_long_as_asked_however_unlikely(seed):
    tree = Tree(seed).grow(depth=12, floor=0.0, branch=False)
    assert sorted(map(len, tree.offered)) == list(range(1, 13))


@every_seed
def test_during_a_verify_drafts_start_afresh_below_its_likeliest_outcomes(seed):
    tree = Tree(seed).grow(depth=3, floor=0.0, branch=False)
    pending = max(tree.offered, key=len)[:2]
    tree.grow(depth=3, floor=0.2, outcomes=3, pending={0: pending})
    verified = {(), pending[:1], pending}
    ways_out = [path for path in tree.confidences if path[:-1] in verified and path not in verified]
    outcomes = sorted(ways_out, key=tree.chance)[-3:]
    expected = {
        path
        for outcome in outcomes
        for path in tree.confidences
        if path[: len(outcome)] == outcome and len(path) < len(outcome) + 3
        if tree.chance(path, len(outcome)) >= 0.2 and tree.chance(path) >= MIN_WORTH
    }
    assert tree.computed - verified == expected

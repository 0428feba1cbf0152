"""Which nodes a drafter goes on from."""

import math
import random

import numpy as np
import pytest
from policy.drafter.toy import ToyDrafter, ToyTarget, flat_until, random_text

from sglang_spec.policy.drafter import choice
from sglang_spec.protocol.slots import NO_SLOT

every_seed = pytest.mark.parametrize("seed", range(8))
FREE_ROWS = flat_until(256, 0.001, 0.0)


class Tree:
    """Of one request, on a drafter whose rows cost next to nothing."""

    def __init__(self, seed):
        self._drafter = ToyDrafter(FREE_ROWS)
        self._target = ToyTarget(self._drafter)
        self._target.open(random_text(random.Random(seed), 8))

    def grow(self, **ask):
        self._target.ask(**ask)
        self._drafter.run_all()
        reqs, paths = self._drafter.reqs, [()]
        self.confidences, self.computed, self.offered = {}, set(), set(self._target.trees[0])
        for node in reqs.nodes[0, 1 : reqs["size"][0]]:
            paths.append(path := (*paths[node["parent"]], int(node["token"])))
            self.confidences[path] = float(node["confidence"])
            self.computed |= {path} if node["slot"] != NO_SLOT else set()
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
        if tree.chance(path, len(outcome)) >= 0.2 and tree.chance(path) >= choice.MIN_WORTH
    }
    assert tree.computed - verified == expected


class Offer:
    """Requests that have their first candidates, and are now asked to go deeper."""

    def __init__(self, count=6, length=8, floor=0.01):
        self._drafter, rng = ToyDrafter(FREE_ROWS), random.Random(0)
        target, self.reqs = ToyTarget(self._drafter), self._drafter.reqs
        target.open(*(random_text(rng, length) for _ in range(count)))
        target.ask(depth=1)
        self._drafter.run_all()
        target.ask(depth=4, floor=floor)
        self._drafter.deliver()

    def picks(self, **changes):
        terms, self.facts = self._drafter.scheduler._terms.copy(), self.reqs.facts.copy()
        usual = {"price": 0.0, "step_s": 1.0, "fixed_s": 0.0, "row_s": 1e-4, "key_s": 0.0}
        usual |= {"most_rows": 256, "most_s": np.inf, "most_unread": 32}
        for name, value in (usual | changes).items():
            terms[name] = value
        return choice.choose(self.facts, self.reqs.nodes, np.ones(1), terms)[0]

    def chances(self, **changes):
        picks = self.picks(**changes)
        return sorted(self.reqs.nodes["confidence"][picks["entry"], picks["node"]], reverse=True)


@pytest.mark.parametrize("limit", [{"most_rows": 5}, {"most_s": 5.5e-4}], ids=min)
def test_scarce_rows_go_to_the_likeliest_nodes_and_the_others_wait(limit):
    offer = Offer()
    every = offer.chances()
    assert len(every) > 10
    assert offer.chances(**limit) == every[:5]
    assert offer.facts["is_asked"].sum() == 6


@pytest.mark.parametrize(("later_steps", "requests"), [(0, 24), (4, 8)])
def test_a_pass_that_is_too_short_for_all_outcomes_goes_deep_for_some(later_steps, requests):
    """During a verify a request's first row brings no draft, and its next two bring most."""
    drafter, rng = ToyDrafter(FREE_ROWS, requests=32), random.Random(0)
    target = ToyTarget(drafter)
    target.open(*(random_text(rng, 1) for _ in range(32)))
    target.ask(depth=8, floor=0.01, outcomes=4)
    drafter.deliver()
    terms = np.zeros(1, choice.TERMS)
    names = ["step_s", "row_s", "most_rows", "most_s", "most_unread", "is_scarce", "later_steps"]
    terms[names] = 1.0, 1e-4, 256, 24.5e-4, 32, True, later_steps
    picks = choice.choose(drafter.reqs.facts, drafter.reqs.nodes, np.ones(1), terms)[0]
    assert (len(picks), picks["total_s"].sum()) == (requests, pytest.approx(24e-4))


def test_a_row_must_bring_what_its_time_is_worth():
    offer = Offer()
    assert offer.chances(price=3000.0) == [chance for chance in offer.chances() if chance > 0.3]


@pytest.mark.parametrize("terms", [{"price": 1e6}, {"price": 100.0, "fixed_s": 1.0}], ids=len)
def test_an_ask_is_met_once_neither_a_row_nor_a_step_pays_unless_it_has_no_floor(terms):
    modest, insistent = Offer(), Offer(floor=0.0)
    assert (len(modest.picks(**terms)), modest.facts["is_asked"].any()) == (0, False)
    assert set(insistent.picks(**terms)["entry"]) == set(range(6))


def test_a_long_text_gets_fewer_rows_the_more_reading_it_costs():
    rows = [
        len(Offer(count=1, length=2000).picks(price=100.0, key_s=key_s))
        for key_s in (0, 1e-6, 1e-4)
    ]
    assert rows[0] > rows[1] > rows[2] == 0

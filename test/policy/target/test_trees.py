"""The trees of a whole batch, against the oracle's for each of its requests."""

import collections
import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
from policy.target import oracle

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target import calibration, trees
from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.chains import Chains
from sglang_spec.protocol.forest import Forest

TOKENS, DEPTH, DRAFTERS = 4, 5, 2  # so few tokens that the sources often agree


class Case(NamedTuple):
    grown: trees.DraftTrees
    expected: list[oracle.Tree]
    sources: list[oracle.Sources]
    shape: trees.Shape


@functools.cache
def trained():
    """Every cell has a ratio of its own, so a token that is put in the wrong one shows."""
    counted, rng = Calibrator(), np.random.default_rng(0)
    counted.reset(calibration.DRAFTERS + DRAFTERS - 1)
    sizes = (calibration.DRAFTERS + DRAFTERS, calibration.KINDS, DEPTH)
    for _ in range(2):
        confidences = rng.uniform(0.01, 1, 50_000)
        cells = Calibrator.cells(*rng.integers(sizes, size=(50_000, 3)).T, confidences)
        counted.observe(confidences, cells, confidences > 0, rng.random(50_000) < 0.9 * confidences)
    return counted


def chance(calibrated_as, kind, confidence, depth, source, first, opposed):
    whose = calibration.LOOKUP if source == "lookup" else calibrated_as
    kind = ((SOURCES.index(source) * 2 + first) * 2 + opposed) * 8 + kind
    confidences = np.array([confidence])
    return trained().chances(confidences, Calibrator.cells(whose, kind, depth, confidences))[0]


def random_guesses(rng, lengths):
    """As nodes for the oracle, and as a forest in which the requests' nodes are interleaved."""
    roots, columns = [oracle.Node() for _ in lengths], []
    waiting = [(root, owner, -1, 0) for owner, root in enumerate(roots)]
    while waiting:
        node, owner, parent, depth = waiting.pop(rng.randrange(len(waiting)))
        if depth > DEPTH or rng.random() < 0.2 + 0.08 * depth:
            continue
        tokens = rng.sample(range(TOKENS), rng.randint(1, 3))
        confidences = sorted((rng.uniform(0.02, 0.9) for _ in tokens), reverse=True)
        node.candidates = list(zip(tokens, confidences, strict=True))
        for token, confidence in node.candidates:
            waiting.append((node.child(token), owner, len(columns), depth + 1))
            columns.append((owner, parent, token, confidence, lengths[owner] + depth))
    forest = Forest(*map(np.array, zip(*columns, strict=True))) if columns else Forest.empty()
    return roots, forest


def random_case(seed):
    rng = random.Random(seed)
    count, name = rng.randint(1, 5), rng.choice(["remote", "head"])

    def column(*bounds):
        return np.array([rng.randint(*bounds) for _ in range(count)])

    floor, branch = rng.choice([0, 0.02, 0.2]), rng.random() < 0.7
    shape = trees.Shape(column(1, 99), column(0, 12), column(0, DEPTH), floor, branch)
    roots, forest = random_guesses(rng, shape.lengths)
    whose, kinds = column(calibration.HEAD, calibration.DRAFTERS + DRAFTERS - 1), column(0, 7)
    lookups = [
        [(rng.randrange(TOKENS), rng.uniform(0.2, 0.8)) for _ in range(depth * rng.randint(0, 1))]
        for depth in shape.depths
    ]
    chains = []
    if width := max(map(len, lookups)):
        table = np.array([own + [(-1, 0.5)] * (width - len(own)) for own in lookups])
        chains = [Chains(table[..., 0].astype(int), table[..., 1], trees.LOOKUP)]
    model = trees.ModelDrafts(forest, SOURCES.index(name), whose, kinds)
    sources = [
        oracle.Sources(roots[n], name, lookups[n], functools.partial(chance, whose[n], kinds[n]))
        for n in range(count)
    ]
    expected = [
        oracle.grow(own, size=size, depth=depth, floor=floor, branch=branch)
        for own, size, depth in zip(sources, shape.sizes, shape.depths, strict=True)
    ]
    return Case(trees.grow(model, chains, shape, trained()), expected, sources, shape)


@pytest.fixture(scope="module")
def cases():
    return list(map(random_case, range(400)))


def random_output(case, rng):
    """Tokens [requests, most] that tend to follow the trees, and how many of them count."""
    tokens = np.array([rng.choices(range(TOKENS), k=DEPTH + 1) for _ in case.expected])
    for own, tree in zip(tokens, case.expected, strict=True):
        row = rng.randint(0, len(tree.nodes))
        while row:
            node = tree.nodes[row - 1]
            own[node.depth], row = node.token, node.parent
    return tokens, np.array([rng.randint(0, DEPTH + 1) for _ in tokens])


def test_each_request_gets_the_oracles_tree(cases):
    seen = collections.Counter()
    for grown, expected, *_ in cases:
        for n, tree in enumerate(expected):
            size = len(tree.nodes)
            survivals = [-node.negative_survival for node in tree.nodes]
            assert grown.survivals[n, :size] == pytest.approx(survivals)
            assert not grown.survivals[n, size:].any()
            columns = grown.parents, grown.depths, grown.tokens
            assert [column[n, :size].tolist() for column in columns] == [
                [getattr(node, field) for node in tree.nodes]
                for field in ("parent", "depth", "token")
            ]
            sources = [SOURCES[source] for source in grown.sources[n, :size]]
            assert sources == [node.source for node in tree.nodes]
            seen.update(sources)
    assert min(seen[source] for source in ("remote", "head", "lookup", "both")) > 50


def test_the_same_nodes_are_left_for_the_model_to_go_on_from(cases):
    for grown, expected, sources, shape in cases:
        for n, tree in enumerate(expected):
            rows = grown.unfinished[n, : len(tree.nodes)].nonzero()[0] + 1
            assert rows.tolist() == [row for row in tree.frontier if row]
            assert grown.has_model[n] == bool(sources[n].model.candidates and shape.depths[n])


def test_an_output_passes_through_the_same_nodes(cases):
    rng = random.Random(0)
    for case in cases:
        tokens, counts = random_output(case, rng)
        passed = case.grown.passed_by(tokens, counts)
        for n, tree in enumerate(case.expected):
            rows = tree.follow(tokens[n, : counts[n]])
            assert (passed[n].nonzero()[0] + 1).tolist() == rows[1:]


class Tally:
    def __init__(self):
        self.scored = []

    def observe(self, confidences, _cells, first, accepted):
        self.scored += zip(confidences, first, accepted, strict=True)


def test_every_candidate_whose_parent_was_right_is_scored_whether_verified_or_not(cases):
    rng = random.Random(0)
    for case in cases[:100]:
        (tokens, counts), tally, expected = random_output(case, rng), Tally(), []
        for candidates in case.grown.candidates:
            candidates.score(tokens, counts, tally)
        for n, sources in enumerate(case.sources):
            whole = oracle.grow(sources, size=-1, depth=case.shape.depths[n], floor=0, branch=True)
            rows = whole.follow(tokens[n, : counts[n]])[: counts[n]]
            met = [offer for offer in whole.offers if offer.parent in rows]
            expected += [(o.confidence, o.first, o.token == tokens[n, o.depth]) for o in met]
        assert np.array(sorted(tally.scored)) == pytest.approx(np.array(sorted(expected)))

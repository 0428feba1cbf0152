"""The trees of a whole batch, against the oracle's for each of its requests."""

import collections
import functools
import random

import numpy as np
import pytest
from policy.target import oracle, planted

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target import calibration, trees
from sglang_spec.protocol.remote_reqs import HEAD, REMOTE, RemoteReqs

TOKENS, DEPTH, DRAFTERS = 4, 5, 2  # so few tokens that the sources often agree


def random_tree(rng, widest, depth=0):
    if depth > DEPTH or rng.random() < 0.2 + 0.08 * depth:
        return {}
    tokens = rng.sample(range(TOKENS), rng.randint(1, widest))
    shares = [rng.uniform(0.05, 1) for _ in tokens]
    total = sum(shares) + rng.uniform(0.05, 0.5)
    return {
        token: (float(np.float32(share / total)), random_tree(rng, widest, depth + 1))
        for token, share in zip(tokens, shares, strict=True)
    }


def as_list(tree, nodes, parent=0):
    for token, (confidence, below) in tree.items():
        nodes.append((parent, token, confidence))
        as_list(below, nodes, len(nodes))
    return nodes


class Case:
    def __init__(self, seed):
        rng, self.calibration = random.Random(seed), calibration.Calibrator()
        count, self.calibration.tallies = rng.randint(1, 5), self._tallies(seed)
        self.requests = requests = RemoteReqs(count, 16, TOKENS)
        self.sources, self.expected, sizes = [], [], rng.choices(range(13), k=count)
        shape = {"floor": rng.choice([0.0, 0.02, 0.2]), "branch": rng.random() < 0.7}
        depth, with_head = rng.randint(1, DEPTH), rng.random() < 0.8
        for size in sizes:
            entry, room = requests.add(np.zeros(rng.randint(1, 99))), rng.choice([0, 1, 3, 99, 99])
            req, widest = requests.facts[entry], {REMOTE: 3, HEAD: 2}
            req["kind"], req["link"] = rng.randrange(calibration.KINDS), rng.randint(1, DRAFTERS)
            req["max_length"] = req["length"] + room + 1
            chosen = rng.sample(list(oracle.NAMES), rng.randint(1, 4))
            sources = {source: random_tree(rng, widest.get(source, 1)) for source in chosen}
            for source, tree in sources.items():
                planted.plant(requests, source, {entry: as_list(tree, [])})
            self.sources.append(sources)
            used = {source: tree for source, tree in sources.items() if with_head or source != HEAD}
            chance = functools.partial(self._chance, entry)
            self.expected.append(
                oracle.grow(used, chance, size=size, room=room, model_depth=depth, **shape)
            )
        self.drafts = planted.grow(
            requests, self.calibration, sizes, depth, with_head=with_head, **shape
        )

    def _tallies(self, seed):
        """Every cell has a ratio of its own, so a token that is put in the wrong one shows."""
        self.calibration.reset(DRAFTERS)
        tallies = self.calibration.tallies
        tallies["ratio"] = np.random.default_rng(seed).uniform(0.3, 0.99, tallies.shape)
        return tallies

    def cell(self, entry, source, standing, confidence):
        req = np.rec.array(self.requests.facts[entry : entry + 1])[0]
        whose = calibration.source_of.py_func(req, source)
        return whose, calibration.cell_of.py_func(req, standing, confidence)

    def _chance(self, entry, source, standing, confidence):
        cell = self.cell(entry, source, standing, confidence)
        return confidence * self.calibration.tallies["ratio"][cell]

    def random_outputs(self, rng):
        """They tend to follow the trees."""
        outputs = [rng.choices(range(TOKENS), k=DEPTH + 2) for _ in self.expected]
        for own, (rows, _) in zip(outputs, self.expected, strict=True):
            row = rng.choice(rows)
            while row.depth:
                own[row.depth - 1], row = row.token, rows[row.parent]
        return [own[: rng.randint(0, len(own))] for own in outputs]


@pytest.fixture(scope="module")
def cases():
    return list(map(Case, range(400)))


def test_each_request_gets_the_oracles_tree(cases):
    seen = collections.Counter()
    for case in cases:
        for drafts, (rows, _) in zip(case.drafts, case.expected, strict=True):
            survivals = [row.survival for row in rows]
            assert drafts["survival"][: len(rows)].tolist() == pytest.approx(survivals)
            assert not drafts["survival"][len(rows) :].any()
            grown = drafts[1 : len(rows)][["token", "parent", "depth", "label"]].tolist()
            assert [(*own, SOURCES[label]) for *own, label in grown] == [r[1:5] for r in rows[1:]]
            seen.update(row.label for row in rows)
    assert min(seen[label] for label in (*oracle.NAMES.values(), "both")) > 50


def test_the_same_chance_is_left_for_the_drafter_to_go_on_from(cases):
    for case in cases:
        for drafts, (rows, unguessed) in zip(case.drafts, case.expected, strict=True):
            assert drafts["unguessed"][: len(rows)].tolist() == pytest.approx(unguessed)
            assert not drafts["unguessed"][len(rows) :].any()


def test_an_output_passes_through_the_same_nodes(cases):
    rng = random.Random(0)
    for case in cases:
        outputs = case.random_outputs(rng)
        sizes = np.array([rng.randrange(len(rows)) for rows, _ in case.expected])
        passed = trees.accepted_rows(case.drafts, sizes, *planted.block_of(outputs))
        for n, (rows, _) in enumerate(case.expected):
            # An output's last token is the bonus.
            expected = oracle.follow(rows[: sizes[n] + 1], outputs[n][:-1])
            assert passed[n].nonzero()[0].tolist() == expected


def test_every_candidate_whose_parent_was_right_is_scored_whether_verified_or_not():
    rng, scored = random.Random(0), 0
    for case in map(Case, range(120)):
        outputs, tallies = case.random_outputs(rng), case.calibration.tallies
        promised = tallies["promised"].copy()
        accepted = promised * tallies["ratio"]
        for entry, (sources, output) in enumerate(zip(case.sources, outputs, strict=True)):
            for written in output:
                for token, *offer in oracle.offers(sources):
                    promised[case.cell(entry, *offer)] += offer[-1]
                    accepted[case.cell(entry, *offer)] += token == written
                    scored += 1
                if sources.get(REMOTE):
                    first_choices = case.cell(entry, REMOTE, 0, 0)[0], -1
                    promised[first_choices] += 1
                    accepted[first_choices] += next(iter(sources[REMOTE])) == written
                sources = oracle.below(sources, written)
        planted.commit(case.requests, case.calibration, dict(enumerate(outputs)))
        np.testing.assert_allclose(tallies["promised"], promised)
        np.testing.assert_allclose(tallies["ratio"], accepted / promised)
    assert scored > 1000

"""The beam and the passes around it, against a search that runs the toy model on whole texts."""

import collections
import random

import numpy as np
import pytest
from policy.drafter import toy
from policy.drafter.toy import ToyDrafter, ToyTarget, logits_after, paths_of, random_text

from sglang_spec.policy.drafter import passes
from sglang_spec.policy.drafter.passes import BeamShape, DraftPass
from sglang_spec.policy.drafter.worth import assess
from sglang_spec.protocol.draft_reqs import NO_SLOT
from sglang_spec.protocol.messages import Sampling
from sglang_spec.verify import candidates
from sglang_spec.verify.beam import Beam

NARROW = toy.flat_until(16, 0.001, 1e-4)  # keeps the trees small
DEVICES = {
    "gpu": {"device": toy.GPU},
    "padded": {"device": toy.GPU, "widths": (1, 2, 4, 8, 16)},
    "cpu": {"device": toy.CPU},
    "chains": {"device": toy.CHAINS},
    "few rows": {"device": toy.GPU._replace(most_requests=2, most_rows=4)},
}


def guesses_after(text, sampling=None):
    """Tokens with their confidences, the likeliest first."""
    draws = None
    if s := sampling:
        settings = np.array([[s.temperature, s.top_k, s.top_p, s.min_p]])
        [draws] = candidates.Draws.of(np.array([s.seed]), np.array([len(text)]), settings, "cpu")
    tokens, confidences = candidates.propose(logits_after(text), draws)
    return list(zip(tokens[0].tolist(), confidences[0].tolist(), strict=True))


def search(text, frontier, steps, width, branch):
    """The paths that a beam computes. `frontier` has the worth of those that it may begin with."""
    computed = set()
    chances = passes.USUAL_CHANCES[: None if branch else 1]
    for _ in range(steps):
        best = sorted(frontier, key=frontier.get, reverse=True)[:width]
        computed.update(best)
        frontier = {
            (*path, token): frontier[path] * chance
            for path in best
            for (token, _), chance in zip(guesses_after([*text, *path]), chances, strict=False)
        }
    return computed


def computed_paths(reqs, row):
    computed = (reqs.forest.owner == row) & (reqs.node_slots != NO_SLOT)
    return {path for path, chosen in zip(paths_of(reqs.forest), computed, strict=True) if chosen}


def check_trees(drafter, target, samplings):
    """Each text or node that has KV has the children that the model gives it, and no other has."""
    reqs, forest, children = drafter.reqs, drafter.reqs.forest, collections.defaultdict(list)
    for node, path in enumerate(paths_of(forest)):
        row = forest.owner[node]
        children[row, path[:-1]].append((path[-1], forest.confidence[node]))
        assert forest.position[node] == reqs.length[row] + len(path) - 1
    for req, row in target.rows.items():
        is_read = reqs.cached[row] == reqs.length[row]
        for path in {(), *computed_paths(reqs, row)} if is_read else ():
            found = children.pop((row, path))
            expected = guesses_after([*target.texts[req], *path], samplings.get(req))
            likely = sum(p >= passes.MIN_CONFIDENCE for _, p in expected)
            assert np.abs(np.subtract(found, expected[: len(found)])).max() < 1e-5
            assert len(found) >= likely
    assert not children


def check_slots(drafter):
    """The slots that are lent are those of the texts and the nodes, once for each holder."""
    reqs, references = drafter.reqs, drafter.model.references
    texts = [slots[:cached] for slots, cached in zip(reqs.slots, reqs.cached, strict=True)]
    held = np.concatenate((*texts, reqs.node_slots[reqs.node_slots != NO_SLOT]))
    assert np.array_equal(np.bincount(held, minlength=len(references)), references)
    assert not references[NO_SLOT]


@pytest.mark.parametrize("seed", range(16))
def test_passes_compute_the_nodes_that_a_plain_beam_search_does(seed):
    rng, drafter = random.Random(seed), ToyDrafter()
    target, reqs, branch = ToyTarget(drafter), drafter.reqs, seed % 4 > 0
    target.open(*(random_text(rng, rng.randint(1, 9)) for _ in range(rng.randint(1, 4))))
    target.ask(depth=20, floor=0.001, branch=branch)
    rows = np.array(list(target.rows.values()))
    for _ in range(3):
        shape = BeamShape(rng.randint(1, 4), rng.randint(1, 6), catch_up=9, rows=99, trees=True)
        worth, paths, expected = assess(reqs).worth, paths_of(reqs.forest), {}
        for req, row in target.rows.items():
            own = ((reqs.forest.owner == row) & (worth > 0)).nonzero()[0]
            frontier = {paths[n]: worth[n] for n in own} if reqs.cached[row] else {(): 1.0}
            found = search(target.texts[req], frontier, shape.steps, shape.width, branch)
            expected[row] = computed_paths(reqs, row) | found - {()}
        plan = passes.prepare(reqs, rows, worth, shape, drafter.model.take)
        passes.merge(reqs, plan, drafter.compute(plan))
        drafter.model.release(reqs.released)
        assert {row: computed_paths(reqs, row) for row in rows} == expected
        check_trees(drafter, target, {})
        check_slots(drafter)


def go_on(rng, target, samplings):
    """Each text gains some tokens, which are mostly the drafter's guesses."""
    for req, text in target.texts.items():
        for _ in range(rng.choice([0, 1, 1, 2, 3, 5, 20])):
            guesses = guesses_after(text, samplings.get(req))
            text.append(rng.choice([guesses[0][0]] * 5 + [guesses[1][0], *random_text(rng, 1)]))


def random_ask(rng, target):
    outcomes = rng.choice([0, 1, 4])
    pending = {req: [guesses_after(text)[0][0]] for req, text in target.texts.items() if outcomes}
    floor, due_s = rng.choice([0.0, 0.05, 0.3]), rng.choice([0.0, 0.002, 0.02])
    target.ask(rng.randint(0, 5), floor, rng.random() < 0.7, outcomes, pending, due_s)


@pytest.mark.parametrize("slots", [90, 2000])
@pytest.mark.parametrize("device", DEVICES)
def test_trees_and_slots_stay_right_through_commits_closes_and_abandoned_passes(device, slots):
    seen = collections.Counter()
    for seed in range(2):
        rng, drafter = (
            random.Random(seed),
            ToyDrafter(profile=NARROW, slots=slots, **DEVICES[device]),
        )
        target, samplings, start = ToyTarget(drafter), {}, random_text(rng, 20)
        for _ in range(15):
            if len(target.rows) < 4:
                sampling = rng.choice([None, Sampling(rng.getrandbits(62), 0.8, 5, 0.9, 0.0)])
                samplings[len(target.texts)] = sampling
                text = rng.choice([[], start]) + random_text(rng, rng.randint(1, 20))
                target.open(text, sampling=sampling)
            go_on(rng, target, samplings)
            random_ask(rng, target)
            for _ in range(rng.randint(0, 4)):
                if not (work := drafter.plan()):
                    break
                if abandons := isinstance(work.task, DraftPass) and rng.random() < 0.3:
                    drafter.compute(work.task, steps=rng.randrange(work.task.steps))
                    drafter.scheduler.abandon(work)
                    drafter.refresh()
                else:
                    drafter.run(work)
                seen[type(work.task), abandons] += 1
                check_slots(drafter)
            check_trees(drafter, target, samplings)
            target.send(closes=[req for req in target.rows if rng.random() < 0.2])
            check_slots(drafter)
        drafter.sessions.end(target.peer)
        drafter.refresh()
        assert drafter.model.free == slots
    assert len(seen) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_every_ask_is_met_in_the_end(device):
    rng, drafter = random.Random(0), ToyDrafter(profile=NARROW, **DEVICES[device])
    target = ToyTarget(drafter)
    target.open(*(random_text(rng, length) for length in (1, 5, 40)))
    for _ in range(15):
        random_ask(rng, target)
        drafter.run_all()
        assert drafter.reqs.done.all()
        go_on(rng, target, {})


def first_pass(text):
    drafter = ToyDrafter()
    target = ToyTarget(drafter)
    target.open(text)
    target.ask()
    return drafter, drafter.plan()


def test_a_token_that_only_the_target_has_does_not_reach_the_model():
    drafter, work = first_pass([3, toy.VOCABULARY + 5, 4])
    assert Beam(work.task, "cpu", toy.VOCABULARY).next_step().tokens.tolist() == [3, 0, 4]
    drafter.run(work)
    assert drafter.reqs.cached.max() == 3


def test_a_model_that_yields_nan_costs_only_its_drafts(monkeypatch):
    monkeypatch.setattr(toy, "LOGITS", toy.LOGITS * np.nan)
    drafter, work = first_pass([1, 2, 3])
    drafter.run(work)
    drafter.run_all()
    assert not drafter.reqs.forest.confidence.any()
    check_slots(drafter)

"""What holds at every moment, whatever the network does, and what holds once it is good again."""

import collections

import pytest
from protocol.world import LEASE_S, VOCAB, Faults, World, candidates_after, paths_in

from sglang_spec.protocol.link import REFUSED_RETRY_S
from sglang_spec.protocol.sessions import HANDSHAKE_LEASE_S, MAX_LEASE_S

_NETWORK = {"loss": 0.1, "repeat": 0.1, "delay": 0.1}
_RESTARTS = {"drafter_restart": 0.01, "target_restart": 0.01, "partition": 0.005}
FAULTS = {
    "none": Faults(),
    "loss": Faults(loss=0.3),
    "repeats and reordering": Faults(repeat=0.3, delay=0.3),
    "restarts": Faults(**_RESTARTS),
    "all of them": Faults(**_NETWORK, **_RESTARTS),
    "a lying drafter": Faults(**_NETWORK, lies_to_target=0.3),
    "a lying target": Faults(**_NETWORK, lies_to_drafter=0.3),
}
VERSIONS = [(2, 2), (1, 2)]  # of the two targets, for each seed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check_bounds(world):
    reqs, capacity = world.drafter.reqs, world.drafter.sessions.capacity
    assert len(reqs) <= capacity.requests
    assert reqs.length.max() <= capacity.max_context
    for target in world.targets:
        assert set(target.link.rows.values()) <= set(target.texts)
        for row in target.link.rows.values():
            assert target.reqs.acknowledged[row] <= target.reqs.length[row]
            totals = collections.Counter()
            for (*before, token), confidence in target.tree(row).items():
                assert token < VOCAB
                assert confidence >= 0
                totals[tuple(before)] += confidence
            assert max(totals.values(), default=0) <= 1 + 1e-9


def check_texts(world):
    """The drafter holds the excerpt that it was sent, and then a prefix of what came after."""
    drafter, reqs = world.drafter, world.drafter.reqs
    for row in drafter.sessions.session_of:
        text, excerpt, length = world.opened[reqs.salt[row]]
        end = reqs.length[row] + reqs.skipped[row]
        assert end <= len(text)
        assert list(drafter.text(row)) == excerpt + text[length:end]


def check_trees(world):
    """Returns how many requests have a tree, each of which was made for the text as it is."""
    drafted = 0
    for target in world.targets:
        for row, text in target.texts.items():
            tree = target.tree(row)
            drafted += bool(tree)
            for (*before, token), confidence in tree.items():
                expected = candidates_after(text + before, len(text) + len(before))
                # In version 1, a token whose own guess was lost stands in for it, with no chance.
                assert confidence in (expected[token], 0)
    return drafted


@pytest.mark.parametrize("name", FAULTS)
def test_both_sides_stay_sound_and_then_recover(name):
    faults, drafted = FAULTS[name], 0
    lied_to = bool(faults.lies_to_drafter or faults.lies_to_target)
    for seed, versions in enumerate(VERSIONS):
        world = World(seed, faults, versions)
        for _ in range(200):
            world.tick()
            world.drafter.check_slots()
            check_bounds(world)
            if not faults.lies_to_drafter:
                check_texts(world)
            drafted += 0 if lied_to else check_trees(world)
        world.faults = Faults()
        check_recovery(world, lied_to)
        check_nothing_is_left(world)
    assert drafted > 50 or lied_to


def check_recovery(world, lied_to):
    if lied_to:  # a lie about a request may last as long as the request, or its lease
        world.run(LEASE_S, busy=False)
        for target in world.targets:
            for row in list(target.texts):
                target.finish(row)
        world.now += MAX_LEASE_S
    world.run(REFUSED_RETRY_S, busy=False)
    world.run(LEASE_S)
    world.run(3, busy=False)
    assert all(target.link.up for target in world.targets)
    assert check_trees(world) == sum(len(target.texts) for target in world.targets) > 0


def check_nothing_is_left(world):
    """One target closes its requests, and the other vanishes."""
    drafter, (polite, _) = world.drafter, world.targets
    for row in list(polite.texts):
        polite.finish(row)
    world.run(0.2, busy=False)
    assert not drafter.sessions.sessions[0].rows
    drafter.settle(world.now + HANDSHAKE_LEASE_S + 1)
    assert (drafter.kv, drafter.sessions.sessions, len(drafter.reqs.forest)) == ({}, {}, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_on_a_good_network_a_target_that_is_told_done_has_all_that_is_on_offer(version):
    """Also what was computed for an earlier ask, since it is never computed again."""
    world, compared = World(0, versions=(version, version)), 0
    reqs = world.drafter.reqs
    for _ in range(20):
        world.run(0.5)
        world.run(0.6, busy=False)
        for peer, target in enumerate(world.targets):
            for req, row in target.link.rows.items():
                there = world.drafter.sessions.sessions[peer].rows.get(req)
                if there is not None and reqs.done[there] and target.reqs.done[row]:
                    offered = paths_in(reqs.forest, there, reqs.offered)
                    assert offered.items() <= target.tree(row).items()
                    compared += bool(offered)
    assert compared > 30

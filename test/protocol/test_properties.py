"""What holds at every moment, whatever the network does, and what holds once it is good again."""

import collections

import numpy as np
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

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check_bounds(world):
    reqs, capacity = world.drafter.reqs, world.drafter.sessions.capacity
    assert len(reqs) <= capacity.requests
    assert reqs["length"].max() <= capacity.max_context
    for target in world.targets:
        assert set(target.link.entries.values()) <= set(target.texts)
        for entry in target.link.entries.values():
            assert target.reqs["acknowledged"][entry] <= target.reqs["length"][entry]
            totals = collections.Counter()
            for (*before, token), confidence in target.tree(entry).items():
                assert token < VOCAB
                assert confidence >= 0
                totals[tuple(before)] += confidence
            assert max(totals.values(), default=0) <= 1 + 1e-6  # they are float32


def check_texts(world):
    """The drafter holds the excerpt that it was sent, and then a prefix of what came after."""
    drafter, reqs = world.drafter, world.drafter.reqs
    for entry in drafter.sessions.session_of:
        text, excerpt, length = world.opened[reqs["salt"][entry]]
        end = reqs["length"][entry] + reqs["skipped"][entry]
        assert end <= len(text)
        assert list(drafter.text(entry)) == excerpt + text[length:end]


def check_trees(world):
    """Returns how many requests have a tree, each of which was made for the text as it is."""
    drafted = 0
    for target in world.targets:
        for entry, text in target.texts.items():
            tree = target.tree(entry)
            drafted += bool(tree)
            for (*before, token), confidence in tree.items():
                expected = candidates_after(text + before, len(text) + len(before))
                assert abs(confidence - expected[token]) < 1e-6
    return drafted


@pytest.mark.parametrize("name", FAULTS)
def test_both_sides_stay_sound_and_then_recover(name):
    faults, drafted = FAULTS[name], 0
    lied_to = bool(faults.lies_to_drafter or faults.lies_to_target)
    for lag in 0, 1:
        world = World(lag, faults, lag)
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
            for entry in list(target.texts):
                target.finish(entry)
        world.now += MAX_LEASE_S
    world.run(REFUSED_RETRY_S, busy=False)
    world.run(LEASE_S)
    world.run(3, busy=False)
    assert all(target.link.up for target in world.targets)
    assert check_trees(world) == sum(len(target.texts) for target in world.targets) > 0


def check_nothing_is_left(world):
    """One target closes its requests, and the other vanishes."""
    drafter, (polite, _) = world.drafter, world.targets
    for entry in list(polite.texts):
        polite.finish(entry)
    world.run(0.2, busy=False)
    assert not drafter.sessions.sessions[0].entries
    drafter.settle(world.now + HANDSHAKE_LEASE_S + 1)
    assert (drafter.slots_in_use, drafter.sessions.sessions, len(drafter.reqs)) == (0, {}, 0)


@pytest.mark.parametrize("lag", [0, 1])
def test_on_a_good_network_a_target_that_is_told_done_has_all_that_is_on_offer(lag):
    """Also what was computed for an earlier ask, since it is never computed again."""
    world, compared = World(0, lag=lag), 0
    reqs = world.drafter.reqs
    for _ in range(20):
        world.run(0.5)
        world.run(0.6, busy=False)
        for peer, target in enumerate(world.targets):
            for req, entry in target.link.entries.items():
                there = world.drafter.sessions.sessions[peer].entries.get(req)
                if there is None or reqs["is_asked"][there] or not reqs["depth"][there]:
                    continue
                if target.reqs["is_done"][entry]:
                    reqs["has_grown"][there] = True
                    offered = paths_in(reqs.report(np.array([there]))[1])
                    assert offered.items() <= target.tree(entry).items()
                    compared += bool(offered)
    assert compared > 30

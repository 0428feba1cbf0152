"""What the adapters for version 1 may cost. Its drafts are tested with those of version 2."""

import itertools

import numpy as np
import pytest
from protocol.world import Drafter, hello, over_the_wire

from sglang_spec.protocol import messages as m
from sglang_spec.protocol import v1


def drafts(*items):
    return over_the_wire(m.Drafts(1, 0.0, 0.0, 0.0, 0.0, 1, 1, list(items)))


def nodes(message):
    return np.frombuffer(over_the_wire(message).trees, m.TREE)["nodes"].tolist()


@pytest.fixture
def adapter():
    adapter = v1.DrafterAdapter()
    adapter.to_wire(m.TreeUpdate(1, 0.0, 5.0, opens=[m.Open(0, 1, [0])]))
    return adapter


def test_a_drafter_cannot_grow_a_tree_without_limit(adapter):
    tokens, sizes = itertools.count(), []
    for _ in range(10):
        guesses = [m.Guess([next(tokens)] * m.MAX_PATH, [1], [1.0]) for _ in range(m.MAX_GUESSES)]
        sizes += nodes(adapter.from_wire(drafts(m.Draft(0, 1, guesses, False))))
    assert 0 < max(sizes) <= m.MAX_NODES


def test_a_draft_that_adds_nothing_does_not_cost_the_whole_tree_again(adapter):
    guess = m.Guess([], [1, 2], [0.5, 0.25])
    said = ([guess], [], [guess], [m.Guess([1], [3], [0.5])])
    answers = (adapter.from_wire(drafts(m.Draft(0, 1, guesses, False))) for guesses in said)
    assert list(map(nodes, answers)) == [[2], [0], [0], [3]]


def test_a_target_is_sent_no_more_guesses_than_it_accepts():
    size = 200
    count = m.MAX_MESSAGE_GUESSES // (size - 4) + 1
    places = np.arange(size)
    message = m.Trees(1, 0.0, 0.0, 0.0, 0.0, 1, 1)
    message.trees = np.array([(req, 1, size, True) for req in range(count)], m.TREE).tobytes()
    # Chains of 50, so that nearly every node has a guess of its own.
    message.parents = np.tile(places * (places % 50 > 0), count).astype(m.PARENT).tobytes()
    message.tokens = np.tile(places, count).astype(m.TOKEN).tobytes()
    message.confidences = np.zeros(size * count, m.CONFIDENCE).tobytes()
    answer = over_the_wire(v1.TargetAdapter().to_wire(over_the_wire(message)))
    assert sum(len(draft.guesses) for draft in answer.drafts) == m.MAX_MESSAGE_GUESSES


def test_a_drafter_keeps_nothing_of_a_request_whose_loss_it_had_no_room_to_report():
    drafter = Drafter()
    sessions = drafter.sessions
    sessions.receive("target", hello(1, [1]), 0.0)
    sessions.receive("target", m.Update(1, 0.0, 5.0, [m.Open(0, 1, [1])]), 0.0)
    drafter.settle(0.0)
    assert sessions.sessions["target"].adapter._sent
    empty = [m.Open(1 + req, 0, []) for req in range(m.MAX_REQUESTS)]
    sessions.receive("target", m.Update(1, 0.0, 5.0, empty, [m.Ask(0, 9, [], 1, 0, False)]), 0.0)
    [(_, answer)] = drafter.settle(0.0)
    assert 0 not in answer.lost
    assert not sessions.sessions["target"].adapter._sent

import numpy as np
import pytest
from protocol.world import VOCAB, Target, over_the_wire

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.link import (
    HEARTBEAT_S,
    MAX_SILENCE_S,
    MAX_UNACKNOWLEDGED,
    RENEW_S,
    SILENCE_S,
)


def reply(target, *trees, now=1.0, echo=1.0, held_s=0.0, step_s=0.01, lost=(), rest_s=0.0):
    """A tree is (req, length, nodes, done), and a node (parent, token, confidence)."""
    nodes = np.array([node for tree in trees for node in tree[2]]).reshape(-1, 3)
    records = [(req, length, len(own), done) for req, length, own, done in trees]
    message = m.Trees(1, echo, held_s, step_s, 0.001, 4, 100, "", list(lost), rest_s=rest_s)
    message.trees = np.array(records, m.TREE).tobytes()
    message.parents = nodes[:, 0].astype(m.PARENT).tobytes()
    message.tokens = nodes[:, 1].astype(m.TOKEN).tobytes()
    message.confidences = nodes[:, 2].astype(m.CONFIDENCE).tobytes()
    target.link.receive(over_the_wire(message), now, promptly=True)


@pytest.fixture
def target():
    target = Target()
    target.receive(m.Welcome(1, 2, "small", 4096), 0.0)
    target.link.outgoing(1.0, 10)
    reply(target)
    return target


def opened(target, text):
    entry = target.open(text)
    target.ask(entry, 3)
    target.link.outgoing(1.0, 10)
    return entry


def commit(target, entry, *tokens):
    target.commit(entry, *tokens)
    target.ask(entry, 3)


def asks(update):
    return np.frombuffer(update.asks, m.ASK)


def committed(update):
    return asks(update)["start"].tolist(), np.frombuffer(update.tokens, m.TOKEN).tolist()


def test_asks_repeat_only_what_is_not_acknowledged(target):
    entry = opened(target, [0] * 1000)
    commit(target, entry, 1)
    target.link.outgoing(1.1, 10)
    commit(target, entry, 2)
    assert committed(target.link.outgoing(1.2, 10)) == ([1000], [1, 2])
    reply(target, (0, 1002, [], False))
    commit(target, entry, 3)
    assert committed(target.link.outgoing(1.3, 10)) == ([1002], [3])


def test_a_drafter_that_never_acknowledges_costs_bounded_messages(target):
    entry, sizes = opened(target, [0]), []
    while not target.reqs["is_lost"][entry]:
        commit(target, entry, *[1] * 8)
        update = target.link.outgoing(1.0, 10)
        sizes += asks(update)["tokens"].tolist()
        assert len(sizes) < 10_000
    assert max(sizes) <= MAX_UNACKNOWLEDGED
    assert update.closes == [0]


def test_a_late_tree_is_used_only_where_the_text_took_its_path(target):
    entry = opened(target, [0])
    commit(target, entry, 1)
    reply(target, (0, 1, [(0, 1, 0.5), (0, 3, 0.25), (1, 2, 0.5), (2, 0, 0.75)], True))
    assert target.tree(entry) == {(2,): 0.5}
    assert not target.reqs["is_done"][entry]


def test_a_tree_replaces_only_its_own_requests_and_an_acknowledgement_none(target):
    first, second, third = (opened(target, [0]) for _ in range(3))
    reply(target, *[(req, 1, [(0, 1, 0.5), (1, req, 0.5)], False) for req in range(3)])
    reply(target, (0, 1, [(0, 2, 0.5)], False), (1, 1, [(0, 2, 0.5), (1, 2, 0.25)], False))
    reply(target, (0, 1, [(0, 3, 0.5)], True), (1, 1, [], True), (9, 1, [(0, 1, 1.0)], True))
    assert target.tree(first) == {(3,): 0.5}
    assert target.tree(second) == {(2,): 0.5, (2, 2): 0.25}
    assert target.tree(third) == {(1,): 0.5, (1, 2): 0.5}
    assert target.reqs["is_done"][[first, second, third]].tolist() == [True, True, False]


def test_a_new_request_does_not_inherit_the_tree_of_its_entry(target):
    entry, other = opened(target, [0]), opened(target, [0])
    reply(target, (0, 1, [(0, 1, 0.5)], True))
    assert target.tree(entry)
    target.close(entry)
    assert opened(target, [0]) == entry
    reply(target, (0, 1, [(0, 1, 0.5)], True), (1, 1, [(0, 2, 0.5)], True))
    assert (target.tree(entry), target.tree(other)) == ({}, {(2,): 0.5})


def test_siblings_are_real_distinct_tokens_with_possible_confidences(target):
    entry = opened(target, [0])
    siblings = [(0, token, 1.0) for token in (1, 1, 2, VOCAB)]
    reply(target, (0, 1, [*siblings, (1, 0, 0.5), (2, 3, 1.0), (4, 3, 1.0)], True))
    assert target.tree(entry) == {(1,): 0.5, (2,): 0.5, (1, 0): 0.5}


def test_a_node_keeps_only_its_first_eight_children():
    target = Target(vocab_size=100)
    target.receive(m.Welcome(1, 2, "small", 4096), 0.0)
    entry = opened(target, [0])
    siblings = [(0, token, 0.0625) for token in range(10)]
    reply(target, (0, 1, [*siblings, (8, 1, 0.5), (9, 1, 0.5)], True))
    assert set(target.tree(entry)) == {*zip(range(8)), (7, 1)}


def test_a_drafter_cannot_lose_a_request_that_it_has_not_been_sent(target):
    sent, unsent = opened(target, [0]), target.open([1])
    reply(target, lost=[0, 1])
    assert target.reqs["is_lost"][[sent, unsent]].tolist() == [True, False]
    assert [opened.req for opened in target.link.outgoing(1.1, 10).opens] == list(
        target.link.entries
    )


@pytest.mark.parametrize(("step_s", "patience_s"), [(0.001, SILENCE_S), (1e12, MAX_SILENCE_S)])
def test_a_silent_drafter_is_given_up_and_greeted_afresh(target, step_s, patience_s):
    reply(target, step_s=step_s)
    link, entry = target.link, opened(target, [0])
    assert isinstance(link.outgoing(0.9 + patience_s, 10), m.TreeUpdate)
    greeting = link.outgoing(1.1 + patience_s, 10)
    assert (type(greeting), greeting.session) == (m.Hello, 2)
    assert (target.reqs["is_lost"][entry], link.up, link.reason) == (True, False, "silent")


def test_an_echo_from_the_future_ends_the_session(target):
    reply(target, echo=1e9)
    assert (target.link.up, target.link.reason.partition(":")[0]) == (False, "nonsense")


def test_an_idle_link_sends_only_heartbeats_and_renews_its_requests(target):
    opened(target, [0])
    reply(target)
    assert target.link.outgoing(1 + HEARTBEAT_S / 2, 10) is None
    assert target.link.outgoing(1 + HEARTBEAT_S, 10).asks == b""
    reply(target)
    assert asks(target.link.outgoing(1.1 + RENEW_S, 10))["req"].tolist() == [0]


def test_what_was_pending_for_a_shorter_text_is_not_renewed(target):
    entry = opened(target, [0])
    target.ask(entry, 3, outcomes=2, pending=[1, 2], parents=[0, 1])
    assert asks(target.link.outgoing(1.0, 10))["pending"].tolist() == [2]
    reply(target)
    target.commit(entry, 1)
    assert asks(over_the_wire(target.link.outgoing(1.1 + RENEW_S, 10)))["pending"].tolist() == [0]


def test_credit_from_before_an_open_is_not_spent_twice(target):
    target.open([0] * 100)
    target.link.outgoing(2.0, 10)
    reply(target, echo=1.0)
    assert not target.link.accepts_more
    reply(target, echo=2.0)
    assert target.link.accepts_more


def test_the_round_trip_leaves_out_the_time_at_the_drafter(target):
    for start in range(2, 60):
        target.link.outgoing(start, 10)
        reply(target, echo=start, held_s=0.3, now=start + 0.32)
    assert target.link.round_trip_s == pytest.approx(0.02, rel=0.05)


def test_one_stall_adds_little_to_the_round_trip_and_a_far_drafter_is_soon_believed(target):
    target.link.outgoing(2.0, 10)
    reply(target, echo=2.0, now=400.0)
    assert target.link.round_trip_s < 0.06
    for start in range(401, 441):
        target.link.outgoing(start, 10)
        reply(target, echo=start, now=start + 0.5)
    assert target.link.round_trip_s == pytest.approx(0.5, rel=0.05)


def test_before_a_long_step_every_request_gets_a_lease_that_outlasts_it(target):
    link, _, busy = target.link, opened(target, [0]), opened(target, [1])
    commit(target, busy, 5)
    update = link.outgoing(1.01, 100)
    assert (asks(update)["req"].tolist(), update.lease_s) == ([0, 1], 100)
    assert link.outgoing(1.02, 100) is None
    link.outgoing(1.01 + HEARTBEAT_S, 10)
    assert len(asks(link.outgoing(1.02 + HEARTBEAT_S, 100))) == 2


def test_a_late_word_from_an_earlier_session_changes_nothing(target):
    entry = opened(target, [1, 2])
    target.receive(m.Refusal(0, "session", "it has ended"), 1.0)
    target.receive(m.Trees(0, 1.0, 0.0, 0.01, 0.001, 4, 100, "", [0]), 1.0)
    assert target.link.up
    assert target.is_open(entry)


@pytest.mark.parametrize("rest_s", [0.0, 0.03])
def test_a_request_that_is_passed_over_stays_ready_only_if_that_was_for_a_rest(target, rest_s):
    entry = opened(target, [0])
    reply(target, (0, 1, [(0, 5, 0.5)], True))
    commit(target, entry, 1)
    target.link.outgoing(1.1, 10)
    reply(target, (0, 2, [], True), now=1.1, echo=1.1, rest_s=rest_s)
    assert target.reqs.is_ready(np.array([entry])).all() == (rest_s > 0)

import collections
import itertools

import numpy as np
import pytest
from protocol.world import Drafter, hello, make_sessions, over_the_wire

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.sessions import MAX_LEASE_S, REPLY_S


class Connection:
    """A target that opens whatever it likes, whatever room it was given."""

    def __init__(self, sessions, identity=""):
        self.sessions, self._ids = sessions, itertools.count()
        sessions.receive(self, hello(1), 0.0, identity)

    @property
    def session(self):
        return self.sessions.sessions[self]

    @property
    def held(self):
        return len(self.session.entries)

    def post(self, now=0.0, asks=(), **parts):
        update = m.TreeUpdate(1, now, 10.0, **parts)
        update.asks = np.array([record for record, _ in asks], m.ASK).tobytes()
        update.tokens = np.array([t for _, tokens in asks for t in tokens], m.TOKEN).tobytes()
        self.sessions.receive(self, over_the_wire(update), now)

    def send(self, now=0.0, **parts):
        self.post(now, **parts)
        return dict(self.sessions.outgoing(now + REPLY_S))[self]

    def open(self, count, tokens=(1,)):
        opens = [m.Open(next(self._ids), len(tokens), list(tokens)) for _ in range(count)]
        return self.send(opens=opens)


def ask(req, start, tokens=(), depth=2):
    return (req, start, len(tokens), 0.0, depth, False, 0, 0), tokens


def test_equal_request_ids_of_two_targets_do_not_collide():
    drafter = Drafter()
    first, second = Connection(drafter.sessions, "team"), Connection(drafter.sessions, "team")
    first.open(1, [1, 1])
    second.open(1, [2, 2])
    first.send(asks=[ask(0, 2, [3])])
    assert [drafter.text(c.session.entries[0]) for c in (first, second)] == [(1, 1, 3), (2, 2)]
    first.send(closes=[0])
    assert (first.held, second.held) == (0, 1)


def test_a_newcomer_draws_level_with_a_target_that_took_everything():
    sessions = make_sessions(requests=12)
    early, late = Connection(sessions), Connection(sessions)
    early.open(50)
    assert late.send().room == 6
    late.open(50)
    assert len(early.send().lost) <= 6
    early.open(50)
    assert (early.held, late.held) == (6, 6)


def test_many_connections_of_one_credential_share_one_part():
    sessions = make_sessions(requests=12)
    crowd, modest = (
        [Connection(sessions, "crowd") for _ in range(3)],
        Connection(sessions, "modest"),
    )
    for connection in [*crowd, modest] * 3:
        connection.open(50)
    assert [connection.held for connection in (*crowd, modest)] == [2, 2, 2, 6]


def test_one_credential_has_one_backlog_of_prompts():
    sessions = make_sessions(backlog=40)
    first, second, other = (Connection(sessions, name) for name in ("team", "team", "other"))
    assert (first.send().credit, other.send().credit) == (20, 40)
    first.open(1, [1] * 50)
    assert second.open(1).lost == [0]
    assert other.open(1).lost == []
    assert sessions.refusals == {"pace": 1}


def test_scarce_steps_are_shared_by_credential():
    drafter, rows = Drafter(rows=8, requests=64), collections.Counter()
    connections = [Connection(drafter.sessions, "crowd") for _ in range(5)]
    connections.append(Connection(drafter.sessions, "modest"))
    for connection in connections:
        connection.open(8)
        connection.send(asks=[ask(req, 1, depth=31) for req in range(8)])
    for _ in range(20):
        drafter.step(0.0)
    reqs = drafter.reqs
    for entry, session in drafter.sessions.session_of.items():
        drafted = sum(slot > 0 for _, slot in drafter.nodes(entry))
        rows[session.identity] += reqs["cached"][entry] + drafted
    assert rows["modest"] == pytest.approx(rows["crowd"], abs=8)
    assert rows["modest"] > 0


def test_connecting_again_earns_no_head_start():
    sessions = make_sessions()
    sessions.served[Connection(sessions, "steady").session.account] = 1000
    assert sessions.served[Connection(sessions, "fresh").session.account] == 1000


def test_a_request_that_is_refused_evicts_nobody():
    sessions = make_sessions(requests=4, tokens=20)
    early, late = Connection(sessions), Connection(sessions)
    early.open(4)
    assert late.open(1, [1] * 30).lost == [0]
    assert (early.held, sessions.refusals) == (4, {"memory": 1})


def test_a_draining_drafter_grants_no_room():
    connection = Connection(make_sessions())
    connection.open(2)
    connection.sessions.capacity.requests = 0
    reply = connection.open(1)
    assert (reply.room, reply.lost) == (0, [2])


@pytest.mark.parametrize(
    ("length", "bad", "reason"),
    [
        (1, ask(0, 2), "gap"),
        (1, ask(0, 1, [1] * 60), "context"),
        (m.MAX_COUNT, ask(0, m.MAX_COUNT, [1]), "context"),
    ],
)
def test_an_ask_that_cannot_be_followed_loses_its_request(length, bad, reason):
    sessions = make_sessions()
    reply = Connection(sessions).send(opens=[m.Open(0, length, [1])], asks=[bad])
    assert (reply.lost, len(sessions.reqs), sessions.refusals) == ([0], 0, {reason: 1})


def test_a_request_that_is_not_mentioned_outlives_its_lease_no_longer():
    connection = Connection(make_sessions())
    connection.open(2)
    connection.send(now=8.0, asks=[ask(1, 1)])
    connection.sessions.expire(12.0)
    assert (connection.send(now=12.0).lost, list(connection.session.entries)) == ([0], [1])


def test_a_target_cannot_lease_a_request_for_ever():
    connection = Connection(sessions := make_sessions())
    sessions.receive(connection, m.TreeUpdate(1, 0.0, 1e9, opens=[m.Open(0, 1, [1])]), 0.0)
    sessions.expire(MAX_LEASE_S - 1)
    assert len(sessions.reqs) == 1
    sessions.expire(MAX_LEASE_S + 1)
    assert len(sessions.reqs) == 0


def test_an_ask_that_needs_no_step_still_gets_its_tree():
    """The target may lack it: it was lost, or an earlier ask had no use for this part of it."""
    drafter = Drafter()
    connection = Connection(drafter.sessions)
    connection.post(opens=[m.Open(0, 1, [1])], asks=[ask(0, 1)])
    drafter.finish(0.0)
    [_welcome, (_, first)] = drafter.settle(0.0)
    connection.post(1.0, asks=[ask(0, 1)])
    assert not drafter.step(1.0)
    [(_, again)] = drafter.settle(1.0)
    assert (again.trees, again.tokens) == (first.trees, first.tokens)
    assert first.tokens


def news(drafter, now):
    """Of each tree that is sent: whether it has nodes, and whether it is done."""
    trees = (np.frombuffer(getattr(a, "trees", b""), m.TREE) for _, a in drafter.settle(now))
    return [(bool(tree["nodes"]), bool(tree["done"])) for each in trees for tree in each]


def asked(depth=3, length=1, **parts):
    drafter = Drafter(max_context=200)
    opens = [m.Open(0, length, [1] * length)]
    Connection(drafter.sessions).post(opens=opens, asks=[ask(0, length, depth=depth)], **parts)
    return drafter


def test_an_update_with_time_to_spare_gets_one_answer_once_its_asks_are_met():
    drafter = asked(due_s=1.0)
    while drafter.step(0.0):
        assert news(drafter, 0.0) == []
    assert (news(drafter, 0.0), news(drafter, 5.0)) == ([(True, True)], [])


@pytest.mark.parametrize(("due_s", "now"), [(0.0, 0.0), (0.05, 0.045)])
def test_a_tree_is_sent_whenever_it_grows_if_another_step_would_make_it_late(due_s, now):
    drafter, sent = asked(due_s=due_s), []
    while drafter.step(now):
        sent += news(drafter, now)
    assert sent + news(drafter, now) == [(True, False), (True, False), (True, True)]


def test_an_update_is_answered_in_time_even_if_nothing_is_drafted():
    drafter = asked(due_s=1.0)
    assert (news(drafter, REPLY_S / 2), news(drafter, REPLY_S)) == ([], [(False, False)])


def test_a_prompt_that_needs_a_prefill_is_acknowledged_at_once():
    assert news(asked(length=100, due_s=1.0), 0.0) == [(False, False)]

import itertools

import pytest
from protocol.world import VOCAB, make_link

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.link import (
    HEARTBEAT_S,
    MAX_NEW_NODES,
    MAX_SILENCE_S,
    MAX_UNACKNOWLEDGED,
    RENEW_S,
    SILENCE_S,
    Wish,
)


def reply(link, *drafts, now=1.0, echo=1.0, held_s=0.0, step_s=0.01, credit=100):
    message = m.Drafts(1, echo, held_s, step_s, 0.001, 4, credit, list(drafts))
    link.receive(message, now, promptly=True)


@pytest.fixture
def link():
    link = make_link()
    link.receive(m.Welcome(1, 1, "small", 4096), 0.0, promptly=True)
    link.outgoing(1.0, 10)
    reply(link)
    return link


def opened(link, text):
    track = link.open(text, list(text), None, 0)
    link.ask(track, Wish(3))
    link.outgoing(1.0, 10)
    return track


def commit(track, *tokens):
    track.text += tokens
    track.advance()
    track.link.ask(track, Wish(3))


def test_asks_repeat_only_what_is_not_acknowledged(link):
    track = opened(link, [0] * 1000)
    commit(track, 1)
    link.outgoing(1.1, 10)
    commit(track, 2)
    assert [(a.start, a.tokens) for a in link.outgoing(1.2, 10).asks] == [(1000, [1, 2])]
    reply(link, m.Draft(0, 1002, [], False))
    commit(track, 3)
    assert [(a.start, a.tokens) for a in link.outgoing(1.3, 10).asks] == [(1002, [3])]


def test_a_drafter_that_never_acknowledges_costs_bounded_messages(link):
    track, sizes = opened(link, [0]), []
    while not track.lost:
        commit(track, *[1] * 8)
        update = link.outgoing(1.0, 10)
        sizes += [len(ask.tokens) for ask in update.asks]
        assert len(sizes) < 10_000
    assert max(sizes) <= MAX_UNACKNOWLEDGED
    assert update.closes == [track.req]


def test_a_late_guess_is_used_only_if_the_text_took_its_path(link):
    track = opened(link, [0])
    commit(track, 1)
    reply(link, m.Draft(0, 1, [m.Guess([1], [2], [0.5]), m.Guess([3], [0], [0.9])], True))
    assert track.root.candidates == [(2, 0.5)]
    assert not track.done


def test_candidates_are_real_distinct_tokens_with_possible_confidences(link):
    track = opened(link, [0])
    reply(link, m.Draft(0, 1, [m.Guess([], [1, 1, 2, VOCAB, 3], [1.0] * 4)], True))
    assert [token for token, _ in track.root.candidates] == [1, 2]
    assert sum(p for _, p in track.root.candidates) <= 1


def test_a_drafter_cannot_grow_a_tree_without_limit(link):
    track, tokens = opened(link, [0]), itertools.count()
    for _ in range(10):
        guesses = [m.Guess([next(tokens)] * m.MAX_PATH, [1], [1.0]) for _ in range(m.MAX_GUESSES)]
        reply(link, m.Draft(0, 1, guesses, False))
    assert 0 < len(list(track.root.below())) <= MAX_NEW_NODES + m.MAX_PATH


@pytest.mark.parametrize(("step_s", "patience_s"), [(0.001, SILENCE_S), (1e12, MAX_SILENCE_S)])
def test_a_silent_drafter_is_given_up_and_greeted_afresh(link, step_s, patience_s):
    reply(link, step_s=step_s)
    track = opened(link, [0])
    assert isinstance(link.outgoing(0.9 + patience_s, 10), m.Update)
    greeting = link.outgoing(1.1 + patience_s, 10)
    assert (type(greeting), greeting.session) == (m.Hello, 2)
    assert (track.lost, link.up, link.reason) == (True, False, "silent")


def test_an_echo_from_the_future_ends_the_session(link):
    reply(link, echo=1e9)
    assert (link.up, link.reason.partition(":")[0]) == (False, "nonsense")


def test_an_idle_link_sends_only_heartbeats_and_renews_its_requests(link):
    opened(link, [0])
    reply(link)
    assert link.outgoing(1 + HEARTBEAT_S / 2, 10) is None
    assert link.outgoing(1 + HEARTBEAT_S, 10).asks == []
    reply(link)
    assert [ask.req for ask in link.outgoing(1.1 + RENEW_S, 10).asks] == [0]


def test_credit_from_before_an_open_is_not_spent_twice(link):
    link.open([0] * 100, [0] * 100, None, 0)
    link.outgoing(2.0, 10)
    reply(link, echo=1.0)
    assert not link.accepts_more
    reply(link, echo=2.0)
    assert link.accepts_more


def test_the_round_trip_leaves_out_the_time_at_the_drafter(link):
    for start in range(2, 60):
        link.outgoing(start, 10)
        reply(link, echo=start, held_s=0.3, now=start + 0.32)
    assert link.round_trip_s == pytest.approx(0.02, rel=0.05)


def test_before_a_long_step_every_request_gets_a_lease_that_outlasts_it(link):
    resting, busy = opened(link, [0]), opened(link, [1])
    commit(busy, 5)
    update = link.outgoing(1.01, 100)
    assert (sorted(a.req for a in update.asks), update.lease_s) == ([resting.req, busy.req], 100)
    assert link.outgoing(1.02, 100) is None
    link.outgoing(1.01 + HEARTBEAT_S, 10)
    assert len(link.outgoing(1.02 + HEARTBEAT_S, 100).asks) == 2

"""No message that the decoders let through makes a side raise, work without end, or keep memory.

The peers here follow no conversation. They make messages up, close enough to the truth to be used.
"""

import pickle
import random

import numpy as np
import pytest
from protocol.garbling import garble
from protocol.world import VOCAB, Drafter, Target, hello, over_the_wire

from sglang_spec.policy.drafter.worth import MAX_COMPUTED
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.sessions import MAX_LEASE_S
from sglang_spec.transport.codec import MalformedError

SEEDS, ROUNDS = 2, 150

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.parametrize("version", m.VERSIONS),
    pytest.mark.parametrize("seed", range(SEEDS)),
]


def held_bytes(thing):
    return len(pickle.dumps(thing))


def some_tokens(rng, count):
    return rng.choices([*range(VOCAB + 1), m.MAX_COUNT], [9] * VOCAB + [1, 1], k=count)


def some_shares(rng, count):
    return rng.choices([0.0, 1e-45, 0.1, 0.5, 1.0], k=count)


def some_parents(rng, count):
    shape = rng.choice([lambda place: place, lambda place: 0, lambda place: rng.randint(0, place)])
    return [shape(place) for place in range(count)]


def joined(kind, lists):
    return np.array([item for items in lists for item in items], kind).tobytes()


def decoded(rng, message):
    """The message, perhaps garbled but in its session, or None if the decoder refuses it."""
    if rng.random() < 0.3:
        session, message = message.session, garble(rng, message)
        message.session = session
    try:
        return over_the_wire(message)
    except MalformedError:
        return None


def made_up_answer(rng, version, update, lengths):
    """`lengths` has each request's text, by id."""
    ids = sorted({*rng.sample(list(lengths), rng.randint(0, len(lengths))), 2**63 - 1})
    heads = [(req, max(0, lengths.get(req, 0) + rng.choice([0, 0, 0, -1, -3, 1]))) for req in ids]
    lost = [max(lengths, default=0) + rng.randint(-2, 2) & 0xFFFF] * rng.choice([0, 0, 0, 0, 2])
    load = update.session, update.sent_at, 0.0, 0.01, 0.001, 8, 1000
    if version == 1:
        drafts = [m.Draft(*head, made_up_guesses(rng), True) for head in heads * rng.randint(1, 2)]
        return m.Drafts(*load, drafts, lost)
    sizes = rng.choices([0, 1, 5, 30, m.MAX_NODES], [3, 3, 9, 3, 1], k=len(heads))
    return m.Trees(
        *(*load, "", lost),
        joined(m.TREE, [[(*h, size, True) for h, size in zip(heads, sizes, strict=True)]]),
        joined(m.PARENT, [some_parents(rng, size) for size in sizes]),
        joined(m.TOKEN, [some_tokens(rng, sum(sizes))]),
        joined(m.CONFIDENCE, [some_shares(rng, sum(sizes))]),
    )


def made_up_guesses(rng):
    depths = rng.choices([0, 1, 2, m.MAX_PATH], [5, 5, 5, 1], k=rng.randint(0, 4))
    sizes = [rng.randint(0, m.MAX_CANDIDATES) for _ in range(2)]
    return [
        m.Guess(some_tokens(rng, depth), some_tokens(rng, sizes[0]), some_shares(rng, sizes[1]))
        for depth in depths
    ]


def test_a_target_survives_any_answer(seed, version):
    rng, target, rows, offered = random.Random(seed), Target(), [], 0
    link, reqs = target.link, target.reqs

    def speak(now):
        update = over_the_wire(link.outgoing(now, 10.0))
        if isinstance(update, m.Hello):
            link.receive(m.Welcome(update.session, version, "small", 4096), now, promptly=True)
            return speak(now)
        return update

    most_bytes = held_bytes(reqs) + 200 * reqs.capacity * m.MAX_NODES
    for now in range(1, ROUNDS):
        update = speak(float(now))
        if rows and rng.random() < 0.3:
            target.close(rows.pop(rng.randrange(len(rows))))
        if len(rows) < reqs.capacity:
            rows.append(target.open([0, 1, 2]))
        for _ in range(rng.randint(1, 3)):
            lengths = {req: int(reqs.length[row]) for req, row in link.rows.items()}
            if answer := decoded(rng, made_up_answer(rng, version, update, lengths)):
                answer.echo = min(answer.echo, update.sent_at)  # or the session would end
                link.receive(answer, now, promptly=True)
        reqs.merge()
        for row in filter(target.is_open, rows):
            target.commit(row, *rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 2])))
            target.ask(row, 3)
        forest = reqs.drafts(np.array(rows))
        check_forest(forest, reqs.length[rows])
        offered += len(forest)
        assert held_bytes(reqs) < most_bytes
    assert offered > ROUNDS

    for row in rows:
        target.close(row)
    speak(float(ROUNDS))
    besides_the_table = vars(link) | {"_ids": None, "_sessions": None, "_reqs": None}
    assert held_bytes(besides_the_table) < 1000


def check_forest(forest, lengths):
    """What the target's policies take on trust."""
    assert np.bincount(forest.owner).max(initial=0) <= m.MAX_NODES
    assert (forest.parent < np.arange(len(forest))).all()
    assert ((forest.token >= 0) & (forest.token < VOCAB)).all()
    assert ((forest.confidence >= 0) & (forest.confidence <= 1)).all()
    below = forest.parent >= 0
    assert (forest.owner[forest.parent] == forest.owner)[below].all()
    expected = np.where(below, forest.position[forest.parent] + 1, lengths[forest.owner])
    assert (forest.position == expected).all()


def made_up_update(rng, version, now, lengths, new_id):
    length = rng.choice([3, 20, 58, 500, m.MAX_COUNT - 1])
    sampling = rng.choice([None, m.Sampling(2**63 - 1, 5e-324, m.MAX_COUNT, 0.0, 1.0)])
    text = some_tokens(rng, min(length, rng.choice([0, 3, 20, 58, 61])))
    opens = [m.Open(new_id, length, text, sampling, 2**63 - 1)] * rng.randint(1, 2)
    closes = [req for req in lengths if rng.random() < 0.1] * 2
    asks = []
    for req, end in sorted((lengths | {new_id: length, 2**63 - 1: 0}).items()):
        start = max(0, end + rng.choices([0, -2, -100, 1], [30, 5, 1, 1])[0])
        tokens = some_tokens(rng, rng.choices([0, 1, 2, 15, 99], [9, 9, 9, 1, 1])[0])
        pending = rng.choice([0, 3, m.MAX_PENDING])
        wanted = rng.choice([0, 2, m.MAX_DEPTH]), *some_shares(rng, 1), rng.random() < 0.5
        verified = some_tokens(rng, pending), some_parents(rng, pending)
        asks.append(m.Ask(req, start, tokens, *wanted, rng.choice([0, m.MAX_OUTCOMES]), *verified))
    if version == 1:
        return m.Update(1, now, 10.0, opens, rng.choices(asks, k=2) + asks, closes)
    records = [
        (a.req, a.start, len(a.tokens), a.floor, a.depth, a.branch, a.outcomes, len(a.pending))
        for a in asks
    ]
    return m.TreeUpdate(
        *(1, now, 10.0, rng.choice([0.0, 5e-324, 0.01, 1e12]), opens, closes),
        joined(m.ASK, [records]),
        joined(m.TOKEN, [ask.tokens for ask in asks]),
        joined(m.TOKEN, [ask.pending for ask in asks]),
        joined(m.PARENT, [ask.pending_parents for ask in asks]),
    )


def test_a_drafter_survives_any_update(seed, version):
    rng, drafter, steps = random.Random(seed), Drafter(), 0
    sessions, reqs = drafter.sessions, drafter.reqs
    for now in range(ROUNDS):
        if now % 30 == 0 or "target" not in sessions.sessions:
            sessions.end("target")  # since one absurd id or time may have shut all later ones out
            sessions.receive("target", hello(1, [version]), now)
        session = sessions.sessions["target"]
        for _ in range(rng.randint(1, 2)):
            ends = {req: int((reqs.length + reqs.skipped)[r]) for req, r in session.rows.items()}
            new_id = min(session.last_opened + 1, 2**62)
            if update := decoded(rng, made_up_update(rng, version, float(now), ends, new_id)):
                sessions.receive("target", update, now)
        steps += sum(drafter.step(now) for _ in range(rng.randint(0, 2)))
        for _, answer in drafter.settle(now):
            over_the_wire(answer)
        drafter.check_slots()
        assert reqs.length.max() <= sessions.capacity.max_context
        assert not session.lost
    assert steps > ROUNDS / 2

    # Each step reads a token of a text, or computes a node.
    most = len(reqs) * (sessions.capacity.max_context + 2 * MAX_COMPUTED)
    assert not all(drafter.step(ROUNDS) for _ in range(most + 1))
    drafter.settle(ROUNDS + MAX_LEASE_S + 1)
    assert (drafter.kv, sessions.sessions, sessions.session_of) == ({}, {}, {})
    assert len(reqs) == len(reqs.forest) == 0

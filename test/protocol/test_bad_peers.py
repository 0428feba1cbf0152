"""No message that the decoders let through makes a side raise, work without end, or keep memory.

The peers here follow no conversation. They make messages up, close enough to the truth to be used.
"""

import collections
import functools
import pickle
import random

import numpy as np
import pytest
from policy.simulation import target as simulation
from policy.simulation.language import Language
from policy.simulation.scenario import Scenario, Workload, linear_profile
from protocol.garbling import garble
from protocol.world import VOCAB, Drafter, Target, hello, over_the_wire

from sglang_spec.config.options import Options
from sglang_spec.policy.target.wait import MAX_WAIT_STEPS
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.remote_reqs import MOST_CHILDREN
from sglang_spec.protocol.sessions import MAX_LEASE_S, Capacity
from sglang_spec.translation.pairs import Pairs
from sglang_spec.translation.sessions import TranslatingSessions
from sglang_spec.transport.codec import MalformedError

SEEDS, ROUNDS = 2, 150

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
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


def made_up_answer(rng, update, lengths):
    """`lengths` has each request's text, by id."""
    ids = sorted({*rng.sample(list(lengths), rng.randint(0, len(lengths))), 2**63 - 1})
    heads = [(req, max(0, lengths.get(req, 0) + rng.choice([0, 0, 0, -1, -3, 1]))) for req in ids]
    lost = [max(lengths, default=0) + rng.randint(-2, 2) & 0xFFFF] * rng.choice([0, 0, 0, 0, 2])
    load = update.session, update.sent_at, 0.0, 0.01, 0.001, 8, 1000
    sizes = rng.choices([0, 1, 5, 30, m.MAX_NODES], [3, 3, 9, 3, 1], k=len(heads))
    return m.Trees(
        *(*load, "", lost),
        joined(m.TREE, [[(*h, size, True) for h, size in zip(heads, sizes, strict=True)]]),
        joined(m.PARENT, [some_parents(rng, size) for size in sizes]),
        joined(m.TOKEN, [some_tokens(rng, sum(sizes))]),
        joined(m.CONFIDENCE, [some_shares(rng, sum(sizes))]),
    )


def test_a_target_survives_any_answer(seed):
    rng, target, entries, offered = random.Random(seed), Target(), [], 0
    link, reqs = target.link, target.reqs

    def speak(now):
        update = over_the_wire(link.outgoing(now, 10.0))
        if isinstance(update, m.Hello):
            link.receive(m.Welcome(update.session, m.VERSION, "small", 4096), now, promptly=True)
            return speak(now)
        return update

    for now in range(1, ROUNDS):
        update = speak(float(now))
        if entries and rng.random() < 0.3:
            target.close(entries.pop(rng.randrange(len(entries))))
        if len(entries) < len(reqs.facts):
            entries.append(target.open([0, 1, 2]))
        for _ in range(rng.randint(1, 3)):
            lengths = {req: int(reqs["length"][entry]) for req, entry in link.entries.items()}
            if answer := decoded(rng, made_up_answer(rng, update, lengths)):
                answer.echo = min(answer.echo, update.sent_at)  # or the session would end
                link.receive(answer, now, promptly=True)
        for entry in filter(target.is_open, entries):
            target.commit(entry, *rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 2])))
            target.ask(entry, 3)
        for tree in map(target.tree, entries):
            check_tree(tree)
            offered += len(tree)
    assert offered > ROUNDS

    for entry in entries:
        target.close(entry)
    speak(float(ROUNDS))
    besides_the_table = vars(link) | {"_ids": None, "_sessions": None, "_reqs": None}
    assert held_bytes(besides_the_table) < 1000


def check_tree(tree):
    """What the target's policies take on trust."""
    assert len(tree) <= m.MAX_NODES
    siblings = collections.defaultdict(list)
    for path, confidence in tree.items():
        assert 0 <= path[-1] < VOCAB
        siblings[path[:-1]].append(confidence)
    for confidences in siblings.values():
        assert len(confidences) <= MOST_CHILDREN
        assert 0 <= min(confidences) <= sum(confidences) <= 1 + 1e-6


@pytest.mark.parametrize("mode", ["auto", "ordinary"])
def test_a_planner_goes_on_whatever_its_drafter_says(seed, mode):
    rng, profiles = random.Random(seed), (linear_profile(0.02, 1e-4), linear_profile(0.002, 1e-5))
    workload, options = Workload(4, ((20, 30),)), Options(mode=mode)
    backend = ["cpu", "padded"][seed % 2]
    target = simulation.Target(Scenario(*profiles, Language(0.7), workload, options, backend))
    [drafter], [link] = target.drafters.values(), [d.link for d in target.planner.drafters]
    honest, reqs, lies = drafter.receive, target.planner.requests, []

    def lie(answer):
        if not isinstance(answer, m.Trees):
            return answer
        lengths = {req: int(reqs["length"][entry]) for req, entry in link.entries.items()}
        update = m.TreeUpdate(answer.session, answer.echo, 10.0)
        said = decoded(rng, rng.choice([answer, made_up_answer(rng, update, lengths)]))
        if said and said != answer:
            said.echo = min(said.echo, answer.echo)  # or the session would end
            lies.append(said)
        return said

    drafter.receive = lambda now: filter(None, map(lie, honest(now)))
    for _ in range(ROUNDS):
        target.turn()
    assert len(lies) > ROUNDS / 5
    # No round waits for longer than a few of its own steps.
    assert target.ends_at < ROUNDS * (1 + MAX_WAIT_STEPS) * 0.03


def made_up_update(rng, now, lengths, new_id):
    length = rng.choice([3, 20, 58, 500, m.MAX_COUNT - 1])
    sampling = rng.choice([None, m.Sampling(2**63 - 1, 5e-324, m.MAX_COUNT, 0.0, 1.0)])
    text = some_tokens(rng, min(length, rng.choice([0, 3, 20, 58, 61])))
    opens = [m.Open(new_id, length, text, sampling, 2**63 - 1)] * rng.randint(1, 2)
    closes = [req for req in lengths if rng.random() < 0.1] * 2
    records, new, pending, parents = [], [], [], []
    for req, end in sorted((lengths | {new_id: length, 2**63 - 1: 0}).items()):
        start = max(0, end + rng.choices([0, -2, -100, 1], [30, 5, 1, 1])[0])
        count = rng.choices([0, 1, 2, 15, 99], [9, 9, 9, 1, 1])[0]
        verified, outcomes = rng.choice([0, 3, m.MAX_PENDING]), rng.choice([0, m.MAX_OUTCOMES])
        wanted = *some_shares(rng, 1), rng.choice([0, 2, m.MAX_DEPTH]), rng.random() < 0.5
        records.append((req, start, count, *wanted, outcomes, verified))
        new.append(some_tokens(rng, count))
        pending.append(some_tokens(rng, verified))
        parents.append(some_parents(rng, verified))
    return m.TreeUpdate(
        *(1, now, 10.0, rng.choice([0.0, 5e-324, 0.01, 1e12]), opens, closes),
        joined(m.ASK, [records]),
        joined(m.TOKEN, new),
        joined(m.TOKEN, pending),
        joined(m.PARENT, parents),
    )


def tiny_tokenizer(*spellings):
    return m.TokenizerData(b"".join(spellings), bytes(map(len, spellings)), [], *[b""] * 6)


def translating_drafter(**options):
    """Each side has tokens that are several of the other's, and the target some that we lack."""
    pairs = Pairs(tiny_tokenizer(b"a", b"b", b"ba", b" ab", b" "), 0, None)
    sessions = TranslatingSessions("small", [1], Capacity(6, 60, 100, 10_000, 2000), pairs)
    return Drafter(sessions=sessions, **options)


DRAFTERS = {
    "plain": Drafter,
    "short of slots": functools.partial(Drafter, slots=120),
    "translating": translating_drafter,
}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_drafter_survives_any_update(seed, kind):
    rng, drafter, steps = random.Random(seed), DRAFTERS[kind](lag=seed % 2), 0
    greeting = hello(1, tokenizer=tiny_tokenizer(b"b", b"a", b" ", b"ab", b"?"))
    sessions, reqs = drafter.sessions, drafter.reqs
    for now in range(ROUNDS):
        if now % 30 == 0 or "target" not in sessions.sessions:
            sessions.end("target")  # since one absurd id or time may have shut all later ones out
            sessions.receive("target", greeting, now)
        session = sessions.sessions["target"]
        assert session.is_translated == (kind == "translating")
        for _ in range(rng.randint(1, 2)):
            ends = {
                req: int((reqs["length"] + reqs["skipped"])[r])
                for req, r in session.entries.items()
            }
            new_id = min(session.last_opened + 1, 2**62)
            if update := decoded(rng, made_up_update(rng, float(now), ends, new_id)):
                sessions.receive("target", update, now)
        steps += sum(drafter.step(now) for _ in range(rng.randint(0, 4)))
        for _, answer in drafter.settle(now):
            over_the_wire(answer)
        drafter.check_slots()
        assert reqs["length"].max() <= sessions.capacity.max_context
        assert not session.lost
    assert steps > ROUNDS / 2

    if kind != "short of slots":  # there an ask stays open until some are free
        drafter.finish(ROUNDS)
    drafter.settle(ROUNDS + MAX_LEASE_S + 1)
    assert (drafter.slots_in_use, sessions.sessions, sessions.session_of) == (0, {}, {})
    assert sorted(reqs.kv.remove_spare()) == list(range(1, sessions.capacity.slots))
    assert len(reqs) == 0

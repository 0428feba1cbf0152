"""Conversations of each released version replay in both roles, from their bytes.

A recording is never made again once its version is released: it stands for the servers that run
that release. Record a new version with `PYTHONPATH=test python test/protocol/test_recordings.py`.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from protocol.world import ENCODINGS, Target, make_sessions, paths_in

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.forest import Forest

DATA = Path(__file__).with_name("data")
SAMPLING = m.Sampling(2**62 + 1, 0.75, 40, 0.5, 0.125)


def target_part(target):
    """Acts, yields the time at which it speaks, and checks what it made of the answer."""
    link, reqs = target.link, target.reqs
    yield 1.0
    assert (link.up, link.model, link.max_context) == (True, "small", 60)
    yield 1.25
    assert (link.room, link.credit, link.step_s) == (6, 100, 0.01)
    greedy = target.open([0, 1, 2])
    sampled = target.open([1] * 500, [1, 1, 1, 1], SAMPLING, 2**40)
    oversized = target.open([1] * 61)
    target.ask(greedy, 2, 0.125, True)
    yield 1.5
    assert (target.tree(greedy), reqs.done[greedy]) == ({(3,): 0.75, (0,): 0.125}, True)
    assert (reqs.lost[sampled], reqs.lost[oversized]) == (False, True)
    target.ask(greedy, 2, 0.0, False, 4, [3, 0, 1], [0, 0, 1])
    yield 1.75
    target.commit(greedy, 3, 2)
    assert target.tree(greedy) == {(1,): 0.5}
    target.ask(greedy, 0)
    target.close(sampled)
    yield 2.0
    assert reqs.acknowledged[greedy] == 5
    yield 3.0
    assert (link.up, reqs.lost[greedy], link.reason.partition(":")[0]) == (False, True, "session")
    yield 3.25
    assert link.up


def drafter_part(sessions):
    """Checks what it made of a message, acts, and yields to answer."""
    reqs = sessions.reqs

    def text(row):
        return reqs.at(row, np.arange(reqs.length[row])).tolist()

    def draft(row, *nodes):
        """A node is (parent, token, confidence)."""
        columns = map(np.array, zip(*nodes, strict=True))
        reqs.forest = Forest.at(reqs.length, np.full(len(nodes), row), *columns)
        reqs.node_slots, reqs.offered = np.zeros(len(nodes), int), np.ones(len(nodes), bool)
        reqs.grown[row] = True

    yield
    yield
    greedy, sampled = sessions.sessions["target"].rows.values()
    assert (text(greedy), reqs.sampling[greedy, 0], reqs.floor[greedy]) == ([0, 1, 2], 0, 0.125)
    assert (reqs.length[sampled], reqs.skipped[sampled], reqs.salt[sampled]) == (4, 496, 2**40)
    assert m.Sampling(reqs.seed[sampled], *reqs.sampling[sampled]) == SAMPLING
    draft(greedy, (-1, 3, 0.75), (-1, 0, 0.125))
    reqs.done[greedy] = True
    yield
    draft(greedy, (-1, 3, 0.75), (-1, 0, 0.125), (0, 1, 0.5), (0, 2, 0.25), (3, 1, 0.5))
    assert list(paths_in(reqs.forest, greedy, reqs.is_pending())) == [(3,), (0,), (3, 1)]
    assert reqs.outcomes[greedy] == 4
    yield
    assert (text(greedy), len(reqs)) == ([0, 1, 2, 3, 2], 1)
    yield
    yield
    yield


class Drafter:
    FORGETS_AT = 3.0

    def __init__(self):
        self.sessions = make_sessions()
        self._part = drafter_part(self.sessions)

    def answer(self, message, now):
        if now == self.FORGETS_AT:
            self.sessions.end("target")
        self.sessions.receive("target", message, now)
        next(self._part)
        [(_, answer)] = self.sessions.outgoing(now + 0.125)
        return answer


@dataclasses.dataclass
class Exchange:
    at: float
    to_drafter: str
    to_target: str


def recorded(version, name):
    document = json.loads((DATA / f"v{version}-{name}.json").read_text())
    assert document["version"] == version
    return [Exchange(**exchange) for exchange in document["exchanges"]]


def as_ours(answer):
    """A recorded answer of version 1, with the two things that our drafter says besides."""
    if isinstance(answer, m.Drafts) and answer.echo == 1.5:
        answer.drafts[1].done = True  # nothing is coming for a request that has no ask
    if isinstance(answer, m.Drafts) and answer.echo == 1.75:
        # The recorded drafter left out the step that led to its guess.
        answer.drafts[0].guesses.insert(0, m.Guess([3], [1, 2], [0.5, 0.25]))
    return answer


every_recording = pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in m.VERSIONS for name in ENCODINGS]
)


@every_recording
def test_our_drafter_answers_a_recorded_target_as_recorded(version, name):
    wire, drafter = ENCODINGS[name], Drafter()
    for exchange in recorded(version, name):
        heard = wire.DRAFTER.decode(bytes.fromhex(exchange.to_drafter))
        said = wire.TARGET.decode(wire.DRAFTER.encode(drafter.answer(heard, exchange.at)))
        assert said == as_ours(wire.TARGET.decode(bytes.fromhex(exchange.to_target)))


@every_recording
def test_our_target_speaks_to_a_recorded_drafter_as_recorded(version, name):
    wire, target = ENCODINGS[name], Target()
    for now, exchange in zip(target_part(target), recorded(version, name), strict=True):
        said = wire.DRAFTER.decode(wire.TARGET.encode(target.link.outgoing(now, 10.0)))
        if isinstance(said, m.Hello):  # it also offers the versions that have come since
            said = replace(said, versions=[v for v in said.versions if v <= version])
        assert said == wire.DRAFTER.decode(bytes.fromhex(exchange.to_drafter))
        target.receive(wire.TARGET.decode(bytes.fromhex(exchange.to_target)), now, promptly=False)


def record(version, name):
    wire, target, drafter, exchanges = ENCODINGS[name], Target(), Drafter(), []
    for now in target_part(target):
        message = target.link.outgoing(now, 10.0)
        answer = drafter.answer(message, now)
        target.receive(answer, now, promptly=False)
        said = wire.TARGET.encode(message).hex(), wire.DRAFTER.encode(answer).hex()
        exchanges.append(dataclasses.asdict(Exchange(now, *said)))
    with (DATA / f"v{version}-{name}.json").open("x") as file:
        print(json.dumps({"version": version, "exchanges": exchanges}, indent=1), file=file)


if __name__ == "__main__":
    for encoding in ENCODINGS:
        record(max(m.VERSIONS), encoding)

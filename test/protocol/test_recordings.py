"""Conversations of released servers replay in both roles, from their bytes.

A recording is never made again once its version is released: it stands for the servers that run
that release. Record a new version with `PYTHONPATH=test python test/protocol/test_recordings.py`.
"""

import dataclasses
import json
from pathlib import Path

import pytest
from msgspec.structs import replace
from protocol.world import ENCODINGS, Target, make_sessions

from sglang_spec.protocol import messages as m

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
    assert (target.tree(greedy), reqs["is_done"][greedy]) == ({(3,): 0.75, (0,): 0.125}, True)
    assert (reqs["is_lost"][sampled], reqs["is_lost"][oversized]) == (False, True)
    target.ask(greedy, 2, 0.0, False, 4, [3, 0, 1], [0, 0, 1])
    yield 1.75
    target.commit(greedy, 3, 2)
    assert target.tree(greedy) == {(1,): 0.5}
    target.ask(greedy, 0)
    target.close(sampled)
    yield 2.0
    assert reqs["acknowledged"][greedy] == 5
    yield 3.0
    assert (link.up, reqs["is_lost"][greedy], link.reason.partition(":")[0]) == (
        False,
        True,
        "session",
    )
    yield 3.25
    assert link.up


def drafter_part(sessions):
    """Checks what it made of a message, acts, and yields to answer."""
    reqs = sessions.reqs

    def text(entry):
        return reqs.texts[entry, : reqs["length"][entry]].tolist()

    def draft(entry, *nodes):
        """A node is (parent, token, confidence)."""
        own, req = reqs.nodes[entry], reqs.facts[entry]
        own[["parent", "token", "confidence"]][1 : len(nodes) + 1] = list(nodes)
        for node, (parent, _, _) in reversed(list(enumerate(nodes, 1))):
            own["child"][parent] = node
        req["size"], req["cached"], req["has_grown"] = len(nodes) + 1, req["length"], True

    yield
    yield
    greedy, sampled = sessions.sessions["target"].entries.values()
    assert (text(greedy), reqs["sampling"][greedy, 0], reqs["floor"][greedy]) == (
        [0, 1, 2],
        0,
        0.125,
    )
    assert (reqs["length"][sampled], reqs["skipped"][sampled], reqs["salt"][sampled]) == (
        4,
        496,
        2**40,
    )
    assert m.Sampling(reqs["seed"][sampled], *reqs["sampling"][sampled]) == SAMPLING
    draft(greedy, *(first := [(0, 3, 0.75), (0, 0, 0.125)]))
    reqs["is_asked"][greedy] = False
    yield
    draft(greedy, *first, (1, 1, 0.5), (1, 2, 0.25), (4, 1, 0.5))
    assert reqs["outcomes"][greedy] == 4
    assert reqs["pending"][greedy, : reqs["pending_count"][greedy]].tolist() == [3, 0, 1]
    assert reqs["pending_parents"][greedy, :3].tolist() == [0, 0, 1]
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


def recorded(name):
    document = json.loads((DATA / f"v{m.VERSION}-{name}.json").read_text())
    assert document["version"] == m.VERSION
    return [Exchange(**exchange) for exchange in document["exchanges"]]


every_recording = pytest.mark.parametrize("name", ENCODINGS)


@every_recording
def test_our_drafter_answers_a_recorded_target_as_recorded(name):
    wire, drafter = ENCODINGS[name], Drafter()
    for exchange in recorded(name):
        heard = wire.DRAFTER.decode(bytes.fromhex(exchange.to_drafter))
        said = wire.TARGET.decode(wire.DRAFTER.encode(drafter.answer(heard, exchange.at)))
        expected = wire.TARGET.decode(bytes.fromhex(exchange.to_target))
        if isinstance(expected, m.Trees):  # that drafter was handed trees for a text still unread
            expected.credit += int(drafter.sessions.reqs["cached"].sum())
        assert said == expected


@every_recording
def test_our_target_speaks_to_a_recorded_drafter_as_recorded(name):
    wire, target = ENCODINGS[name], Target()
    for now, exchange in zip(target_part(target), recorded(name), strict=True):
        said = wire.DRAFTER.decode(wire.TARGET.encode(target.link.outgoing(now, 10.0)))
        expected = wire.DRAFTER.decode(bytes.fromhex(exchange.to_drafter))
        if isinstance(expected, m.Hello):  # that target also offered an older version
            expected = replace(expected, versions=[v for v in expected.versions if v >= m.VERSION])
        assert said == expected
        target.receive(wire.TARGET.decode(bytes.fromhex(exchange.to_target)), now, promptly=False)


def record(name):
    wire, target, drafter, exchanges = ENCODINGS[name], Target(), Drafter(), []
    for now in target_part(target):
        message = target.link.outgoing(now, 10.0)
        answer = drafter.answer(message, now)
        target.receive(answer, now, promptly=False)
        said = wire.TARGET.encode(message).hex(), wire.DRAFTER.encode(answer).hex()
        exchanges.append(dataclasses.asdict(Exchange(now, *said)))
    with (DATA / f"v{m.VERSION}-{name}.json").open("x") as file:
        print(json.dumps({"version": m.VERSION, "exchanges": exchanges}, indent=1), file=file)


if __name__ == "__main__":
    for encoding in ENCODINGS:
        record(encoding)

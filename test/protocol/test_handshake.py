import pytest
from protocol.world import Target

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.link import REFUSED_RETRY_S
from sglang_spec.protocol.sessions import Capacity, DraftSessions
from sglang_spec.protocol.vocabulary import fingerprint

SIZE = 5000
WORDS = {f"word{i}": i for i in range(SIZE)}
OURS = fingerprint(WORDS, ())


def make_link(**greeting):
    return Target(**greeting).link


def greet(link, sessions=None, now=0.0, peer="target"):
    sessions = sessions or DraftSessions("small", OURS, Capacity(4, 100, 100, 100, 100))
    sessions.receive(peer, link.outgoing(now, 10), now)
    for _, message in sessions.outgoing(now):
        link.receive(message, now, promptly=True)
    return link


def with_added(ids, words=WORDS):
    kept = {word: i for word, i in words.items() if i not in ids}
    return fingerprint(kept | {f"<|special{i}|>": i for i in ids}, set(ids))


RELATIVES = {
    "the same": OURS,
    "special tokens added": with_added(range(SIZE, SIZE + 700)),
    "padded with plain tokens": fingerprint(
        WORDS | {f"<pad{i}>": i for i in range(SIZE, 6144)}, ()
    ),
    "reserved ids put to use": with_added(range(3, 17)),
}
STRANGERS = {
    "other words": fingerprint({f"other{i}": i for i in range(SIZE)}, ()),
    "ids shifted by one": fingerprint({word: i + 1 for word, i in WORDS.items()}, ()),
    "only the bytes in common": fingerprint(
        {(word if i < 256 else word.upper()): i for word, i in WORDS.items()}, ()
    ),
    "none": [],
}


@pytest.mark.parametrize("name", RELATIVES)
def test_a_relatives_vocabulary_is_accepted_either_way(name):
    assert greet(make_link(vocabulary=RELATIVES[name])).up
    sessions = DraftSessions("small", RELATIVES[name], Capacity(4, 100, 100, 100, 100))
    assert greet(make_link(vocabulary=OURS), sessions).up


@pytest.mark.parametrize("name", STRANGERS)
def test_a_different_tokenizer_is_refused_by_name(name):
    link = greet(make_link(vocabulary=STRANGERS[name]))
    assert (link.up, link.reason) == (False, "tokenizer: small does not tokenize as large does")


def test_the_fingerprint_is_the_documented_one():
    assert fingerprint({"a": 0, "é": 1, "<s>": 2, "<pad>": 300}, {2, 300}) == [1754546949]


@pytest.mark.parametrize("versions", [[1], [98, 99]])
def test_a_target_of_another_version_is_refused_by_name_and_asks_again_later(versions):
    link = greet(make_link(vocabulary=OURS, versions=versions))
    assert not link.up
    assert link.reason == f"version: the drafter speaks version 2, and the target {versions}"
    assert link.outgoing(REFUSED_RETRY_S - 0.1, 10) is None
    assert isinstance(link.outgoing(REFUSED_RETRY_S, 10), m.Hello)


@pytest.mark.parametrize("versions", [[1, 2], [2, 99]])
def test_a_target_that_also_speaks_other_versions_gets_ours(versions):
    assert greet(make_link(vocabulary=OURS, versions=versions)).up


@pytest.mark.parametrize("version", [1, 99])
def test_a_drafter_of_another_version_is_refused_by_name(version):
    link = make_link()
    link.receive(m.Welcome(1, version, "small", 100), 0.0, promptly=True)
    assert not link.up
    assert link.reason.startswith(f"version: the drafter chose {version},")


def test_a_target_beyond_the_limit_of_sessions_is_told(monkeypatch):
    monkeypatch.setattr("sglang_spec.protocol.sessions.MAX_SESSIONS", 1)
    sessions = DraftSessions("small", OURS, Capacity(4, 100, 100, 100, 100))
    assert greet(make_link(vocabulary=OURS), sessions).up
    assert greet(make_link(vocabulary=OURS), sessions, peer="second").reason.startswith("full")

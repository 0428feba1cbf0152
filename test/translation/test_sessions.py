"""A target's link and a translating drafter, whose model knows the text or only pretends to."""

import contextlib
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from protocol.garbling import garble
from protocol.world import Drafter, Target, over_the_wire
from translation import families
from translation.families import TEXTS

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.sessions import Capacity
from sglang_spec.protocol.vocabulary import fingerprint_of
from sglang_spec.translation import pairs, sessions, vocabulary
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.transport.codec import MalformedError
from sglang_spec.verify import candidates, noise

PAIRS = [
    ("smollm", "granite"),
    ("granite", "gpt2"),
    ("sentencepiece", "granite"),
    ("tekken", "sentencepiece"),
]
PROMPT, DEPTH = b"Go on from here:\n", 4
every_pair = pytest.mark.parametrize(("large", "small"), PAIRS)


@functools.cache
def learnt(name):
    """Shared, since learning a vocabulary takes a while. Time must not go back for it."""
    made = pairs.Pairs(families.data(name), 0, families.tokenizer(name).eos_token_id)
    return made, itertools.count(0, 1000)


def make_sessions(small, own=None, max_context=2000):
    capacity = Capacity(4, max_context, 10**6, 10**6, 4000)
    return sessions.TranslatingSessions(small, [1], capacity, own or learnt(small)[0])


def greet(link, drafter, now, peer="target"):
    """Gives the size of each Hello."""
    sizes = []
    for at in now, now + 1:
        message = over_the_wire(link.outgoing(at, 10))
        sizes.append(len(message.tokenizer.spellings) if getattr(message, "tokenizer", 0) else 0)
        drafter.receive(peer, message, at)
        for _, answer in drafter.outgoing(at):
            link.receive(over_the_wire(answer), at, promptly=True)
    return sizes


def target_with(data, **greeting):
    return Target(vocab_size=len(data.lengths), tokenizer=data, **greeting)


class Game:
    """One request. The drafter's model expects `text`, and has a random second choice."""

    def __init__(self, large, small, text, sampling=None, right=1.0, lag=0, **capacity):
        self.theirs, self.own = families.vocabulary(large), families.vocabulary(small)
        self._rng, self._right, self.now = random.Random(0), right, next(learnt(small)[1])
        self.target = target_with(families.data(large))
        self.sessions = make_sessions(small, **capacity)
        self.drafter = Drafter(sessions=self.sessions, model=self._expect, lag=lag)
        greet(self.target.link, self.sessions, self.now)
        self._start, self.text = families.data(small).start, PROMPT + text.encode()
        self.expected = self.own.encode(self._start + self.text)
        self.tokens = [*self.theirs.encode(PROMPT), *self.theirs.encode(text.encode())]
        self.length, self.now = len(self.theirs.encode(PROMPT)), self.now + 1
        self.entry = self.target.open(self.tokens[: self.length], sampling=sampling)

    def _expect(self, text, _position):
        other, size = self._rng.choice(self.expected), len(text)
        on_course = text == self.expected[:size] and size < len(self.expected)
        if on_course and self._rng.random() < self._right:
            return {self.expected[size]: 0.9} | (
                {other: 0.05} if other != self.expected[size] else {}
            )
        return {other: 0.3}

    def exchange(self, lose=False):
        self.now += 0.01
        if (message := self.target.link.outgoing(self.now, 600)) and not lose:
            self.sessions.receive("target", over_the_wire(message), self.now)
        self.drafter.finish(self.now)
        for _, answer in self.drafter.settle(self.now):
            self.target.receive(over_the_wire(answer), self.now)

    def accepted(self):
        """How many of the text's next tokens the target's tree has."""
        tree, rest = self.target.tree(self.entry), self.tokens[self.length : -1][:DEPTH]
        return sum(tuple(rest[:n]) in tree for n in range(1, len(rest) + 1))

    def commit(self, count):
        self.target.commit(self.entry, *self.tokens[self.length : self.length + count])
        self.length += count

    def held(self):
        """The bytes of the drafter's text and of its tail."""
        [entry] = self.sessions.session_of
        spelled = self.own.spell(self.drafter.text(entry)).removeprefix(self._start)
        return spelled, self.sessions._texts.tails.get(entry, b"")

    def play(self):
        """Gives the number of rounds."""
        for rounds in itertools.count():
            if self.length == len(self.tokens):
                return rounds
            self.target.ask(self.entry, DEPTH, 0.1, True)
            self.exchange()
            self.commit(self.accepted() + 1)


@every_pair
def test_a_drafter_that_knows_the_text_has_nearly_all_its_drafts_accepted(large, small):
    game = Game(large, small, "".join(TEXTS[:2]) * 2)
    tokens = len(game.tokens) - game.length
    # Where the drafter's tokens are the shorter, four of them hold fewer of the target's.
    assert tokens / game.play() > 3.8


@every_pair
@pytest.mark.parametrize("text", TEXTS)
def test_the_drafter_holds_the_targets_text_whatever_is_drafted_or_lost(large, small, text):
    game, rng = Game(large, small, text, right=0.7), random.Random(text)
    game.exchange()
    while game.length < len(game.tokens):
        game.commit(min(rng.randint(1, 3), len(game.tokens) - game.length))
        pending = rng.choices(game.tokens, k=rng.randint(0, 3))
        game.target.ask(game.entry, 3, 0.1, True, 2 * len(pending), pending, range(len(pending)))
        game.exchange(lose=(lose := rng.random() < 0.2))
        game.drafter.check_slots()
        if not lose:
            assert b"".join(game.held()) == game.theirs.spell(game.tokens[: game.length])
            assert game.target.reqs["acknowledged"][game.entry] == game.length


@every_pair
def test_text_that_comes_token_by_token_ends_up_as_the_drafter_would_split_it(large, small):
    game = Game(large, small, "".join(TEXTS), right=0)
    while game.length < len(game.tokens):
        game.commit(1)
        game.target.ask(game.entry, 1)
        game.exchange()
    assert game.drafter.text(0) == game.expected


def test_a_text_that_ends_inside_a_drafted_token_keeps_its_draft():
    game = Game("smollm", "granite", "In 1984 it began.")
    game.target.ask(game.entry, DEPTH, 0.1, True)
    game.exchange()
    game.commit(3)
    game.target.ask(game.entry, DEPTH, 0.1, True)
    game.exchange()
    assert game.held() == (PROMPT + b"In ", b"1")
    assert game.accepted() == DEPTH
    assert game.target.tree(game.entry)[(game.theirs.ids[b"9"],)] > 0.99


@every_pair
def test_drafts_are_ready_for_the_outcome_of_a_verify(large, small):
    game, found = Game(large, small, TEXTS[0] * 2), []
    while game.length < len(game.tokens) - 8:
        pending = game.tokens[game.length : game.length + 3]
        game.target.ask(game.entry, 3, 0.1, True, 2, pending, range(3))
        game.exchange()
        game.commit(4)
        found.append(game.accepted())
    assert np.mean(found) > 2.2


def test_garbled_updates_raise_nothing_and_leak_no_kv():
    rng, delivered = random.Random(0), 0
    for text, lag in itertools.product(TEXTS, (0, 1)):
        game = Game(
            "smollm", "granite", text, m.Sampling(1, 1.0, 0, 1.0, 0.0), 0.8, lag, max_context=64
        )
        while game.length < len(game.tokens) and game.target.is_open(game.entry):
            game.commit(1)
            game.target.ask(game.entry, 2, 0.1, True, 2, rng.choices(game.tokens, k=2), [0, 1])
            update = game.target.link.outgoing(game.now + 0.005, 600)
            with contextlib.suppress(MalformedError):
                lie = replace(garble(rng, update), session=update.session, sent_at=update.sent_at)
                game.sessions.receive("target", over_the_wire(lie), game.now)
                delivered += 1
            game.sessions.receive("target", update, game.now)
            game.exchange()
            game.drafter.check_slots()
        game.sessions.end("target")
        assert game.drafter.slots_in_use == 0
    assert delivered > 50


def test_a_round_encodes_no_more_for_a_long_text_than_for_a_short_one(monkeypatch):
    game, sizes = Game("smollm", "granite", TEXTS[3] * 30), []
    game.exchange()
    encode = vocabulary.Vocabulary.encode
    spy = lambda self, text: sizes.append(len(text)) or encode(self, text)  # noqa: E731
    monkeypatch.setattr(vocabulary.Vocabulary, "encode", spy)
    game.play()
    assert len(game.text) > 2000 > 100 > max(sizes)


def test_a_text_that_outgrows_the_drafter_in_its_own_tokens_is_lost_and_frees_its_kv():
    game = Game("granite", "gpt2", "привет " * 20, max_context=60)
    while game.target.is_open(game.entry):
        game.commit(2)
        game.target.ask(game.entry, 1)
        game.exchange()
    assert (game.length < 60, game.sessions.refusals, game.drafter.slots_in_use) == (
        True,
        {"context": 1},
        0,
    )


def first_choices(game, logits):
    """For the last row of the drafter's next step, as its runner ranks them."""
    game.sessions.receive("target", game.target.link.outgoing(game.now + 0.001, 600), game.now)
    game.drafter.step(game.now)
    reqs, step = game.drafter.reqs, game.drafter.device.last_step
    entries, position = step.entries[-1:], step.their_positions[-1:] + 1
    draws = candidates.Draws.of(reqs["seed"][entries], position, reqs["sampling"][entries], "cpu")
    tables = game.sessions.aliases, reqs["vocabulary"][entries, None]
    aliases = candidates.Aliases(*map(torch.from_numpy, tables))
    _, tokens = candidates.rank(logits[None], draws, aliases=aliases)
    return tokens[0, : m.CANDIDATES].tolist(), step.lengths[-1] - 1


@pytest.mark.parametrize("seed", range(4))
def test_a_sampled_draft_has_the_noise_of_the_targets_token_and_position(seed):
    """The draft so far is "In 1984", which is 4 of the drafter's tokens and 6 of the target's."""
    game = Game("smollm", "granite", "In 1984 it began.", m.Sampling(seed, 1.0, 0, 1.0, 0.0))
    game.target.ask(game.entry, 4, 0.5)
    game.exchange()
    game.target.ask(game.entry, 5, 0.5)
    words = [b" it", b" the", b" a", b" he", b" we", b" they", b" she", b" there"]
    logits = torch.full([len(game.own.spellings)], -50.0)
    logits[[game.own.ids[word] for word in words]] = 0
    chosen, position = first_choices(game, logits)
    assert game.own.spell(game.expected[: position + 1]).endswith(b"In 1984")
    stream = noise.streams(np.array([seed]), np.array([game.length + 6]))
    drawn = noise.exponential(stream, np.array([game.theirs.ids[word] for word in words]))
    assert [game.own.spellings[token] for token in chosen] == [
        words[i] for i in drawn.argsort()[:4]
    ]


def test_a_drafter_that_would_stop_or_use_its_own_special_tokens_goes_on_instead():
    game = Game("smollm", "granite", "Hello")
    game.target.ask(game.entry, 1)
    logits, ids = torch.zeros(len(game.own.spellings)), game.own.ids
    logits[[ids[b"<|end_of_text|>"], ids[b"<tool_call>"], ids[b"Hi"]]] = torch.tensor([9.0, 8, 7])
    assert first_choices(game, logits)[0][0] == ids[b"Hi"]


def test_the_tokenizer_is_sent_once_and_only_when_it_is_asked_for():
    data, now = families.data("smollm"), next(learnt("granite")[1])
    stranger, kin = target_with(data).link, target_with(data, vocabulary=[1]).link
    assert greet(stranger, make_sessions("granite"), now) == [0, len(data.spellings)]
    assert greet(kin, make_sessions("granite"), now) == [0, 0]
    assert [(link.up, link.is_translated) for link in (stranger, kin)] == [(1, 1), (1, 0)]


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        ({"tokenizer": None}, "tokenizer: gpt2 does not tokenize as large does"),
        ({"versions": [1]}, "version: the drafter speaks version 2, and the target [1]"),
    ],
)
def test_a_target_that_cannot_be_translated_for_is_refused_by_name(greeting, reason):
    link = Target(**{"tokenizer": families.data("smollm")} | greeting).link
    drafter = make_sessions("gpt2")
    drafter.receive("target", link.outgoing(0, 10), 0)
    link.receive(drafter.outgoing(0)[0][1], 0, promptly=True)
    assert (link.up, link.reason) == (False, reason)


def test_the_same_vocabulary_in_another_spelling_needs_no_translation():
    ours, theirs = families.tokenizer("tekken"), families.tekken_as_json()
    drafter = sessions.sessions_for("small", ours, 0, Capacity(4, 100, 100, 100, 100))
    link = target_with(describe_tokenizer(theirs), vocabulary=fingerprint_of(theirs)).link
    assert greet(link, drafter, 0)[1] > 0  # so the fingerprints differ
    assert (link.up, link.is_translated) == (True, False)


def tiny(number, spellings=(b"a", b" b")):
    spellings = [*spellings, b"%d" % number]
    return m.TokenizerData(b"".join(spellings), bytes(map(len, spellings)), [], *[b""] * 6)


def test_new_vocabularies_are_learnt_at_a_limited_rate_and_in_a_limited_number():
    drafter = make_sessions("tiny", pairs.Pairs(tiny(-1, [b"x", b"y"]), 0, None))

    def reason(number, now):
        greet(link := target_with(tiny(number)).link, drafter, now, peer=number)
        return link.reason

    assert not reason(0, 0)
    assert "has just learnt another" in reason(1, pairs.LEARNING_PERIOD_S / 2)
    assert not any(reason(n, 10 * n) for n in range(1, pairs.MAX_VOCABULARIES))
    assert reason(99, 1000) == "full: the drafter translates for 8 tokenizers already"
    drafter.end(3)
    assert not reason(99, 2000)


def test_long_spellings_cannot_make_a_drafter_translate_without_limit():
    drafter = make_sessions("tiny", pairs.Pairs(tiny(-1, [b"x", b"y"]), 0, None), 2**14)
    template = {"after_system": b"x", "to_assistant": b"xy", "to_user": b"y"}
    target = target_with(replace(tiny(0, [b"xy" * 127]), **template))
    greet(target.link, drafter, 0)
    for req in range(20):
        opens = [m.Open(req, 2**14, [0] * 2**14)]
        drafter.receive("target", m.TreeUpdate(1, 2.0, 10.0, 0.0, opens, [max(0, req - 1)]), 2.0)
    assert drafter.refusals["pace"] == 20 - 8  # each of the others was cut to an eighth of a MiB

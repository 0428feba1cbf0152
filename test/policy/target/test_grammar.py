"""Drafts under a grammar, with a toy one: the answer must be one of some texts."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from policy.simulated import profile
from policy.target import planted

from sglang_spec.config.metrics import SOURCES
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target.budget import Budget
from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.grammar import plant
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.policy.target.round import Round
from sglang_spec.policy.target.spelling import Speller, Spellings
from sglang_spec.protocol.remote_reqs import REMOTE

PIECES = ['{"', '":', '",', '"}', ' "', "\n ", "name", "na", "city", "Ann", "Bob", "Oslo", "Rome"]
PIECES += [chr(n) for n in range(10, 127)]
SPLIT = re.compile("|".join(map(re.escape, PIECES)))
PEOPLE = [(name, city) for name in ("Ann", "Bob") for city in ("Oslo", "Rome")]
STYLES = ('{"name": "%s", "city": "%s"}', '{\n  "name": "%s",\n  "city": "%s"\n}')
TEXTS = [style % person for style in STYLES for person in PEOPLE]


def encode(text):
    return list(map(PIECES.index, SPLIT.findall(text)))


class OneOf:
    def __init__(self, written, texts=TEXTS):
        self.tokens, self._texts = encode(written), texts
        self.speller = Speller(Spellings(encode, PIECES.__getitem__))
        self.speller.read(self.tokens)

    def is_allowed(self, tokens):
        text = "".join(PIECES[token] for token in self.tokens + tokens)
        return any(whole.startswith(text) for whole in self._texts)

    def allowed(self):
        bits = np.zeros(4096, bool)
        bits[: len(PIECES)] = [self.is_allowed([token]) for token in range(len(PIECES))]
        return np.packbits(bits, bitorder="little").view(np.int32)

    def accept(self, token):
        assert self.is_allowed([token])
        self.tokens.append(token)
        return True

    def rollback(self):
        self.tokens.pop()


def grow(grammar, nodes=(), after=lambda _path: [], size=20):
    """`nodes` are a drafter's, as parent, token and confidence. Gives each path with its source."""
    requests, calibration, before = RequestTable(1, len(PIECES)), Calibrator(), [*grammar.tokens]
    entries = np.array([requests.admit(TargetReq(np.array([0, *before]), 1, 1000))])
    planted.plant(requests, REMOTE, {0: nodes})
    contexts, options = requests["length"], Options(num_draft_tokens=32, verify_budget="full")
    budget = Budget(CostModel(profile([1, 64], [0.1, 0.1])), contexts, 10.0, size)
    round_ = Round(options, entries, contexts, contexts + size, 0.1, 10.0, budget, True)
    known = SimpleNamespace(chain_after=lambda _entry, path, options: after(path))
    plant(round_, {0: grammar}, known, SimpleNamespace(requests=requests, calibration=calibration))
    assert grammar.tokens == before
    [drafts], paths = planted.grow(requests, calibration, [size]), [()]
    drafts = drafts[drafts["survival"] > 0][1:]
    for parent, token in drafts[["parent", "token"]].tolist():
        paths.append((*paths[parent], token))
    return {path: SOURCES[label] for path, label in zip(paths[1:], drafts["label"], strict=True)}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"name": "Ann', '", "city": "'),
        ('{\n  "name": "Ann', '",\n  "city": "'),
        ("{\n ", ' "name": "'),
    ],
)
def test_forced_text_is_drafted_in_whole_tokens_and_in_the_answers_own_style(written, expected):
    assert grow(OneOf(written))[tuple(encode(expected))] == "grammar"


def test_the_drafters_tree_goes_on_from_forced_text_and_forced_text_from_the_drafters():
    path = encode('name": "Bob')
    nodes = [(n, token, 0.9 if n == 3 else 0.02) for n, token in enumerate(path)]
    paths = grow(OneOf('{"'), nodes)
    assert paths[tuple(path)] == "remote"
    assert paths[tuple(encode('name": "Bob", "city'))] == "grammar"


def test_known_text_goes_on_from_the_end_of_forced_text():
    free = ['{"name": "' + chr(n) for n in range(48, 123)]
    grammar, asked = OneOf('{"', TEXTS + free), []
    grammar.speller.guess = lambda path, mask, own=grammar.speller.guess: (
        own(path, mask) if len(path) < 3 else None
    )

    def after(path):
        asked.append(path)
        return [(token, 0.9) for token in encode("BobBob")]

    paths = grow(grammar, after=after)
    assert asked == [encode('name": "')]
    assert max(paths, key=len) == tuple(encode('name": "Bob'))


def test_where_the_grammar_allows_no_offer_there_is_no_draft():
    grammar = OneOf('{"name": "')
    grammar.speller.guess = lambda _path, _mask: None
    assert grow(grammar, [(0, PIECES.index("Oslo"), 0.9)]) == {}


def test_no_token_that_the_grammar_forbids_is_in_a_tree():
    rng, kept = random.Random(0), 0
    for _ in range(60):
        text = encode(rng.choice(TEXTS))
        cut = rng.randrange(len(text))
        grammar, nodes, parent = OneOf("".join(PIECES[t] for t in text[:cut])), [], 0
        for right in text[cut : cut + 5]:
            tokens = list({right, *rng.sample(range(16), 2)})
            nodes += [(parent, token, 0.3) for token in tokens]
            parent = len(nodes) + 1 - rng.randint(1, len(tokens))
        paths = grow(grammar, nodes, size=rng.randint(1, 12))
        assert all(grammar.is_allowed(list(path)) for path in paths)
        kept += "remote" in paths.values()
    assert kept > 3

"""Memory and predictions, through the one interface that the controller uses."""

import random

import numpy as np
import pytest

from sglang_spec.config.metrics import SOURCES
from sglang_spec.config.options import Options
from sglang_spec.policy.target.corpus import Corpus
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.requests import RequestTable, TargetReq

PROMPT, ANSWER = list(range(100, 140)), list(range(200, 260))
ALICE, BOB, NOBODY = ({"scope": n, "is_salted": n < 3} for n in (1, 2, 3))


class Target:
    def __init__(self, memory="salted", tokens=1024):
        self.options = Options(memory=memory, lookup="off", num_draft_tokens=32)
        self.table = RequestTable(8, 2**20)
        self.known = KnownText(self.table, tokens)
        # A secret hash would now and then lose a short match to a collision.
        self.known.memory.corpus = Corpus(tokens, seed=0)

    def admit(self, prompt, prediction=None, **fields):
        prediction = prediction and np.array(prediction)
        request = TargetReq(np.array(prompt), len(prompt), 2**20, prediction=prediction, **fields)
        self.known.predictions.add(row := self.table.admit(request))
        return row

    def answer(self, prompt, answer, **fields):
        row = self.admit(prompt, **fields)
        self.known.memory.remember(row, answer, self.options.memory)
        self.table.remove(row)
        self.known.memory.corpus.index(2**20)

    def draft(self, row, source):
        """Tokens and confidences."""
        self.known.index(np.array([row]), self.options)
        for chains in self.known.propose(np.array([row]), self.options):
            if SOURCES[chains.source] == source:
                there = chains.tokens[0] >= 0
                return chains.tokens[0, there].tolist(), chains.confidences[0, there].tolist()
        return [], []

    def recall(self, text, **fields):
        found = self.draft(row := self.admit(text, **fields), "memory")
        self.table.remove(row)
        return found


def test_a_sure_match_runs_the_whole_width_and_ends_with_its_answer():
    target = Target()
    target.answer(PROMPT, ANSWER, **ALICE)
    target.answer([1, 2, 3], [4, 5, 6], **ALICE)
    assert target.recall(PROMPT, **ALICE)[0] == ANSWER[:31]
    assert target.recall(PROMPT + ANSWER[:50], **ALICE)[0] == ANSWER[50:]


def test_a_short_match_gives_a_short_draft_and_no_prompt_is_ever_drafted():
    target = Target()
    target.answer(PROMPT, ANSWER, **ALICE)
    assert target.recall([7, *ANSWER[:3]], **ALICE)[0] == ANSWER[3:6]
    assert target.recall(PROMPT[:-5], **ALICE)[0] == []


@pytest.mark.parametrize(
    ("rate", "matched", "is_drafted"), [(100, 3, True), (4000, 3, False), (4000, 20, True)]
)
def test_a_busy_target_spends_its_gap_on_the_memory_only_for_long_matches(
    rate, matched, is_drafted
):
    target = Target()
    target.answer(PROMPT, ANSWER, **ALICE)
    rows = np.array([target.admit([7, *ANSWER[:matched]], **ALICE)])
    target.known.index(rows, target.options, rate)
    assert bool(target.known.propose(rows, target.options)) == is_drafted


def test_confidence_rises_with_the_match_and_with_answers_that_agree():
    target = Target()
    target.answer(PROMPT, ANSWER, **ALICE)
    short, long = (target.recall([7, *ANSWER[n:20]], **ALICE)[1][0] for n in (16, 4))
    target.answer(PROMPT, ANSWER, **ALICE)
    agreed = target.recall([7, *ANSWER[16:20]], **ALICE)[1][0]
    target.answer(PROMPT, [*ANSWER[:20], 9], **ALICE)
    disputed = target.recall([7, *ANSWER[16:20]], **ALICE)[1][0]
    assert disputed < short < min(long, agreed)


@pytest.mark.parametrize(
    ("setting", "writer", "reader", "is_shared"),
    [
        ("salted", ALICE, ALICE, True),
        ("salted", ALICE, BOB, False),
        ("salted", NOBODY, NOBODY, False),
        ("shared", NOBODY, NOBODY, True),
        ("shared", ALICE, NOBODY, False),
        ("shared", NOBODY, ALICE, False),
        ("off", ALICE, ALICE, False),
        ("shared", ALICE | {"exclusion": "opt_out"}, ALICE, False),
        ("shared", ALICE, ALICE | {"exclusion": "opt_out"}, False),
    ],
)
def test_who_learns_from_whom(setting, writer, reader, is_shared):
    target = Target(setting)
    target.answer(PROMPT, ANSWER, **writer)
    assert bool(target.recall(PROMPT, **reader)[0]) == is_shared


def test_no_draft_comes_from_another_scope_however_the_ring_wraps_and_hashes_collide():
    """Tokens from 1000 x scope on are that scope's secrets. All else is common to all."""
    rng, target, secrets = random.Random(0), Target(tokens=64), 0

    def text(scope, share, most):
        tokens = rng.choices(range(2), k=rng.randint(2, most))
        return [t + 1000 * scope * (rng.random() < share) for t in tokens]

    for _ in range(400):
        scope = rng.randint(1, 3)
        target.answer(text(scope, 0.2, 9), text(scope, 0.3, 70), scope=scope, is_salted=True)
        for scope in (1, 2, 3):
            owners = {
                t // 1000 for t in target.recall(text(0, 0, 12), scope=scope, is_salted=True)[0]
            }
            assert owners <= {0, scope}
            secrets += scope in owners
    assert secrets > 50


def test_it_forgets_the_oldest_first():
    target, answers = Target(tokens=1024), [list(range(n, n + 100)) for n in range(0, 3000, 100)]
    for answer in answers:
        target.answer([5000], answer, **ALICE)
    known = [bool(target.recall(answer[:50], **ALICE)[0]) for answer in answers]
    assert not any(known[:20])
    assert sum(known[20:]) >= 9  # a hash may collide at every length


def test_an_answer_that_began_before_memory_was_emptied_is_not_kept():
    target = Target()
    target.answer([1, 2, 3], [4, 5, 6], **ALICE)
    row = target.admit(PROMPT, **ALICE)
    target.known.memory.forget()
    target.known.memory.remember(row, ANSWER, "salted")
    assert target.recall(PROMPT, **ALICE)[0] == target.recall([1, 2, 3], **ALICE)[0] == []


def rounds_to_write(answer, prediction):
    target, written, rounds = Target(), 1, 0
    row = target.admit(PROMPT, prediction)
    target.table.append(np.array([row]), np.array([1]), np.array(answer[:1]))  # the prefill's
    while written < len(answer):
        draft, rest = target.draft(row, "prediction")[0], answer[written:]
        same = [a == b for a, b in zip(draft, rest, strict=False)]
        new = rest[: [*same, False].index(False) + 1]
        target.table.append(np.array([row]), np.array([len(new)]), np.array(new))
        written, rounds = written + len(new), rounds + 1
    return rounds


FILE = random.Random(0).choices(range(30), k=320)  # few tokens, so that short matches mislead


@pytest.mark.parametrize(
    ("answer", "more_rounds"),
    [
        (FILE, 0),
        ([90, 91, 92, *FILE], 4),
        ([*FILE[:100], 90, *FILE[101:]], 2),
        ([*FILE[:100], 90, 91, 92, 93, *FILE[100:]], 7),
        ([*FILE[:100], *FILE[110:]], 4),
        ([*FILE[:30], *FILE[250:], *FILE[30:250]], 9),
    ],
    ids=["same", "preamble", "replaced", "inserted", "deleted", "moved"],
)
def test_a_prediction_is_found_again_after_an_edit(answer, more_rounds):
    assert rounds_to_write(answer, FILE) <= len(FILE) // 32 + more_rounds


def test_a_prediction_is_for_its_own_request_alone():
    target = Target("shared")
    rows = [target.admit(PROMPT, ANSWER, **NOBODY), target.admit(PROMPT, **NOBODY)]
    rows += [target.admit(PROMPT, [1, 2]), target.admit(PROMPT, ANSWER, exclusion="opt_out")]
    assert [target.draft(row, "prediction")[0] for row in rows] == [ANSWER[:31], [], [1, 2], []]

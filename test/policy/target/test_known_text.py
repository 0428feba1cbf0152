"""Drafts from the memory, from predictions, and from a request's own text."""

import random

import numpy as np
import pytest

from sglang_spec.config.options import Options
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.requests import WINDOW, RequestTable, TargetReq
from sglang_spec.protocol.remote_reqs import LOOKUP, MEMORY, PREDICTION

PROMPT, ANSWER = list(range(100, 140)), list(range(200, 260))
# A secret hash would now and then lose a short match to a collision.
SECRET = random.Random(0).getrandbits(62) * 2 + 1
ALICE, BOB, NOBODY = ({"scope": n, "is_salted": n < 3} for n in (1, 2, 3))


class Target:
    def __init__(self, memory="salted", tokens=1024):
        self.options = Options(memory=memory, lookup="off", num_draft_tokens=32)
        self.table = RequestTable(8, 2**20)
        self.known = KnownText(self.table, tokens)
        self.known._secret = SECRET

    def admit(self, prompt, prediction=None, **fields):
        prediction = prediction and np.array(prediction)
        request = TargetReq(np.array(prompt), len(prompt), 2**20, prediction=prediction, **fields)
        self.known.add_prediction(entry := self.table.admit(request))
        return entry

    def answer(self, prompt, answer, **fields):
        entry = self.admit(prompt, **fields)
        self.known.remember(entry, answer, self.options.memory)
        self.table.remove(entry)
        self.known.memory.take_in(SECRET)

    def draft(self, entry, source):
        """Tokens and confidences."""
        self.known.take_in(np.array([entry]), self.options)
        self.known.propose(np.array([entry]), self.options)
        chain = self.table.likeliest_chain(entry, source)
        return [token for token, _ in chain], [confidence for _, confidence in chain]

    def recall(self, text, **fields):
        found = self.draft(entry := self.admit(text, **fields), MEMORY)
        self.table.remove(entry)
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
    entry = target.admit(PROMPT, **ALICE)
    target.known.forget()
    target.known.remember(entry, ANSWER, "salted")
    assert target.recall(PROMPT, **ALICE)[0] == target.recall([1, 2, 3], **ALICE)[0] == []


def rounds_to_write(answer, prediction):
    target, written, rounds = Target(), 1, 0
    entry = target.admit(PROMPT, prediction)
    target.table.append(entry, answer[:1])  # the prefill's
    while written < len(answer):
        draft, rest = target.draft(entry, PREDICTION)[0], answer[written:]
        same = [a == b for a, b in zip(draft, rest, strict=False)]
        new = rest[: [*same, False].index(False) + 1]
        target.table.append(entry, new)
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
    entries = [target.admit(PROMPT, ANSWER, **NOBODY), target.admit(PROMPT, **NOBODY)]
    entries += [target.admit(PROMPT, [1, 2]), target.admit(PROMPT, ANSWER, exclusion="opt_out")]
    assert [target.draft(entry, PREDICTION)[0] for entry in entries] == [
        ANSWER[:31],
        [],
        [1, 2],
        [],
    ]


def test_a_look_beyond_the_text_leaves_the_request_as_it_was():
    target = Target()
    entry = target.admit(PROMPT, ANSWER)
    drafted, facts = target.draft(entry, PREDICTION), target.table.facts.copy()
    chain = target.known.chain_after(entry, ANSWER[:10], target.options)
    assert [token for token, _ in chain] == ANSWER[10:41]
    assert (target.table.facts == facts).all()
    assert target.table.likeliest_chain(entry, PREDICTION) == list(zip(*drafted, strict=True))


class Texts:
    def __init__(self, *texts):
        self.table = RequestTable(len(texts), 2**31)
        self.known, self.entries = KnownText(self.table, 64), np.array(list(map(self.admit, texts)))
        self.known._secret = SECRET

    def admit(self, text):
        return self.table.admit(TargetReq(np.array(text, np.int64), len(text), 2**20))

    def propose(self, depth=3):
        """Each text's chain, as tokens with their confidences."""
        options = Options(num_steps=depth, num_draft_tokens=depth + 1)
        self.known.take_in(self.entries, options)
        self.known.propose(self.entries, options)
        return [self.table.likeliest_chain(entry, LOOKUP) for entry in self.entries]


def tokens(text, depth=3):
    return [token for token, _ in Texts(text).propose(depth)[0]]


def test_the_lookup_proposes_what_followed_the_last_time():
    assert tokens([1, 2, 3, 4, 5, 9, 1, 2, 6, 7, 8, 9, 9, 1, 2]) == [6, 7, 8]


def test_a_longer_match_wins_over_a_later_one_and_is_trusted_more():
    texts = Texts([7, 8, 1, 2, 3, 0, 1, 2, 4, 7, 8, 1, 2], [1, 2, 3, 0, 1, 2])
    [long], [short] = texts.propose(1)
    assert long[0] == short[0] == 3
    assert long[1] > short[1]


def test_text_that_does_not_repeat_gives_nothing():
    assert tokens([0]) == tokens([1]) == tokens([5, 0]) == tokens(range(100)) == []


def test_a_loop_goes_on():
    assert tokens([0, 1, 2, 1, 2], depth=5) == [1, 2, 1, 2, 1]


def test_any_token_id_works_and_the_answer_counts_too():
    texts = Texts([0])
    for new in ([2**30, 0xD800, 250_000, 7], [2**30, 0xD800]):
        texts.propose()
        texts.table.append(0, new)
    assert texts.propose(1)[0][0][0] == 250_000


def test_the_lookup_looks_back_only_so_far():
    assert tokens([1, 2, 3, *range(10, WINDOW), 1, 2], depth=1) == [3]
    assert tokens([1, 2, 3, *range(10, 10 + WINDOW), 1, 2]) == []


def test_the_lookup_proposes_nothing_from_another_request_not_even_from_its_entrys_last_one():
    texts = Texts([1, 2, 3, 4, 5, 6, 7, 8, 9], [9, 5, 6])
    assert texts.propose() == [[], []]
    texts.table.remove(0)
    assert texts.admit([0, 5, 6]) == 0
    assert texts.propose() == [[], []]


def test_a_batch_gets_what_a_search_of_each_text_finds():
    rng = random.Random(0)
    written = [rng.choices(range(4), k=rng.randint(1, 60)) for _ in range(100)]
    for text, chain in zip(written, Texts(*written).propose(1), strict=True):
        followers = [text[i] for i in range(2, len(text)) if text[i - 2 : i] == text[-2:]]
        assert chain[0][0] in followers if followers else not chain

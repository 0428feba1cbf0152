import random

import numpy as np

from sglang_spec.policy.target.chains import Depths
from sglang_spec.policy.target.lookup import Lookup
from sglang_spec.policy.target.requests import WINDOW, RequestTable, TargetReq


class Texts:
    def __init__(self, *texts):
        self.table = RequestTable(len(texts), 2**31)
        self.lookup, self.rows = Lookup(self.table), np.array(list(map(self.admit, texts)))

    def admit(self, text):
        return self.table.admit(TargetReq(np.array(text, np.int64), len(text), 2**20))

    def propose(self, depth=3):
        """Each text's chain, as tokens with their confidences."""
        self.lookup.index(self.rows)
        chains = self.lookup.propose(self.rows, Depths(*np.full((2, len(self.rows)), depth)))
        if chains is None:
            return [[] for _ in self.rows]
        pairs = (zip(*own, strict=True) for own in zip(*chains[:2], strict=True))
        return [[(token, p) for token, p in own if token >= 0] for own in pairs]


def tokens(text, depth=3):
    return [token for token, _ in Texts(text).propose(depth)[0]]


def test_it_proposes_what_followed_the_last_time():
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
        texts.lookup.index(texts.rows)
        texts.table.append(texts.rows, np.array([len(new)]), np.array(new))
    assert texts.propose(1)[0][0][0] == 250_000


def test_it_looks_back_only_so_far():
    assert tokens([1, 2, 3, *range(10, WINDOW), 1, 2], depth=1) == [3]
    assert tokens([1, 2, 3, *range(10, 10 + WINDOW), 1, 2]) == []


def test_it_proposes_nothing_from_another_request_not_even_from_its_rows_last_one():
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

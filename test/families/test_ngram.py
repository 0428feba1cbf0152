"""SGLang's own NGRAM on our CPU platform, where it serves as a peer."""

import functools
import itertools

import pytest

from families.servers import SMALL_POOL
from support.served import SMALL, Served, at_once

pytestmark = pytest.mark.slow
PROMPTS = ["One, two, three. One, two, four. One, two, three. One,", "def add(a, b):"]
SAMPLINGS = [
    {},
    {"temperature": 0.6, "sampling_seed": 1},
    {"temperature": 1.0, "sampling_seed": 2, "top_p": 0.8, "top_k": 20},
    {"temperature": 0.9, "sampling_seed": 3, "min_p": 0.1, "logit_bias": {"28": 2}},
]
CASES = list(itertools.product(PROMPTS, SAMPLINGS))


def ask(server, case):
    return server.generate(case[0], 48, **case[1])


def test_it_accepts_drafts_and_gives_plain_decodings_answers(tmp_path):
    ngram = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "6"]
    answers = []
    for flags in ([], ngram):
        with Served(SMALL, [*SMALL_POOL, *flags], log=tmp_path / "log") as server:
            server.wait_ready()
            answers.append(at_once(functools.partial(ask, server), CASES * 2, 3))
            server.assert_nothing_leaked()
    plain, drafted = answers
    assert [answer["text"] for answer in drafted] == [answer["text"] for answer in plain]
    assert len({answer["text"] for answer in plain}) > 2 * len(PROMPTS)
    for place in range(len(SAMPLINGS)):
        metas = [answer["meta_info"] for answer in drafted[place :: len(SAMPLINGS)]]
        assert sum(meta["spec_num_correct_drafts"] for meta in metas) > 20

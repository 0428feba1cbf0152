"""SGLang's own NGRAM on our CPU platform, where it serves as a peer."""

import pytest

from families.servers import SMALL_POOL
from support.served import SMALL, Served, at_once

pytestmark = pytest.mark.slow
PROMPTS = ["One, two, three. One, two, four. One, two, three. One,", "def add(a, b):"]


def test_it_accepts_drafts_and_gives_plain_decodings_answers(tmp_path):
    ngram = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "6"]
    answers = []
    for flags in ([], ngram):
        with Served(SMALL, [*SMALL_POOL, *flags], log=tmp_path / "log") as server:
            server.wait_ready()
            answers.append(at_once(lambda prompt: server.generate(prompt, 48), PROMPTS * 2, 2))
            server.assert_nothing_leaked()
    plain, drafted = answers
    assert [answer["text"] for answer in drafted] == [answer["text"] for answer in plain]
    assert sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in drafted) > 20

"""Unseeded answers follow the target's own distribution.

The target's chances at each position say how often its first choice, its second and so on should
be drawn in all, and with what variance.
"""

import numpy as np
import pytest
from scipy import stats

from support.served import at_once

TOP_K, REQUESTS, TOKENS = 5, 24, 40
FALSE_ALARMS = 1e-5
PROMPT = "<|im_start|>user\nTell me a story.<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def answers(trio):
    target, fields = trio[0], {"return_logprob": True, "top_logprobs_num": TOP_K + 3}
    params = {"temperature": 1.5, "top_k": TOP_K, "ignore_eos": True}
    with target.settings(verify_budget="full", num_steps=2, mode="ordinary"):
        ask = lambda _: target.generate(PROMPT, TOKENS, fields, **params)  # noqa: E731
        return at_once(ask, range(REQUESTS), users=4)


def draws(answers):
    """The target's chances at each position, and the rank of the token that stands there."""
    for answer in answers:
        tops = answer["meta_info"]["output_top_logprobs"]
        for token, top in zip(answer["output_ids"], tops, strict=True):
            chances = np.exp([logprob for logprob, *_ in top if logprob >= top[TOP_K - 1][0]])
            yield chances / chances.sum(), [entry[1] for entry in top].index(token)


def p_value(draws):
    excess, variance = np.zeros((2, TOP_K))
    for chances, rank in draws:
        excess += (np.arange(TOP_K) == rank) - chances[:TOP_K]
        variance += chances[:TOP_K] * (1 - chances[:TOP_K])
    return TOP_K * 2 * stats.norm.sf(np.abs(excess / np.sqrt(variance)).max())


def test_unseeded_answers_differ_and_follow_the_target(answers):
    assert len({answer["text"] for answer in answers}) == REQUESTS
    assert sum(a["meta_info"]["spec_num_correct_drafts"] for a in answers) > REQUESTS * TOKENS / 5
    assert p_value(draws(answers)) > FALSE_ALARMS


def test_a_biased_acceptance_rule_would_be_caught(answers):
    """The classic mistake: keep a draft by its chance, and else draw afresh from everything."""
    rng = np.random.default_rng(0)

    def biased(chances):
        draft = rng.choice(2, p=(0.75, 0.25))  # about how often a small model names the favourite
        return draft if rng.random() < chances[draft] else rng.choice(len(chances), p=chances)

    # The median, since one such run in many is lucky.
    runs = [p_value((chances, biased(chances)) for chances, _ in draws(answers)) for _ in range(9)]
    assert np.median(runs) < FALSE_ALARMS

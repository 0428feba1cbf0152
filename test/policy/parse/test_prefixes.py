import itertools
import math
import random

import pytest

from sglang_spec.config.parse import Terms
from sglang_spec.policy.parse.prefixes import Boundary, PrefixTrial, boundaries

SUFFIX = 5


def lengths(text, gap=32, ends_turn=False):
    return [b.length for b in boundaries(text.split("|"), gap, ends_turn=ends_turn)]


def test_sentences_and_lines_end_prefixes_but_decimal_points_do_not():
    assert lengths("It| costs| 3|.|5| now|.| So| we| pay|:|\n|\n|Done") == [7, 13, 14]
    assert lengths('He| said| "|no|."| Then| left') == [5, 7]
    assert lengths("\u4e00|\u4e8c|\u4e09|\u56db|\u3002|\u4e94") == [5, 6]


def test_gaps_are_neither_tiny_nor_beyond_the_cap():
    assert lengths("|".join(["\n"] + ["a", "\n"] * 5)) == [5, 9, 11]
    assert lengths("|".join("a" * 20), gap=8) == [8, 16, 20]
    assert boundaries([], 8, ends_turn=False) == []


def test_the_suffix_does_not_see_the_end_of_the_turn_twice():
    assert boundaries(["a", "b", "c", ".", "<end>"], 4, ends_turn=True) == [Boundary(5, 4)]
    assert boundaries(["<end>"], 4, ends_turn=True) == [Boundary(1, 0)]


def judge(trial, logprob, verdict, most, cheap):
    pieces = []
    while not trial.is_over:
        pieces.append(piece := trial.next_piece(most, cheap))
        asked = [verdict(piece.start + place) for place in piece.asked]
        trial.note(list(map(logprob, piece.following)), asked)
    return pieces


@pytest.mark.parametrize("seed", range(40))
def test_scores_do_not_depend_on_the_pieces_which_keep_to_their_bound(seed):
    rng = random.Random(seed)
    size, most = rng.randint(1, 200), rng.randint(8 + 2 + SUFFIX, 100)
    spellings = rng.choices([" a", "\n"], [5, 1], k=size)
    cuts = boundaries(spellings, 8, ends_turn=rng.random() < 0.5)
    logprobs = [-rng.random() for _ in range(size + 1)]
    trial = PrefixTrial(list(range(size + 1)), cuts, Terms("verdict", 0, audit=True), SUFFIX)
    pieces = judge(trial, logprobs.__getitem__, lambda row: row / 1000, most, 1)
    assert all(len(p.chain) + SUFFIX * len(p.asked) <= most for p in pieces)
    assert [token for p in pieces for token in p.chain] == list(range(cuts[-1].row + 1))
    assert trial.scores["verdict"] == [cut.row / 1000 for cut in cuts]
    spans = itertools.pairwise([0, *(cut.length for cut in cuts)])
    means = [math.exp(sum(logprobs[a + 1 : b + 1]) / (b - a)) for a, b in spans]
    assert trial.scores["likelihood"] == pytest.approx(list(itertools.accumulate(means, min)))
    assert trial.passed == 0


def trial_of(score):
    return PrefixTrial(
        list(range(401)), boundaries(["a"] * 400, 8, ends_turn=False), Terms(score, 0.5), 5
    )


def test_a_later_verdict_can_pass_after_an_earlier_one_has_failed():
    trial = trial_of("verdict")
    (piece,) = judge(trial, None, lambda row: float(row in (16, 80)), 1000, 1)
    assert (trial.passed, piece.following) == (80, [])


def test_an_unlikely_segment_ends_the_trial_with_few_rows_wasted():
    trial = trial_of("likelihood")
    judge(trial, lambda token: -9.0 * (token == 45), None, 512, 16)
    assert trial.passed == 40
    assert trial.rows <= 2 * 48


def test_a_growing_draft_is_judged_as_far_as_it_has_boundaries():
    trial = PrefixTrial(list(range(20)), [Boundary(8, 8)], Terms("likelihood", 0.5), 5, False)
    trial.note([0.0] * len(trial.next_piece(99, 99).following), [])
    assert (trial.passed, trial.has_unjudged, trial.is_over) == (8, False, False)
    trial.boundaries += [Boundary(13, 13), Boundary(18, 18)]
    trial.note([-9.0] * len(trial.next_piece(99, 99).following), [])
    assert (trial.passed, trial.segments, trial.has_failed, trial.is_over) == (
        8,
        [8, 5],
        True,
        True,
    )


def test_a_last_segment_of_one_token_is_scored_by_the_piece_before():
    trial = PrefixTrial(
        list(range(10)), [Boundary(8, 8), Boundary(9, 9)], Terms("likelihood", 0), 5
    )
    pieces = judge(trial, lambda token: -1.0 * (token == 9), None, 99, 1)
    assert [(piece.chain[-1], piece.following[-1:]) for piece in pieces] == [(8, [9]), (9, [])]
    assert trial.scores["likelihood"] == pytest.approx([1, math.exp(-1)])


def test_no_piece_is_made_where_not_even_one_boundary_fits():
    assert trial_of("verdict").next_piece(13, 1) is None

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_spec.srt.http.prediction import count_accepted

TEXT = list(range(100, 140))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([*TEXT, 2], 40),
        (TEXT[:10], 10),
        ([*TEXT[:10], 1, 2, *TEXT[10:]], 40),
        ([*TEXT[:10], 1, *TEXT[15:]], 35),
        (TEXT[20:] + TEXT[:20], 40),
        (TEXT[:10] * 3, 10),
        (TEXT[::-1], 0),
        (TEXT[:1], 1),
        ([], 0),
    ],
    ids=["same", "cut", "inserted", "replaced", "moved", "repeated", "unrelated", "short", "empty"],
)
def test_the_tokens_that_came_in_runs_are_counted_once(answer, expected):
    assert count_accepted(TEXT, answer) == expected


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.integers(0, 2), max_size=30)] * 2)
def test_no_more_are_accepted_than_either_text_has(prediction, answer):
    assert 0 <= count_accepted(prediction, answer) <= min(len(prediction), len(answer))
    assert count_accepted(prediction, prediction) == len(prediction)


def test_long_repetitive_texts_are_counted():
    """An alignment that compares each place with each would not end."""
    assert count_accepted([1, 2] * 60_000, [1, 2] * 50_000 + [3]) == 100_000

import pytest

from sglang_spec.cli.calibrate.journal import Entry
from sglang_spec.cli.calibrate.pace import Course, Pace


def entry(passes, rows, decode_s=0.0):
    judge_s = 0.5 * passes + 0.02 * rows
    report = {"passes": passes, "judged_rows": rows, "judge_seconds": judge_s}
    report |= {"drafted_tokens": 40, "draft_seconds": 0.4}
    return Entry(1, "", [0] * 41, report, decode_s + judge_s + 0.4)


def test_the_cost_of_a_pass_is_told_from_that_of_its_rows():
    pace = Pace.of([entry(1, 100, decode_s=4)], [entry(4, 40)])
    assert vars(pace) == pytest.approx(vars(Pace(0.01, 0.5, 0.02, 0.1)))


@pytest.mark.parametrize(
    ("pace", "course", "seconds"),
    [
        # A slow drafter: only the last pass is not hidden behind its writing.
        (Pace(1, 2, 0, 3), Course([0] * 31, 30, [[10, 10, 10]]), 31 + 2),
        # A fast one: the second pass takes both of the other segments.
        (Pace(0.1, 5, 0.1, 3), Course([0] * 31, 30, [[10, 10, 10]]), 1.1 + 6 + 7),
        # The target writes the 10 tokens that failed.
        (Pace(1, 2, 0, 3), Course([0] * 31, 20, [[10, 10], [10]]), 23 + 30 + 13),
        (Pace(1, 2, 0.1, 3), Course([0] * 31, 30, [[30]], verdict_rows=80), 30 + 2 + 8),
    ],
)
def test_drafting_and_judging_overlap_except_for_a_verdict(pace, course, seconds):
    assert pace.speedup([course]) == pytest.approx(30 * 3 / seconds)

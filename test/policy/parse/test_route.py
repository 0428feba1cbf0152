"""The choice between judging and the exact path, over a stream of made-up requests."""

import pytest

from sglang_spec.config.parse import Terms, Yield
from sglang_spec.policy.parse.record import AnswerRecord
from sglang_spec.policy.parse.route import FIRST_TRIALS, RouteChooser

TOKENS, EXACT_RATE = 100, 20.0
GOOD, BAD = Yield(100, 2.5), Yield(10, 2.5)


def serve(chooser, outcome, count, rate=EXACT_RATE):
    """The speed over the exact path's, and the share of requests that were judged."""
    seconds = judged = 0
    for _ in range(count):
        kept = 0
        if chooser.judges(rate):
            chooser.note(outcome)
            kept, seconds, judged = outcome.tokens, seconds + outcome.seconds, judged + 1
        chooser.note_step((TOKENS - kept) / rate)
        seconds += (TOKENS - kept) / rate
    return count * TOKENS / rate / seconds, judged / count


def test_judging_that_pays_is_used_but_the_exact_path_is_still_measured():
    speed, share = serve(RouteChooser(None), GOOD, 400)
    assert speed > 1.85
    assert 0.9 < share < 0.95


@pytest.mark.parametrize(("outcome", "rate"), [(BAD, EXACT_RATE), (GOOD, 60.0), (GOOD, 2000.0)])
def test_judging_that_does_not_pay_costs_about_a_hundredth(outcome, rate):
    chooser = RouteChooser(None)
    serve(chooser, outcome, FIRST_TRIALS, rate)
    assert serve(chooser, outcome, 1000, rate)[0] >= 0.99


def test_it_finds_out_when_judging_pays_again():
    chooser = RouteChooser(None)
    serve(chooser, BAD, 50)
    serve(chooser, GOOD, 400)
    assert serve(chooser, GOOD, 100)[1] > 0.9


def test_of_a_first_burst_only_a_few_are_judged():
    chooser = RouteChooser(None)
    assert sum(chooser.judges(EXACT_RATE) for _ in range(64)) == FIRST_TRIALS
    chooser.note_no_drafter()
    assert [chooser.judges(EXACT_RATE) for _ in range(2)] == [True, False]


def test_a_calibration_decides_from_the_first_request_on():
    assert RouteChooser(GOOD).judges(EXACT_RATE)
    assert not RouteChooser(GOOD).judges(10 * EXACT_RATE)


def test_the_target_repairs_a_segment_until_two_drafts_in_a_row_have_brought_nothing():
    record = AnswerRecord(Terms("likelihood", 0.5, resume=True), segments=[[9, 12]])
    assert [record.repair_length(passed) for passed in (0, 9, 0, 0)] == [12, 12, 12, None]
    assert AnswerRecord(Terms("likelihood", 0.5), segments=[[9, 12]]).repair_length(9) is None

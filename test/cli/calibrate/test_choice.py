import numpy as np
import pytest

from sglang_spec.cli.calibrate import statistics
from sglang_spec.cli.calibrate.choice import Point, Tally, choose
from sglang_spec.cli.calibrate.marking import MATCHES
from sglang_spec.cli.calibrate.trial import Setting


@pytest.mark.parametrize(("lost", "gained"), [(0.02, 0.0), (0.08, 0.05), (0.3, 0.3), (0.0, 0.1)])
def test_the_bound_holds_about_as_often_as_it_says(lost, gained):
    draws = np.random.default_rng(0).multinomial(200, [lost, gained, 1 - lost - gained], 1000)
    bounds = [statistics.loss_bound(a, b, 200, 0.95) for a, b, _ in draws]
    assert 0.93 <= np.mean(np.array(bounds) >= lost - gained) <= 0.995


def test_the_bound_at_its_extremes():
    needed = statistics.examples_needed(0.02, 0.975)
    assert statistics.loss_bound(0, 0, needed, 0.975) <= 0.02
    assert statistics.loss_bound(0, 0, needed - 1, 0.975) > 0.02
    assert statistics.loss_bound(5, 0, 5, 0.95) == 1
    assert -1 < statistics.loss_bound(0, 5, 5, 0.95) < 0


def point(score, bound, speedup):
    return Point(Setting(score, 0.5), Tally(1, 1, 0, 0, (0, 1), bound), 0.5, speedup)


def test_the_fastest_threshold_before_the_first_unsafe_one_is_chosen():
    row = [point("likelihood", *x) for x in ((0.01, 1.1), (0.02, 1.3), (0.03, 1.5), (0.01, 2))]
    assert choose([*row, point("verdict", 0.01, 1.2)], 0.02) is row[1]
    assert choose(row, 0.005) is None
    assert choose([point("verdict", 0.0, 1.01)], 0.02) is None


@pytest.mark.parametrize(
    ("match", "answer", "reference", "right"),
    [
        ("auto", "So 3 + 4 = 7, and she has $1,200.00.", "She adds.\n#### 1200", True),
        ("auto", "First 18, and then 20.", "18", False),
        ("auto", "It is 10-3", "3", True),
        ("auto", "It is -3.", "3", False),
        ("auto", "I do not know.", "0", False),
        ("auto", "It is  PARIS.", "Paris", True),
        ("auto", "Romeo", "Rome", False),
        ("contains", "a (b) c", "(b)", True),
        ("verbatim", "It is paris.", "Paris", False),
        ("exact", " Paris\n", "Paris", True),
        ("exact", "Paris.", "Paris", False),
    ],
)
def test_marking(match, answer, reference, right):
    assert MATCHES[match](answer, reference) is right

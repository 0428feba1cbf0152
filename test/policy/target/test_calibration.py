import numpy as np
import pytest

from sglang_spec.policy.target.calibration import DRAFTERS, HEAD, LOOKUP, Calibrator

GREEDY, SAMPLED = 0, 2


def feed(calibration, truth, count, rng, kind=GREEDY, source=HEAD, batch=5):
    """Gives the expected calibration error of the chances that it stated beforehand."""
    surplus = np.zeros(10)
    for confidences in rng.uniform(0.1, 1, (count // batch, batch)):
        cells = Calibrator.cells(source, kind, 0, confidences)
        chances, accepted = calibration.chances(confidences, cells), rng.random(batch)
        calibration.observe(confidences, cells, np.ones(batch, bool), accepted < truth(confidences))
        np.add.at(surplus, (chances * 10).astype(int), chances - truth(confidences))
    return np.abs(surplus).sum() / count


def chance(calibration, confidence, kind=GREEDY, source=HEAD):
    confidences = np.array([confidence])
    return calibration.chances(confidences, Calibrator.cells(source, kind, 0, confidences))[0]


SOURCES = {"honest": lambda p: p, "boastful": lambda p: 0.8 * p * p, "modest": lambda p: p**0.5}


@pytest.mark.parametrize("batch", [1, 500])
@pytest.mark.parametrize("name", SOURCES)
def test_chances_converge_on_what_is_accepted(name, batch):
    calibration, rng = Calibrator(), np.random.default_rng(0)
    feed(calibration, SOURCES[name], 2000, rng, batch=batch)
    assert feed(calibration, SOURCES[name], 4000, rng, batch=batch) < 0.03


def test_kinds_of_request_are_learnt_apart():
    calibration, rng = Calibrator(), np.random.default_rng(0)
    for _ in range(300):
        feed(calibration, lambda p: p, 5, rng, GREEDY)
        feed(calibration, lambda p: p / 3, 5, rng, SAMPLED)
    assert chance(calibration, 0.8, GREEDY) == pytest.approx(0.8, abs=0.15)
    assert chance(calibration, 0.8, SAMPLED) == pytest.approx(0.27, abs=0.1)


def test_sources_are_learnt_and_forgotten_apart():
    calibration, rng = Calibrator(), np.random.default_rng(0)
    new = chance(calibration, 0.8, source=LOOKUP)
    calibration.reset(DRAFTERS + 1)
    feed(calibration, lambda p: p, 500, rng, source=HEAD)
    learnt = chance(calibration, 0.8)
    feed(calibration, lambda p: 0, 500, rng, source=DRAFTERS + 1)
    assert chance(calibration, 0.8, source=DRAFTERS + 1) < 0.1
    assert chance(calibration, 0.8, source=LOOKUP) == new < learnt
    calibration.reset(DRAFTERS + 1)
    assert chance(calibration, 0.8, source=DRAFTERS + 1) == new
    assert chance(calibration, 0.8) == learnt


def test_a_collapse_is_noticed_long_before_the_counts_fade():
    calibration, rng = Calibrator(), np.random.default_rng(0)
    feed(calibration, lambda p: p, 3000, rng)
    feed(calibration, lambda p: 0, 100, rng)
    assert chance(calibration, 0.9) < 0.2
    assert calibration.hit_rates[HEAD] < 0.1


def test_nothing_is_ever_certain():
    calibration = Calibrator()
    feed(calibration, lambda p: 1, 2000, np.random.default_rng(0))
    assert all(0.8 < chance(calibration, p) < 1 for p in (0.6, 0.99, 1.0))

import numpy as np
import pytest
from policy.target import planted

from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.protocol.messages import Sampling
from sglang_spec.protocol.remote_reqs import HEAD, LOOKUP, REMOTE

LINK = 1


class Batch:
    """Of requests of one kind, for each of which one source at a time offers the token 1."""

    def __init__(self, calibration, size=5, **fields):
        self.calibration, self._size = calibration, size
        self._requests, self._rng = RequestTable(size, 2), np.random.default_rng(0)
        calibration.reset(LINK)
        for _ in range(size):
            self._requests.admit(TargetReq(np.array([0]), 1, 2**20, **fields))
        self._requests["link"][:] = LINK

    def _offer(self, source, confidences):
        self._requests["cursors"][:] = 0
        planted.plant(self._requests, source, {n: [(0, 1, p)] for n, p in enumerate(confidences)})
        drafts = planted.grow(self._requests, self.calibration, [1] * len(confidences))
        return drafts["survival"][:, 1]

    def chance(self, confidence, source=HEAD):
        return self._offer(source, [confidence])[0]

    def feed(self, truth, count, source=HEAD):
        """Gives the expected calibration error of the chances that were stated beforehand."""
        surplus = np.zeros(10)
        for confidences in self._rng.uniform(0.1, 1, (count // self._size, self._size)):
            chances = self._offer(source, confidences)
            accepted = self._rng.random((self._size, 1)) < np.c_[truth(confidences)]
            planted.commit(self._requests, self.calibration, dict(enumerate(accepted)))
            np.add.at(surplus, (chances * 10).astype(int), chances - truth(confidences))
        return np.abs(surplus).sum() / count


SOURCES = {"honest": lambda p: p, "boastful": lambda p: 0.8 * p * p, "modest": lambda p: p**0.5}


@pytest.mark.parametrize("size", [1, 500])
@pytest.mark.parametrize("name", SOURCES)
def test_chances_converge_on_what_is_accepted(name, size):
    batch = Batch(Calibrator(), size)
    batch.feed(SOURCES[name], 2000)
    assert batch.feed(SOURCES[name], 4000) < 0.03


@pytest.mark.parametrize(
    "fields", [{"sampling": Sampling(0, 1.0, 0, 1.0, 0.0)}, {"has_adapter": True}], ids=min
)
def test_kinds_of_request_are_learnt_apart(fields):
    calibration = Calibrator()
    usual, other = Batch(calibration), Batch(calibration, **fields)
    for _ in range(300):
        usual.feed(lambda p: p, 5)
        other.feed(lambda p: p / 3, 5)
    assert usual.chance(0.8) == pytest.approx(0.8, abs=0.15)
    assert other.chance(0.8) == pytest.approx(0.27, abs=0.1)


def test_sources_are_learnt_and_forgotten_apart():
    batch = Batch(Calibrator())
    new = batch.chance(0.8, LOOKUP)
    batch.feed(lambda p: 1, 500, HEAD)
    learnt = batch.chance(0.8, HEAD)
    batch.feed(lambda p: 0, 500, REMOTE)
    assert batch.chance(0.8, REMOTE) < 0.1
    assert batch.chance(0.8, LOOKUP) == new < learnt
    batch.calibration.reset(LINK + 1)
    assert batch.chance(0.8, REMOTE) < 0.1
    batch.calibration.reset(LINK)
    assert batch.chance(0.8, REMOTE) == new
    assert batch.chance(0.8, HEAD) == learnt


def test_a_drafters_collapse_shows_in_its_hit_rate_long_before_the_counts_fade():
    batch = Batch(Calibrator())
    batch.feed(lambda p: p, 3000, REMOTE)
    assert batch.calibration.hit_rate(LINK) > 0.3
    batch.feed(lambda p: 0, 100, REMOTE)
    assert batch.calibration.hit_rate(LINK) < 0.1


def test_nothing_is_ever_certain():
    batch = Batch(Calibrator())
    batch.feed(lambda p: 1, 2000)
    assert all(0.8 < batch.chance(p) < 1 for p in (0.6, 0.99, 1.0))

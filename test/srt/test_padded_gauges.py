"""The speedup that a target reports where steps are padded. Every time here is simulated."""

import pytest
from policy.simulated import gpu_scenario, speedup
from policy.simulation.target import Target


def test_padding_that_loses_to_plain_decoding_is_reported_as_that_loss():
    options = {"verify_budget": "full", "num_draft_tokens": 16}
    target = Target(gpu_scenario(64, hit_rate=0.3, options=options, tokens=100))
    assert (true := speedup(target)) < 0.8
    assert target.stats.gauges[("speedup",)] == pytest.approx(true, abs=0.1)

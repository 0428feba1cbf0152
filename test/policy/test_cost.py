import json

import msgspec
import pytest
from policy.simulated import KNEE, profile

from sglang_spec.policy.cost import CostModel, read_profile

TILES = profile([1, 4, 5, 8, 9, 16], [0.1, 0.1, 0.2, 0.2, 0.4, 0.75])


def observe(cost, contexts, drafts, seconds):
    """Gives the error of the prediction."""
    predicted_s = cost.time(contexts, drafts)
    cost.observe(cost.rows(drafts), predicted_s, seconds)
    return abs(predicted_s / seconds - 1) if seconds else None


def test_the_model_follows_plateaus_and_steps_and_goes_on_in_a_line():
    times = CostModel(TILES).times([0], 19)
    assert times[:9] == pytest.approx([0.1] * 4 + [0.2] * 4 + [0.4])
    assert times[19] == pytest.approx(0.75 * 20 / 16)


def test_requests_keys_and_pairs_are_paid_for():
    cost = CostModel(profile([1, 100], [1.0, 1.0], 0.1, 0.01, 0.001))
    assert cost.time([10, 30], [0, 2]) == pytest.approx(1 + 2 * 0.1 + 40 * 0.01 + 100 * 0.001)


def test_a_step_with_any_draft_pays_more_for_every_key():
    flat = msgspec.structs.replace(profile([1, 100], [1.0, 1.0]), per_verified_key_s=0.01)
    cost = CostModel(flat)
    assert cost.times([10, 30], 2) == pytest.approx([1, 1.4, 1.4])
    assert [cost.time([10, 30], [0, n]) for n in (0, 1)] == pytest.approx([1, 1.4])


def test_a_stored_profile_with_no_price_for_verified_keys_still_opens():
    stored = msgspec.to_builtins(KNEE)
    del stored["per_verified_key_s"]
    assert read_profile(json.dumps(stored).encode()) == KNEE


def test_more_rows_are_never_cheaper():
    times = CostModel(profile([1, 2, 3, 4], [0.1, 0.5, 0.2, 0.3])).times([0], 6).tolist()
    assert times == sorted(times)


def test_a_machine_that_has_slowed_is_followed_at_every_size():
    cost, truth = CostModel(KNEE), CostModel(KNEE)
    errors = [observe(cost, [0], [3], 2 * truth.time([0], [3])) for _ in range(60)]
    assert errors[0] == pytest.approx(0.5)
    assert errors[-1] < 0.02
    assert cost.time([0], [30]) == pytest.approx(2 * truth.time([0], [30]), rel=0.1)


def test_a_wrong_shape_is_corrected():
    cost, truth = CostModel(profile([1, 4, 8], [0.1, 0.1, 0.1])), {0: 0.1, 3: 0.1, 7: 0.2}
    for _ in range(300):
        errors = [observe(cost, [0], [drafts], seconds) for drafts, seconds in truth.items()]
    assert max(errors) < 0.1


@pytest.mark.parametrize("seconds", [0.0, 1000.0])
def test_one_freak_step_changes_little(seconds):
    cost = CostModel(KNEE)
    observe(cost, [0], [0], seconds)
    assert cost.time([0], [0]) == pytest.approx(KNEE.seconds[0], rel=0.1)


def test_a_padded_step_costs_the_least_width_that_holds_its_drafts():
    cost = CostModel(profile([1, 8, 32, 64], [0.01, 0.01, 0.04, 0.08], 0, 0, 1e-6), (1, 4, 8))
    for drafts, width in (([0] * 4, 1), ([1, 0, 0, 0], 4), ([3] * 4, 4), ([4, 0, 2, 0], 8)):
        assert cost.rows(drafts) == 4 * width
        expected_s = max(0.01, 0.005 * width) + width * 400e-6
        assert cost.time([100] * 4, drafts) == pytest.approx(expected_s)
    assert cost.time([0], [63]) == pytest.approx(0.08)  # a prefill is not padded


def test_live_steps_correct_the_price_of_their_padded_size():
    cost = CostModel(KNEE, (1, 8))
    for _ in range(100):
        observe(cost, [100] * 4, [1, 0, 0, 0], 2.0)
    assert cost.time([100] * 4, [7] * 4) == pytest.approx(2.0, rel=0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_is_read_back_after_an_editor(encoding):
    assert read_profile(json.dumps(msgspec.to_builtins(KNEE), indent=1).encode(encoding)) == KNEE


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"version": 99}, "format 99"),
        ({"rows": [1, 4]}, "a time for each"),
        ({"rows": [2, 4, 8, 64]}, "starting at 1"),
        ({"rows": [1, 8, 4, 64]}, "must rise"),
        ({"seconds": [0.2, 0, 0.3, 1]}, "positive"),
        ({"seconds": [0.2, float("nan"), 0.3, 1]}, "positive"),
        ({"per_key_s": -1}, "positive"),
        ({"per_verified_key_s": -1}, "positive"),
        ({"per_pair_s": "fast"}, "per_pair_s"),
    ],
)
def test_a_damaged_profile_is_refused_with_its_cause(damage, cause):
    with pytest.raises(ValueError, match=cause):
        read_profile(json.dumps(msgspec.to_builtins(KNEE) | damage).encode())


@pytest.mark.parametrize(
    "data", [b"", b"\xff\x00\xfe", b"[]", b'{"version": 1', b"[" * 100_000], ids=len
)
def test_what_is_no_profile_is_refused(data):
    with pytest.raises(ValueError, match=r"\w"):
        read_profile(data)


@pytest.mark.parametrize("last_s", [0.8, 1.4])
def test_one_disturbed_point_at_the_end_does_not_set_the_cost_of_large_steps(last_s):
    """Undisturbed, a row costs 0.04 s, and the last point is 0.96 s."""
    cost = CostModel(profile([1, 12, 20, 24], [0.25, 0.48, 0.8, last_s]))
    assert cost.time([0], [99]) == pytest.approx(4.0, rel=0.5)

"""The code that a GPU would run, against dense attention. `rig.py` says what is real in it."""

import numpy as np
import pytest

from support import tiny_models

TOLERANCE = 2e-4  # of fp32 logits, whose spread is 4
# Each request's rows. The full width is 8, and graphs hold 1, 2 and 4 requests.
BATCHES = [[1, 1, 1], [2, 1], [3, 1, 4], [8, 2, 5, 1], [6, 1, 1, 2, 3]]


def checked(steps):
    """Each step's rows and those of its graph, once its logits and hidden states are right."""
    assert all(step["error"] < TOLERANCE for step in steps), steps
    return [step["rows"] for step in steps], [step["graph"] for step in steps]


@pytest.mark.parametrize(("backend", "kind"), [("flashinfer", "trees"), ("fa3", "chains")])
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_a_step_is_padded_to_the_least_width_that_holds_it(rig, backend, kind, graphs):
    steps = rig("verifies:compare", backend, kind, BATCHES, graphs=graphs)
    rows, in_graphs = checked(steps)
    assert rows == [3 * 1, 2 * 2, 3 * 4, 4 * 8, 5 * 6]
    assert in_graphs == ([4 * 1, 2 * 2, 4 * 4, 4 * 8, None] if graphs else [None] * 5)
    assert [step["mode"] for step in steps] == ["DECODE", *["TARGET_VERIFY"] * 4]


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_wide_steps_of_flash_attention_take_trees_and_narrow_ones_chains(rig, graphs):
    options = {"graphs": graphs, "cascades_from": 6}
    wide = rig("verifies:compare", "fa3", "trees", [[8, 2, 5], [6, 4, 1], [5], [7]], **options)
    assert checked(wide) == ([24, 18, 6, 8], [32, 24, 6, 8] if graphs else [None] * 4)
    checked(rig("verifies:compare", "fa3", "chains", BATCHES, **options))
    assert checked(rig("verifies:compare", "fa3", "trees", [[4, 4, 4]], **options))[0] == [3 * 6]


def test_what_a_cascade_would_get_wrong_keeps_to_chains(rig):
    assert rig("verifies:takes_cascades")
    assert not rig("verifies:takes_cascades", kv_cache_dtype="fp8")
    assert not rig("verifies:takes_cascades", sliding_window_size=64)
    assert not rig("verifies:takes_cascades", "attn_backend", has_local_attention=True)


def test_staged_cascades_and_packed_chains_may_take_turns(rig):
    is_same, steps = rig("staging:compare", "fa3", cascades_from=4)
    assert is_same
    kinds = {(as_staged, loaded_ahead) for loaded_ahead, _, as_staged in steps}
    assert kinds == {(True, False), (False, True)}


@pytest.mark.parametrize(("backend", "packs"), [("flashinfer", 1), ("fa3", 1), ("triton", 0)])
def test_steps_that_are_staged_before_their_lengths_are_known_change_no_answer(rig, backend, packs):
    is_same, steps = rig("staging:compare", backend)
    loaded_ahead, packed, as_staged = zip(*steps, strict=True)
    assert is_same
    assert set(loaded_ahead) == {packs}
    assert sum(packed) >= 3 if packs else not any(packed)
    assert 5 <= sum(as_staged) <= 12  # of 21 tokens, so drafts were accepted


@pytest.mark.parametrize("backend", ["flashinfer", "fa3"])
@pytest.mark.parametrize("obstacle", [{"graphs": False}, {"context_len": 12}], ids=str)
def test_a_step_that_cannot_be_packed_is_padded(rig, backend, obstacle):
    is_same, steps = rig("staging:compare", backend, **obstacle)
    assert is_same
    assert {packed for _, packed, _ in steps} == {False}


def test_sglangs_own_switch_for_ragged_steps_changes_nothing(rig):
    assert rig("staging:with_ragged_mode", "fa3") == rig("staging:compare", "fa3")


def test_the_comparison_notices_a_tree_whose_mask_is_ignored(rig):
    (step,) = rig("verifies:compare", "fa3", "trees", [[8, 7]])
    assert step["error"] > 50 * TOLERANCE


def test_a_large_batch_gets_narrower_drafts_that_still_have_graphs(rig):
    steps, logits_rows, warm_up_rows = rig("verifies:crowded", "fa3", most_rows=32)
    assert steps == {4: (8, 32), 5: (6, 30), 9: (3, 30), 16: (2, 32)}
    assert logits_rows == warm_up_rows == 32


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fa3", {"joined": False, "graphs": [16]}),
        ("fa3", {"joined": True, "graphs": [16]}),
        ("flashinfer", {"joined": True, "graphs": False}),
        ("flashinfer", {"joined": False, "graphs": [16]}),
    ],
    ids=["alone", "with-users", "with-users-eager", "alone-on-flashinfer"],
)
def test_a_drafters_trees_are_those_of_the_dense_model(rig, backend, options):
    found = rig("drafts:compare", backend, [1, 2, 1], **options)
    assert len(found["drafts"]) > 15
    assert max(found["drafts"]) < TOLERANCE
    assert found["graphs"] == [16] * 6 * bool(options["graphs"])
    if options["joined"]:
        assert found["users"] == pytest.approx([0] * 6, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("backend", "graphs", "width"),
    [("flashinfer", [1, 4, 16], 4), ("fa3", [1, 4, 16], 4), ("cpu", False, 8)],
)
def test_masked_steps_give_the_same_trees(rig, backend, graphs, width):
    found = rig("drafts:compare", backend, [1, 3, 2], joined=False, masked=width, graphs=graphs)
    assert len(found["drafts"]) > 15
    assert np.max(found["drafts"]) < TOLERANCE
    assert found["graphs"] == [4 * width] * 6 * bool(graphs)
    assert found["widths"] == ({4: 4, 8: 2} if graphs else {4: 64, 8: 32})


@pytest.mark.parametrize(("backend", "graphs"), [("triton", [16]), ("flashinfer", False)])
def test_steps_are_not_masked_where_the_plan_would_wait_for_the_device(rig, backend, graphs):
    assert rig("drafts:compare", backend, [1], joined=False, graphs=graphs)["widths"] == {}


def test_no_user_gets_a_row_of_the_table_that_is_the_drafts(rig):
    assert rig("drafts:lanes") == ([1, 2, 3], [1, 2, 3], 3)


@pytest.mark.parametrize(
    ("backend", "options", "advice"),
    [
        ("flashinfer", {"window": 64}, "use --attention-backend fa3 or triton"),
    ],
)
def test_a_backend_that_cannot_express_a_step_names_one_that_can(rig, backend, options, advice):
    assert advice in rig("verifies:refusal", backend, **options)


def test_parse_scores_alike_on_flashinfer(rig):
    ours, theirs = rig("extras:judge_on_both")
    assert len(set(ours)) == 20 + 3 + 5 + 1 + 4
    assert theirs == pytest.approx(ours, abs=TOLERANCE)


def test_the_heads_own_kv_is_part_of_the_pools_budget(rig):
    pool, head = rig("extras:memory_with_head", budget := 2**26)
    assert head > 0.1 * budget
    assert 0.99 * budget < pool + head <= budget


def test_the_heads_own_kv_is_released_with_the_targets(rig):
    assert rig("heads:regions_of_its_kv") == {"kv_cache": True}


def test_a_head_keeps_only_the_last_token_of_a_slot_that_is_used_twice_in_one_batch(rig):
    """The head reads many steps at once, and a request may have ended between two of them."""
    ended, new = ([1, 2, 3, 4] * 7, list(range(28))), ([3, 5, 2], [40, 41, 42])
    expected = rig("extras:head_context_after", [([1, 4, 3, 5, 2], [24, 27, 40, 41, 42])])
    assert all(slot.any() for slot in expected[:5])
    kept = rig("extras:head_context_after", [ended, new])
    np.testing.assert_allclose(kept, expected, rtol=0.02, atol=0.02)  # it is kept in bf16


def test_our_head_loads_whole_in_sglangs_dspark_and_only_beside_its_own_target(rig, tmp_path):
    model = tiny_models.qwen3(tmp_path)
    own, other = (tiny_models.head_for(model, tmp_path / str(x), x) for x in (0, 0.1))
    assert rig("extras:refusal_of_head", own) is None
    assert "trained for org/tiny, not" in rig("extras:refusal_of_head", other)
    errors = rig("extras:load_in_sglang", own)
    assert set(errors.values()) == {0.0}
    assert {"confidence_head.proj.weight", "markov_head.markov_w2.weight", "fc.weight"} < set(
        errors
    )

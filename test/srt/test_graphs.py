"""A target's graphs and its cost profile. Sizes are computed, and times come from a formula."""

import json
import re
from pathlib import Path

import pytest

RELEASED_PROFILE = Path(__file__).parent / "data" / "cost-v1.json"
PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"


@pytest.fixture(scope="module")
def table(rig):
    return rig("graphs:table")


def test_every_graph_fits_flashinfers_workspace(rig, table):
    assert all(needed < given for needed, given in (plan["workspace"] for plan in table.values()))
    assert table["Llama-2-7B", "H100"]["workspace"][0] > 384  # which SGLang gives it
    needed, given = rig("graphs:workspace_for", 40)  # as Llama-2-13B has
    assert given > needed > 512  # the most that SGLang gives any model
    assert table["Llama-3.1-8B", "B200"]["workspace"][1] == 384


@pytest.mark.parametrize("measure", ["graphs", "launch", "memory"])
def test_graphs_take_at_most_half_as_much_again_as_eagles(table, measure):
    ratios = {case: plan[measure][0] / plan[measure][1] for case, plan in table.items()}
    assert max(ratios.values()) <= 1.5, ratios


def test_the_usual_batches_are_not_padded_and_no_batch_lacks_a_graph(table):
    for width, sizes in table["Qwen3-32B", "H100"]["sizes"].items():
        assert sizes[-1] >= min(256, 512 // width)
        assert {size for size in (1, 2, 4, 8, 16, 32, 64, 128) if size <= sizes[-1]} <= set(sizes)


def test_the_manual_has_the_computed_table(table):
    rows = re.findall(r"^\| (\S+) \| (\w+) \|([ \d,/|]+)$", PAGE.read_text(), re.MULTILINE)
    printed = {(m, g): [*map(int, re.findall(r"\d+", x.replace(",", "")))] for m, g, x in rows}
    assert printed == {
        case: [
            *plan["graphs"],
            *plan["launch"],
            *plan["memory"],
            plan["set aside"],
            *plan["workspace"],
        ]
        for case, plan in table.items()
    }


def test_the_graphs_memory_is_held_only_while_the_kv_pool_is_sized(rig, table):
    (plain, with_head), is_kept = rig("graphs:held_by_a_worker")
    sizes = table["Llama-3.1-8B", "H100"]["sizes"]
    assert plain > 16 * 2**20 * sum(len(sizes[width]) for width in sizes if width < 32)
    assert with_head - plain == 5 * 4096 * 2 * sum(sum(sizes[width]) * width for width in sizes)
    assert not is_kept


@pytest.mark.parametrize("backend", ["flashinfer", "fa3"])
def test_narrower_widths_add_nothing_that_grows_with_the_context(rig, backend):
    full, everything = rig("graphs:table_bytes", backend)
    assert everything == full > 0


@pytest.mark.parametrize("backend", ["flashinfer", "fa3"])
def test_every_width_is_captured_again_after_a_weight_update(rig, backend):
    assert rig("graphs:after_an_update", backend) == ([1, 2, 3, 4, 6, 8], 0)


def test_the_profile_knows_the_leaps_of_a_loaded_server(rig, tmp_path):
    """From one row a request to two, and from one graph to the next."""
    steps = [(64, 1, 4000), (64, 2, 4000), (64, 8, 4000), (16, 4, 4000), (8, 32, 9), (9, 32, 9)]
    assert rig("profiles:forecasts", tmp_path, steps) == pytest.approx([1] * 6, abs=0.05)


def test_a_disturbed_profile_is_taken_again_and_never_kept(rig, tmp_path):
    calm = pytest.approx(0.004, abs=1e-4)
    taken, kept = rig("profiles:launch", tmp_path, noisy_steps=100)
    assert (taken > 0.02, kept) == (True, False)
    assert rig("profiles:launch", tmp_path, noisy_steps=6) == (calm, calm)
    stored = json.loads((path := tmp_path / "cost.json").read_text())
    stored["seconds"][0] = 0.0075
    path.write_text(json.dumps(stored))
    assert rig("profiles:launch", tmp_path, noisy_steps=0) == (calm, calm)


def test_a_named_file_gets_even_a_disturbed_profile_which_the_next_launch_replaces(rig, tmp_path):
    assert min(rig("profiles:launch", tmp_path, noisy_steps=100, is_named=True)) > 0.02
    assert max(rig("profiles:launch", tmp_path, noisy_steps=0, is_named=True)) < 0.005


def test_a_released_profile_is_taken_only_if_calm_and_for_steps_that_are_padded_alike(
    rig, tmp_path
):
    noisy = json.loads(RELEASED_PROFILE.read_text())  # it has 28 ms for 4 rows, and 13 ms for 8
    calm = noisy | {"seconds": sorted(noisy["seconds"])}
    assert rig("profiles:is_taken", calm, tmp_path)
    assert not rig("profiles:is_taken", noisy, tmp_path)
    assert not rig("profiles:is_taken", calm, tmp_path, "fa3")


def test_the_profiles_steps_leave_no_fence_for_the_first_request(rig):
    assert rig("profiles:fence_after_a_trial") is None


def test_flashinfer_is_told_of_requests_with_no_rows_where_that_makes_its_tiles_smaller(rig):
    padded = [0, 3, 6, 6, 6], [0, 10, 20, 20, 20], [10, 10, 0, 0], 6, 4
    assert rig("graphs:told_of", 2, 3, 64) == [*"abc", *padded, 64, 8, "rest"]
    as_they_are = [0, 16, 32], [0, 10, 20], [10, 10], 32, 2
    assert rig("graphs:told_of", 2, 16, 64) == [*"abc", *as_they_are, 64, 8, "rest"]

import copy
import json
from pathlib import Path

import pytest

from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.results import Results, shareable
from sglang_spec.cli.bench.summary import Spread, end_to_end, of_task, summarize

# Its figures are made up. It stays as it is, so that files of this version stay readable.
VERSION_1 = Path(__file__).parent / "data" / "results-v1.json"
DRAFTED = {"rounds.plain": 1, "rounds.ordinary": 3}


def test_version_1_gives_the_speedups_that_it_always_did():
    _, row, _ = summarize(Results.read(VERSION_1))
    assert row.speedup() == Spread(2.25, 2, 2.5)
    assert row.speedup(over="total-baseline").median == 1.125
    assert row.speedup(end_to_end).low == pytest.approx(1.5)
    assert row.speedup(of_task("qa")).median == 2.25
    drafting, idle = row.tenant_latency(metrics.tpot)
    assert drafting.median / idle.median == pytest.approx(1.25)


def test_version_1_is_shown_and_plotted(command, tmp_path):
    status, out, _ = command("bench", "--show", VERSION_1, "--plot", "plot.svg")
    assert status == 0
    assert "2.25x (2.00-2.50)" in out
    assert "Speed per user" in (tmp_path / "plot.svg").read_text()


@pytest.fixture
def show(command, tmp_path):
    """Shows a file with a repeat for each (ratio to the baseline, the target's counters)."""

    def run(*repeats):
        results = json.loads(VERSION_1.read_text())
        plain, variant, _ = results["runs"][:3]
        results["runs"] = []
        for repeat, (ratio, counters) in enumerate(repeats):
            ours = copy.deepcopy(plain) | {"arm": "spectre", "kind": "variant", "repeat": repeat}
            ours["target"] = variant["target"] | {"counters": counters}
            ours["metrics"]["decode_tokens_per_s"] *= ratio
            ours["tenants"]["requests"][0]["decode_s"] *= ratio
            results["runs"] += [plain | {"repeat": repeat}, ours]
        (tmp_path / "r.json").write_text(json.dumps(results))
        return command("bench", "--show", "r.json")[1]

    return run


@pytest.mark.parametrize(
    ("ratios", "speedup", "tenants", "legend"),
    [
        ([1.49], "1.49x ?", "1.49x ? / 1.49x ?", "too few repeats"),
        ([1.49, 1.49], "1.49x ?", "1.49x ? / 1.49x ?", "too few repeats"),
        ([1.1, 1.49, 1.9], "1.49x (1.10-1.90) ~", "1.49x ~ / 1.89x ~", "within its noise"),
        ([1.45, 1.49, 1.55], "1.49x (1.45-1.55)  ", "1.49x / 1.55x  ", ""),
        ([0.88, 0.9, 0.91], "0.90x (0.88-0.91)  ", "0.90x / 0.91x  ", ""),
    ],
)
def test_a_ratio_is_marked_unless_its_repeats_tell_it_from_1(
    show, ratios, speedup, tenants, legend
):
    out = show(*((ratio, DRAFTED) for ratio in ratios))
    assert all(text in out for text in (speedup, tenants, legend))
    assert "speculated" not in out


def test_repeats_with_no_speculative_round_are_named_with_the_cause(show):
    plain = {"rounds.plain": 9, "rounds.parallel": 0}
    plain |= {"fallbacks.no_drafter": 2, "fallbacks.drafter_busy": 7}
    out = show((1.49, plain))
    assert "spectre (nothing speculated)" in out
    assert "in 1 of 1 repeats (mostly drafter_busy)" in out
    out = show((1.49, plain), (1.49, DRAFTED), (1.49, plain | {"parse_tokens.kept": 5}))
    assert "spectre (nothing speculated)" not in out
    assert "nothing was speculated in 1 of 3 repeats" in out


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade"), ({"format": "x"}, "not written by"), ({"runs": [1]}, "damaged")],
)
def test_other_files_are_refused(command, tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    status, _, err = command("bench", "--show", "r.json")
    assert status == 2
    assert message in err


def test_a_file_that_is_too_deep_to_read_is_refused(command, tmp_path):
    (tmp_path / "r.json").write_text("[" * 100_000)
    status, _, err = command("bench", "--show", "r.json")
    assert status == 2
    assert "not a result file" in err


def test_a_damaged_speed_counts_as_no_repeat(show):
    assert "too few repeats" in show((1.4, DRAFTED), (1.5, DRAFTED), (-1, DRAFTED))


def test_only_absolute_paths_are_cut():
    kept = ["org/model", "zmq://host:1", "tokens/s", 3]
    assert shareable({"a": kept}) == {"a": kept}
    assert shareable(["/home/my name/model/", "--ca=~/ca.pem"]) == ["model", "--ca=ca.pem"]

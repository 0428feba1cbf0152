"""What a round asks of a GPU, counted on the fake device. `benchmark/counts.py` prints the same.

Bytes are held in passes over the step's logits, which the model has written once.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from srt.shapes import PARAMS, REAL_VOCABULARY, WIDTH

from sglang_spec.srt.releases import version

ROW_BYTES = 4 * REAL_VOCABULARY
GREEDY = PARAMS["greedy"]


@pytest.mark.parametrize(
    ("backend", "params", "options"),
    [
        ("flashinfer", GREEDY, {}),
        ("flashinfer", PARAMS["sampled"], {}),
        ("flashinfer", PARAMS["penalised"] | PARAMS["biased"], {}),
        ("flashinfer", GREEDY | {"regex": "[^#]*"}, {}),
        ("fa3", GREEDY, {"staged": 6, "packs": True}),
        ("flashinfer", GREEDY, {"staged": WIDTH}),
    ],
    ids=["greedy", "sampled", "penalised-and-biased", "grammar", "packed", "staged"],
)
def test_a_round_reads_the_device_once_and_moves_the_accepted_kv(rig, backend, params, options):
    report = rig("rounds:watch", backend, params, **options)
    assert report["tokens"] == [list(range(1, 11))] * 3
    assert report["syncs"][:3] == [(["an event"], [])] * 3  # before its launch, and after
    assert report["moves"][:2] == report["right_moves"][:2]


def test_a_round_without_drafts_is_launched_before_the_last_is_read(rig):
    report = rig("rounds:watch", "fa3", GREEDY, speculates=False)
    assert report["tokens"] == [list(range(1, 11))] * 3
    assert report["syncs"][:8] == [([], ["an event"])] * 8


@pytest.mark.parametrize(
    ("kind", "copies", "operators", "passes"),
    [
        ("greedy", 7, 25, 1.01),
        ("sampled", 7, 34, 7.1),
        ("penalised", 10, 60, 2.6),
        ("biased", 7, 27, 6.2),
    ],
)
def test_a_targets_round_launches_no_more_for_64_requests_than_for_one(
    rig, kind, copies, operators, passes
):
    one, many = (rig("rounds:count", requests, PARAMS[kind]) for requests in (1, 64))
    assert one.syncs == many.syncs == ["an event"]
    assert one.copies == many.copies <= copies
    assert one.operators == many.operators <= operators
    assert 1 <= many.bytes / (64 * WIDTH * ROW_BYTES) <= passes


def test_a_round_without_drafts_pays_for_one_row_of_each_request(rig):
    counts = rig("rounds:count", 64, GREEDY, speculates=False)
    assert counts.operators <= 10
    assert 1 <= counts.bytes / (64 * ROW_BYTES) <= 1.01


def test_accepting_the_widest_drafts_of_many_requests_waits_for_nothing(rig):
    assert rig("rounds:syncs_of_accepting", 64, 16) == []


def test_a_draw_takes_64_bit_logarithms_only_where_a_token_could_win(rig):
    assert 1 <= rig("extras:blocks_with_logarithms", 8) <= 2


def test_a_prefill_is_launched_without_a_wait(rig):
    assert rig("rounds:syncs_of_a_prefill", PARAMS["sampled"]) == []


@pytest.mark.parametrize("sampled", [False, True], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("users", "operators"), [(0, 7), (64, 12)], ids=["alone", "with-users"])
def test_a_draft_step_reads_the_device_once_with_flashinfers_plan(rig, users, operators, sampled):
    (one, _), (many, rows) = (rig("steps:count", n, sampled=sampled, users=users) for n in (1, 64))
    assert one.syncs == many.syncs == ["an event"]
    assert one.copies == many.copies <= 3 + 2 * sampled
    assert max(one.operators, many.operators) <= operators
    assert rows <= many.bytes / ROW_BYTES <= 1.2 * rows


def test_a_masked_draft_step_reads_the_device_once_too(rig):
    assert rig("steps:masked_syncs") == (["an event"], 1 + 4)


def test_a_draft_step_does_not_send_the_slots_of_texts_that_it_has_read(rig):
    short, long = (rig("steps:count", 64, sampled=False, context=n)[0] for n in (100, 2000))
    assert short.sent_bytes == long.sent_bytes > 0


@pytest.mark.parametrize("backend", ["flashinfer", "fa3"])
def test_a_step_of_our_own_costs_the_users_no_wait_and_leaves_them_their_fence(rig, backend):
    assert rig("steps:beside_users", backend) == ([], ["an event"], None)


def test_no_graph_plans_in_memory_that_the_device_reads_later(rig):
    assert rig("steps:pinned_plans") == ([True, True], [False, False])


@pytest.mark.parametrize(("requests", "most_bytes"), [(1, 2.8e9), (64, 14.5e9)])
def test_the_head_drafts_with_two_graphs_and_no_read(rig, requests, most_bytes):
    counts = rig("heads:count", requests, sampled=True)
    assert (counts.syncs, counts.copies) == ([], 4)
    assert counts.operators <= 12
    assert counts.bytes <= most_bytes  # its weights are 2.4e9


def test_the_heads_graphs_draft_what_it_would_without_them(rig):
    (eager, many), (replayed, few) = rig("heads:trees_with_and_without_graphs")
    assert few < many / 10
    assert len(eager) > 100
    np.testing.assert_allclose(replayed, eager, atol=1e-3)


def test_a_round_with_a_head_reads_the_device_once(rig):
    tokens, rounds, trees = rig("heads:rounds_with_a_head")
    assert tokens == [list(range(5, 10)), list(range(9, 14))]
    assert [counts.syncs for counts in rounds[:3]] == [["an event"]] * 3
    assert trees[:2] == [2, 2]
    assert max(counts.operators for counts in rounds) <= 70


def test_no_variant_of_the_kv_move_is_left_to_compile_while_serving(rig):
    at_launch, serving = rig("extras:kv_move_variants")
    assert len(serving) > 10
    assert serving <= at_launch


@pytest.mark.slow
@pytest.mark.skipif(version.release() != "0.5.23", reason="it stands in for that NGRAM's kernels")
def test_the_table_has_a_round_of_ours_beside_one_of_ngram():
    script = Path(__file__).parents[2] / "benchmark" / "counts.py"
    table = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    syncs = dict(re.findall(r"^(\w+), greedy +(\d+)", table.stdout, re.MULTILINE))
    assert syncs == {"Target": "1", "NGRAM": "4", "Drafter": "1"}

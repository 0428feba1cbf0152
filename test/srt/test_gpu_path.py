"""The code that a GPU would run, against our CPU backend. `rig.py` says what is real in it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from srt.shapes import WIDTH

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models

TOLERANCE = 2e-4  # of fp32 logits, whose spread is 4
SIZES = [1, 2, 3, 4, 3, 6]  # graphs hold 1, 2 and 4 requests


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

            def call(name, *args, **kwargs):
                # By name, because only that process may import the rig.
                source = "__import__('pkgutil').resolve_name(name)(*args, **kwargs)"
                scope = {"name": f"srt.{name}", "args": args, "kwargs": kwargs}
                return process.submit(eval, source, scope).result()

            link = f"zmq://{HOST}:{free_port()}"
            call("rig:start", tiny_models.qwen3(folder), str(folder / "cost.json"), link)
            yield call


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize(
    ("backend", "kind"), [("flashinfer", "chains"), ("flashinfer", "trees"), ("fa3", "chains")]
)
def test_a_padded_step_gives_the_cpu_backends_logits(rig, backend, kind, graphs):
    steps = rig("rig:compare_verify", backend, kind, SIZES, graphs=graphs)
    assert all(step["error"] < TOLERANCE for step in steps), steps
    assert [step["graph"] for step in steps] == [graphs and size <= 4 for size in SIZES]
    assert [step["rows"] for step in steps] == [size * WIDTH for size in SIZES]


def test_the_comparison_notices_a_tree_whose_mask_is_ignored(rig):
    (step,) = rig("rig:compare_verify", "fa3", "trees", [4])
    assert step["error"] > 50 * TOLERANCE


def test_prefix_judging_is_an_eager_step_with_the_same_layout(rig):
    steps = rig("rig:compare_verify", "flashinfer", "judging", [2, 3, 4], graphs=True)
    assert all(step["error"] < TOLERANCE and not step["graph"] for step in steps), steps


def test_ragged_chains_take_the_smallest_graph_that_holds_them(rig):
    *steps, beyond = rig("rig:compare_verify", "fa3", "chains", SIZES, graphs=True, ragged=True)
    assert all(step["error"] < TOLERANCE for step in (*steps, beyond)), steps
    for step in steps:
        assert step["graph"]
        assert step["rows"] == min(rows for rows in (8, 16, 32) if rows >= step["real_rows"])
    assert any(step["rows"] < size * WIDTH for step, size in zip(steps, SIZES, strict=False))
    assert (beyond["graph"], beyond["rows"]) == (False, SIZES[-1] * WIDTH)


@pytest.mark.parametrize("backend", ["flashinfer", "fa3"])
@pytest.mark.parametrize(
    ("counts", "joined"),
    [([1, 1, 1], False), ([4, 1, 2], False), ([3, 1, 2], True)],
    ids=["decode", "extend", "with-users"],
)
def test_a_draft_step_gives_the_cpu_backends_logits(rig, backend, counts, joined):
    assert rig("rig:compare_drafts", backend, counts, joined) < TOLERANCE


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}], ids=["greedy", "sampled"]
)
def test_a_round_reads_the_device_once_and_moves_the_accepted_kv(rig, params):
    report = rig("rounds:one_round", params)
    assert report["reads"] == ["tolist"]
    assert report["tokens"] == [[0, 1, 2, 3]] * 3
    assert report["growth"] == [3] * 3
    assert report["moves"] == report["right_moves"]
    assert report["contiguous"]


@pytest.mark.parametrize(
    ("backend", "options", "advice"),
    [
        ("torch_native", {}, "use --attention-backend flashinfer or fa3"),
        ("flashinfer", {"window": 64}, "use --attention-backend fa3 or triton"),
        ("flashinfer", {"ragged": True}, "Unset SGLANG_RAGGED_VERIFY_MODE"),
    ],
)
def test_a_backend_that_cannot_express_a_step_names_one_that_can(rig, backend, options, advice):
    assert advice in rig("rig:refusal", backend, **options)


def test_parse_scores_alike_on_flashinfer(rig):
    ours, theirs = rig("extras:judge_on_both")
    assert len(set(ours)) == 20 + 3 + 5 + 1
    assert theirs == pytest.approx(ours, abs=TOLERANCE)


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

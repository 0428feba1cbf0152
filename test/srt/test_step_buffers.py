"""Adapters and recurrent layers at every width of step. `buffers.py` says what is real here."""

import contextlib

import pytest
from srt import process

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models

pytestmark = pytest.mark.slow
TOLERANCE = 2e-4


@contextlib.contextmanager
def rig_of(model, folder):
    adapter, _ = tiny_models.adapter_for(model, folder / "adapter")
    with process.spawn() as call:
        link = f"zmq://{HOST}:{free_port()}"
        call("buffers:start", model, adapter, str(folder / "cost.json"), link)
        yield call


def test_sglangs_kernels_give_our_logits_and_keep_our_states(tmp_path):
    with rig_of(tiny_models.qwen3_5(tmp_path), tmp_path) as rig:
        for backend in ("csgmv", "triton"):
            steps = rig(
                "buffers:compare", backend, [[1, 1, 1], [2, 1], [3, 1, 4], [8, 5]], graphs=True
            )
            assert all(error < TOLERANCE for error, _ in steps), steps
            assert [rows for _, rows in steps] == [[4 * 1], [2 * 2], [4 * 4], [2 * 8]]


def test_a_drafters_trees_leave_the_graphs_of_its_users_adapters_alone(tmp_path):
    with rig_of(tiny_models.qwen3(tmp_path), tmp_path) as rig:
        passes, captures = rig("buffers:draft", "csgmv", [(3, 2), (2, 4)])
    assert passes["graphs"]
    assert max(passes["drafts"]) < TOLERANCE
    assert captures == 1

"""Adapters and recurrent layers at every width of step. `buffers.py` says what is real here."""

import contextlib
import itertools

import pytest
from srt import process

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models

pytestmark = pytest.mark.slow
TOLERANCE = 2e-4


@contextlib.contextmanager
def rig_of(model, folder, requests=16):
    adapter, _ = tiny_models.adapter_for(model, folder / "adapter")
    with process.spawn() as call:
        link = f"zmq://{HOST}:{free_port()}"
        call("buffers:start", model, adapter, str(folder / "cost.json"), link, requests)
        yield call


def test_sglangs_kernels_give_our_logits_and_keep_our_states(tmp_path):
    with rig_of(tiny_models.qwen3_5(tmp_path), tmp_path) as rig:
        for backend in ("csgmv", "triton"):
            steps = rig(
                "buffers:compare", backend, [[1, 1, 1], [2, 1], [3, 1, 4], [8, 5]], graphs=True
            )
            assert all(error < TOLERANCE for error, _ in steps), steps
            assert [rows for _, rows in steps] == [[4 * 1], [2 * 2], [4 * 4], [2 * 8]]


def test_draft_rows_beside_users_with_adapters_are_right_and_read_once(tmp_path):
    with rig_of(tiny_models.qwen3(tmp_path), tmp_path, requests=64) as rig:
        found = rig("buffers:draft", "csgmv")
        assert max(found["drafts"] + found["users"]) < TOLERANCE
        assert found["graphs"] == [16] * 8
        plain, masked = rig("buffers:masked_draft", "csgmv")
        assert plain["tokens"] == masked["tokens"]
        assert max(masked["drafts"]) > 0.1  # from the model without its adapter
        for backend, users in itertools.product(("csgmv", "triton"), (0, 2)):
            assert rig("buffers:draft_syncs", backend, users) == ["an event"]

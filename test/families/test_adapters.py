"""On our CPU platform, an adapter on any module of a recurrent family works or is refused."""

import pytest

from families.answers import assert_computes_what_transformers_does
from families.servers import SMALL_POOL
from sglang_spec.cli.servers import ServerError
from support import tiny_models
from support.served import Served

pytestmark = pytest.mark.slow
ATTENTION, ENDS = "q_proj k_proj v_proj o_proj", "embed_tokens lm_head"
PARTS = ["q_proj", "k_proj", "v_proj", "up_proj"]  # of fused layers, which SGLang cannot take alone
FAMILIES = {
    # Its `down_proj` is the shared expert's. With `gate_proj`, SGLang would adapt all experts.
    "qwen3_next": (
        [f"{ATTENTION} in_proj_qkvz out_proj down_proj {ENDS}", "q_proj v_proj", "in_proj_qkvz"],
        [*PARTS, "in_proj_ba", "gate_proj", "shared_expert_gate"],
    ),
    "qwen3_5": (
        [f"{tiny_models.PROJECTIONS} out_proj {ENDS}", "q_proj v_proj", "gate_proj"],
        [*PARTS, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"],
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_is_applied_rightly_or_refused_as_it_is_loaded(tmp_path, family):
    model, (fitting, others) = getattr(tiny_models, family)(tmp_path / "model"), FAMILIES[family]
    adapters = {
        name: tiny_models.adapter_for(model, tmp_path / name, name, spread=0.1)
        for name in (*fitting, *others)
    }
    flags = [*SMALL_POOL, "--lora-paths", f"first={adapters[fitting[0]][0]}"]
    with Served(model, flags, log=tmp_path / "log") as server:
        server.wait_ready()
        for name, (path, changes) in adapters.items():
            loading = server.as_admin("/load_lora_adapter", {"lora_name": name, "lora_path": path})
            assert changes
            assert loading.status_code == (200 if name in fitting else 400), (name, loading.text)
            if name in fitting:
                assert_computes_what_transformers_does(server, changes, lora_path=name)
                with pytest.raises(AssertionError):
                    assert_computes_what_transformers_does(server, lora_path=name)
        assert_computes_what_transformers_does(server)


@pytest.mark.parametrize(
    ("modules", "ranks", "cause"),
    [("v_proj", "1", "cannot apply the adapter own"), ("in_proj_qkvz", "2", "use --tp-size 1")],
)
def test_one_that_does_not_fit_stops_the_launch(tmp_path, modules, ranks, cause):
    model = tiny_models.qwen3_next(tmp_path / "model")
    adapter, _ = tiny_models.adapter_for(model, tmp_path / "adapter", modules)
    flags = [*SMALL_POOL, "--lora-paths", f"own={adapter}", "--tp-size", ranks]
    with Served(model, flags, log=tmp_path / "log") as server, pytest.raises(ServerError):
        server.wait_ready()
    assert cause in server.log.read_text()

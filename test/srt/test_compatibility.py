import argparse
import contextlib
import os
import types
from unittest import mock

import pytest
from sglang.srt import runtime_context

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import Options
from sglang_spec.srt.loading.compatibility import adapt_server_args, check_backends
from sglang_spec.srt.target import backends as target_backends

UNSET = ("speculative_num_steps", "speculative_num_draft_tokens", "attention_backend")
UNSET += ("chunked_prefill_size", "max_running_requests", "moe_dense_tp_size")
DEFAULTS = {"dp_size": 1, "attn_dp_size": 1, "dwdp_size": 1, "disaggregation_mode": "null"}
DEFAULTS |= {"moe_a2a_backend": "none", "tokenizer_worker_num": 1}
RESIZES = "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def adapted(role, parse="off", record_path=None, **flags):
    args = argparse.Namespace(**dict.fromkeys(UNSET) | DEFAULTS | flags)
    options = Options(role=role, parse=parse, record_path=record_path)
    adapt_server_args(args, options, on_cpu=False)
    return args


@pytest.mark.parametrize(
    "flags", [{"enable_hierarchical_cache": True}, {"disaggregation_mode": "decode"}]
)
def test_states_are_recorded_only_where_all_kv_is_computed(flags):
    assert adapted("target", record_path="here")
    with pytest.raises(ConfigError, match="cannot go with --spectre-record-path"):
        adapted("target", record_path="here", **flags)


def test_the_kv_pool_is_not_sized_again_after_the_graphs():
    adapted("draft")
    assert os.environ[RESIZES] == "False"
    os.environ[RESIZES] = "1"
    with pytest.raises(ConfigError, match=f"unset {RESIZES}"):
        adapted("draft")


@pytest.mark.parametrize(
    ("name", "value"), [("disaggregation_mode", "decode"), ("attn_dp_size", 2), ("dp_size", 2)]
)
def test_some_layouts_are_for_targets_only(name, value):
    assert getattr(adapted("target", **{name: value}), name) == value
    with pytest.raises(ConfigError, match=f"remove --{name.replace('_', '-')}"):
        adapted("draft", **{name: value})


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_a_zero_is_not_taken_for_an_option_that_was_left_out(threshold):
    with pytest.raises(ConfigError, match="remove --speculative-accept-threshold-acc"):
        adapted("target", speculative_accept_threshold_acc=threshold)


def test_a_prefill_server_is_told_where_the_flags_belong():
    with pytest.raises(ConfigError, match="to the decode server"):
        adapted("target", disaggregation_mode="prefill")


def test_attention_groups_never_sleep():
    assert adapted("target").sleep_on_idle
    assert not adapted("target", attn_dp_size=4).sleep_on_idle


def test_only_ranks_that_cannot_narrow_their_steps_take_fewer_requests_than_stock():
    assert adapted("target").max_running_requests is None
    each = adapted("target", moe_a2a_backend="deepep").max_running_requests
    assert adapted("target", attn_dp_size=4).max_running_requests == 4 * each
    assert adapted("target", attn_dp_size=4, max_running_requests=500).max_running_requests == 500


@pytest.mark.parametrize("blackwell", [False, True])
def test_sglangs_default_backend_is_replaced_only_where_it_could_not_serve(blackwell):
    with runtime_context.override_platform(is_sm100=blackwell):
        assert adapted("target").attention_backend is None
        assert adapted("target", parse="all").attention_backend == "flashinfer"
        assert adapted("draft").attention_backend == ("flashinfer" if blackwell else None)
        assert adapted("draft", attention_backend="triton").attention_backend == "triton"


@pytest.mark.parametrize("flags", [{"attn_dp_size": 2}, {"moe_a2a_backend": "deepep"}])
def test_parse_is_refused_where_ranks_step_together(flags):
    with pytest.raises(ConfigError, match="PARSE cannot go with"):
        adapted("target", parse="all", **flags)


@pytest.mark.parametrize(
    ("role", "parse", "backends", "page_size", "advice"),
    [
        ("target", "off", ("trtllm_mha", "trtllm_mha"), 64, None),
        ("target", "off", ("torch_native", "fa3"), 1, "--attention-backend flashinfer or fa3"),
        ("target", "all", ("flashinfer", "fa3"), 1, None),
        ("target", "all", ("fa3", "fa3"), 1, "PARSE needs"),
        ("draft", "off", ("fa3", "fa3"), 1, None),
        ("draft", "off", ("flashinfer", "flashinfer"), 64, None),
        ("draft", "off", ("flashinfer", "trtllm_mha"), 64, "--page-size 1"),
    ],
)
def test_a_backend_is_refused_from_the_options_alone(
    monkeypatch, role, parse, backends, page_size, advice
):
    resolved = types.SimpleNamespace(page_size=page_size, speculative_attention_mode="prefill")
    monkeypatch.setattr(runtime_context, "attention_backends", lambda: backends)
    monkeypatch.setattr(target_backends, "require_same_results", lambda _verifier: None)
    for name in ("get_schedule", "get_spec"):
        monkeypatch.setattr(runtime_context, name, lambda: resolved)
    with pytest.raises(ConfigError, match=advice) if advice else contextlib.nullcontext():
        check_backends(Options(role=role, parse=parse))

"""A model or an option that cannot be served stops the launch in our words, before any weight."""

import os
from unittest import mock

import pytest
import transformers

from sglang_spec.cli.servers import HOST, Server, ServerError, free_port
from support.served import role
from support.tiny_models import LINEAR_ATTENTION, SHAPE

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


@pytest.mark.parametrize(
    ("family", "config", "name", "cause"),
    [
        ("Qwen3Next", LINEAR_ATTENTION, "draft", "cannot be rolled back after a rejected draft"),
        ("Qwen3", AWQ, "target", "the CPU platform has no kernels for awq quantization"),
        pytest.param(
            "FalconH1", {}, "target", "no kernels for the recurrent layers", marks=pytest.mark.slow
        ),
    ],
    ids=["recurrent-drafter", "quantized", "mamba"],
)
def test_the_cause_is_named(tmp_path, family, config, name, cause):
    kind = getattr(transformers, f"{family}Config")
    kind(**SHAPE | config, architectures=[f"{family}ForCausalLM"]).save_pretrained(tmp_path)
    flags = role(name, f"zmq://{HOST}:{free_port()}")
    with Server(str(tmp_path), flags, log=tmp_path / "log") as server:
        with pytest.raises(ServerError):
            server.wait_ready()
        assert cause in server.log_tail(1)


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu-offload-gb 1",
        "--disaggregation-decode-retraction-backup host_pool --disaggregation-mode decode",
        "--enable-deterministic-inference",
        "--enable-hierarchical-cache",
        "--enable-memory-saver",
        "--enable-return-routed-experts",
        "--offload-group-size 2",
    ],
)
def test_the_cpu_platform_names_an_option_that_needs_a_gpu(tmp_path, flags):
    from sglang.srt.server_args import prepare_server_args

    transformers.Qwen3Config(**SHAPE, architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    refusal = f"remove {flags.split()[0]}, which needs a GPU"
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match=refusal):
        prepare_server_args(["--model-path", str(tmp_path), *flags.split()]).resolve_once()

"""Launches as SGLang resolves them on a GPU. `gpus.py` says what is real in them."""

import functools

import pytest
import transformers
from srt import process

from support.served import role
from support.tiny_models import LINEAR_ATTENTION, SHAPE

LINK = "zmq://127.0.0.1:1"
TARGET, DRAFTER = (" ".join(role(name, LINK)) for name in ("target", "draft"))
PARSE = f"{TARGET} --spectre-parse all"
FOR_NO_ROLE = (
    *("--kv-canary log", "--elastic-ep-backend nixl", "--enable-flexkv", "--enable-mis"),
    *("--enable-unified-cache-external-linker", "--radix-cache-backend other", "--encoder-only"),
    *("--enable-lmcache", "--enable-prefill-cp", "--attn-cp-size 2", "--enable-layernorm-sp"),
    *("--decoupled-spec-role verifier", "--enable-deterministic-inference"),
    *("--disaggregation-decode-enable-offload-kvcache", "--enable-encoder-swa-bounded-replay"),
    *("--enable-int8-mamba-checkpoint", "--enable-mamba-cache-stochastic-rounding"),
    *("--enable-return-indexer-topk", "--rl-on-policy-target fsdp"),
    *("--enable-amd-monokernel", "--enable-nvidia-megakernel"),
)
FP4_BACKENDS = "--prefill-attention-backend flashinfer --decode-attention-backend trtllm_mha"


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    """The model has no weights, so whatever is refused here is refused before any are read."""
    folder = tmp_path_factory.mktemp("model")
    transformers.Qwen3Config(**SHAPE, architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
    with process.spawn() as call:
        call("gpus:start")
        yield functools.partial(call, model=str(folder))


@pytest.mark.parametrize(
    ("gpu", "flags", "backend", "page_size"),
    [
        ("H100", TARGET, "fa3", 1),
        ("H100", DRAFTER, "fa3", 1),
        ("H100", PARSE, "flashinfer", 1),
        ("B200", TARGET, "trtllm_mha", 64),
        ("B200", f"{TARGET} --attention-backend flashinfer", "flashinfer", 1),
        ("B200", DRAFTER, "flashinfer", 1),
        ("B200", PARSE, "flashinfer", 1),
    ],
    ids=lambda value: {TARGET: "target", DRAFTER: "drafter", PARSE: "parse"}.get(value),
)
def test_each_role_starts_with_stocks_overlap_and_requests(gpus, gpu, flags, backend, page_size):
    stock = gpus("gpus:resolve", gpu, flags="")
    assert (stock["device"], stock["overlap"], stock["requests"]) == ("cuda", True, None)
    expected = stock | {"backends": {backend}, "page_size": page_size}
    assert gpus("gpus:resolve", gpu, flags=flags) == expected


@pytest.mark.parametrize(
    ("gpu", "flags", "advice"),
    [
        ("H100", f"{PARSE} --attention-backend fa3", "use --attention-backend flashinfer"),
        ("H100", f"{TARGET} --attention-backend torch_native", "flashinfer or fa3"),
        ("B200", f"{DRAFTER} --attention-backend trtllm_mha", "--attention-backend flashinfer"),
    ],
)
def test_a_backend_that_cannot_serve_is_refused_before_the_weights(gpus, gpu, flags, advice):
    assert advice in gpus("gpus:resolve", gpu, flags=flags)


def test_a_recurrent_target_holds_few_states_unless_asked_and_refuses_parse(gpus, tmp_path):
    config = transformers.Qwen3NextConfig(**SHAPE | LINEAR_ATTENTION)
    config.architectures = ["Qwen3NextForCausalLM"]
    config.save_pretrained(tmp_path)
    launch = functools.partial(gpus, model=str(tmp_path))
    assert launch("gpus:sizes", flags=TARGET) == (48, 8)
    larger = f"{TARGET} --max-running-requests 99 --speculative-num-draft-tokens 32"
    assert launch("gpus:sizes", flags=larger) == (99, 32)
    assert launch("gpus:resolve", "H100", flags=TARGET)["overlap"]
    assert "remove --spectre-parse" in launch("gpus:resolve", "H100", flags=PARSE)
    flag = "--enable-streaming-session"
    assert f"remove {flag}" in launch("gpus:resolve", "H100", flags=f"{TARGET} {flag}")


@pytest.mark.parametrize(
    ("flag", "refused"),
    [
        *((flag, [TARGET, DRAFTER]) for flag in FOR_NO_ROLE),
        ("--sampling-backend ascend", [TARGET]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_cannot_serve_a_role_is_named(gpus, flag, refused):
    for own in refused:
        assert f"remove {flag.split()[0]}, " in gpus("gpus:resolve", "H100", flags=f"{own} {flag}")


@pytest.mark.parametrize(
    ("gpu", "flag", "fine", "wrong", "advice"),
    [
        ("H100", "--enable-return-routed-experts", "", "--chunked-prefill-size 512", "of 2048"),
        ("RTX", "--kv-cache-dtype", "fp8_e4m3", f"nvfp4 {FP4_BACKENDS}", "stale KV"),
    ],
)
def test_a_target_takes_an_option_only_where_a_verify_keeps_its_promise(
    gpus, gpu, flag, fine, wrong, advice
):
    assert gpus("gpus:resolve", gpu, flags=f"{TARGET} {flag} {fine}")["device"] == "cuda"
    assert advice in gpus("gpus:resolve", gpu, flags=f"{TARGET} {flag} {wrong}")
    assert gpus("gpus:resolve", gpu, flags=f"{DRAFTER} {flag} {fine}")["device"] == "cuda"


def test_routed_experts_leave_a_target_only_chains(gpus):
    flags = f"{TARGET} --attention-backend flashinfer"
    assert gpus("gpus:takes_trees", flags=flags)
    assert not gpus("gpus:takes_trees", flags=f"{flags} --enable-return-routed-experts")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--enable-lora", "--spectre-parse all"),
        ("--lora-paths a=b", "--spectre-parse request"),
        ("--enable-mixed-chunk", "--spectre-parse all"),
        ("--return-hidden-states-mode last", "--spectre-parse all"),
        ("--enable-return-hidden-states", "--spectre-dspark-path ."),
        ("--enable-return-routed-experts", "--spectre-parse all"),
        ("--enable-strict-thinking", "--spectre-parse request"),
    ],
)
def test_two_features_that_cannot_go_together_are_both_named(gpus, theirs, ours):
    refusal = gpus("gpus:resolve", "H100", flags=f"{TARGET} {theirs} {ours}")
    assert f"{theirs.split()[0]} cannot go with {ours.split()[0]}: " in refusal


@pytest.mark.parametrize("flags", [TARGET, DRAFTER], ids=["target", "drafter"])
def test_the_second_server_on_a_full_gpu_is_told_what_to_change(gpus, flags):
    refusal = gpus("gpus:share", flags=flags, free_gib=9)
    assert all(
        words in refusal for words in ("71 of the 80", "--base-gpu-id", "--max-total-tokens")
    )
    assert gpus("gpus:share", flags=flags, free_gib=67) is None
    for sized in ("--max-total-tokens 65536", "--mem-fraction-static 0.5"):
        assert gpus("gpus:share", flags=f"{flags} {sized}", free_gib=30) is None


@pytest.mark.parametrize(
    ("error", "own_gib", "is_explained"),
    [
        ("Capture cuda graph failed: CUDA out of memory.", 20, True),
        ("Loaded weights leave no GPU memory for the KV cache", 20, True),
        ("CUDA out of memory.", 76, False),
        ("No such file", 20, False),
    ],
)
def test_a_launch_that_runs_out_of_memory_blames_others_only_if_they_hold_some(
    rig, error, own_gib, is_explained
):
    message = rig("extras:failed_launch", error, own_gib)
    assert "59 of the 80 GiB" in message if is_explained else message == error

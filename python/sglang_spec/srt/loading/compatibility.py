"""Which of SGLang's own options go with ours."""

import argparse
import dataclasses
import itertools

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import (
    ALGORITHM,
    DEFAULT_NUM_STEPS,
    MAX_DRAFT_TOKENS,
    MAX_NUM_STEPS,
    Options,
)
from sglang_spec.srt.cpu.platform import ATTENTION_BACKEND
from sglang_spec.srt.releases.targets import release_of

# Where the full width costs something in rounds that do not use it.
MODEST_DRAFT_TOKENS = 16
# Ranks that exchange tokens cannot narrow their steps, so they would size graphs and logits for
# SGLang's default of thousands of requests, times the full width.
IN_STEP_RUNNING_REQUESTS = 64
# A drafter cannot draft during a chunk of its own users' prefill.
DRAFTER_PREFILL_CHUNK = {True: 128, False: 2048}
# The others read the table a page at a time, and so need positions in page order.
_TOKEN_BACKENDS = {ATTENTION_BACKEND, "flashinfer", "triton", "torch_native"}

_NO_DRAFT_MODEL = "the draft model runs in another server; name that with --spectre-drafters"
_NO_STEP_ALONE = "its groups step together, so none can take a draft step alone"
_NO_RING = "steps with and without drafts take turns, and would keep recurrent state differently"
_NO_RELAXING = "a draft token counts only if it is the target's own token"
_OTHER_CACHE = "another cache would manage the KV that drafts borrow and move"
_BYPASSES = "that front end bypasses the process in which we check requests and serve /spectre"
_UNTRIED = "it needs a GPU, and no test has shown that answers stay the same with drafts"

# SGLang's option: (the values that are fine, the role it is refused for or None for both, why).
_CONFLICTS: dict[str, tuple[tuple[object, ...], str | None, str]] = {
    "pp_size": ((1,), None, "it replaces the scheduler loop that drafts are exchanged in"),
    "dllm_algorithm": ((), None, "diffusion models do not decode token by token"),
    "is_embedding": ((), None, "an embedding server generates no tokens"),
    "enable_hisparse": ((), None, "its KV cannot be addressed token by token"),
    "enable_unified_memory": ((), None, "it moves KV that we hold the addresses of"),
    "skip_tokenizer_init": ((), None, "the two servers' tokenizers must be compared"),
    "disaggregation_mode": (("null",), "draft", "drafts would take KV that transfers wait for"),
    "enable_dp_attention": ((), "draft", _NO_STEP_ALONE),
    "attn_dp_size": ((1,), "draft", _NO_STEP_ALONE),
    "dwdp_size": ((1,), "draft", _NO_STEP_ALONE),
    "dcp_size": ((1,), "draft", "it ties each KV slot to a position, and a tree's slots are not"),
    "enable_two_batch_overlap": ((), None, "SGLang can split only its own batches and EAGLE's"),
    "speculative_draft_model_path": ((), None, _NO_DRAFT_MODEL),
    "speculative_adaptive": ((), None, "--spectre-verify-budget auto already sets draft lengths"),
    "speculative_accept_threshold_single": ((1.0,), None, _NO_RELAXING),
    "speculative_accept_threshold_acc": ((1.0,), None, _NO_RELAXING),
    "speculative_use_rejection_sampling": ((), None, _NO_RELAXING),
    "speculative_eagle_topk": ((1,), None, "the shape of a tree is chosen each round"),
    "speculative_num_steps": ((), "draft", "each target says how far to draft for it"),
    "speculative_num_draft_tokens": ((), "draft", "each target says how far to draft for it"),
    "dp_size": ((1,), "draft", "replicas cannot share a port; run each as its own drafter"),
    "enable_watermark": ((), "target", "its state advances by one token a step"),
    "enable_linear_replayssm": ((), "target", _NO_RING),
    "enable_linear_replayssm_spec": ((), "target", _NO_RING),
    "rl_on_policy_target": ((), None, "it has a sampler of its own"),
    "sampling_backend": (
        ("flashinfer", "pytorch", "intel_xpu"),
        "target",
        "it bypasses our sampler",
    ),
    "kv_canary": (("none",), None, "it takes moved and borrowed KV for corruption"),
    "elastic_ep_backend": (("none",), None, "ranks that come and go cannot share a round's plan"),
    "enable_flexkv": ((), None, _OTHER_CACHE),
    "enable_unified_cache_external_linker": ((), None, _OTHER_CACHE),
    "radix_cache_backend": ((), None, _OTHER_CACHE),
    "enable_lmcache": ((), None, _OTHER_CACHE),
    "enable_mis": ((), None, "it is for scoring, which has no tokens to draft"),
    "encoder_only": ((), None, "an encoder generates no tokens"),
    "decoupled_spec_role": (("null",), None, "it is another way to pair servers"),
    "grpc_mode": ((), None, _BYPASSES),
    "smg_grpc_mode": ((), None, _BYPASSES),
    "use_ray": ((), None, "Ray's actors load no plugins; use --nnodes to span machines"),
    "attn_cp_size": ((1,), None, _UNTRIED),
    "disaggregation_decode_enable_offload_kvcache": ((), None, _UNTRIED),
    "enable_amd_monokernel": ((), None, _UNTRIED),
    "enable_deterministic_inference": ((), None, _UNTRIED),
    "enable_encoder_swa_bounded_replay": ((), None, _UNTRIED),
    "enable_int8_mamba_checkpoint": ((), None, _UNTRIED),
    "enable_layernorm_sp": ((), None, _UNTRIED),
    "enable_mamba_cache_stochastic_rounding": ((), None, _UNTRIED),
    "enable_nvidia_megakernel": ((), None, _UNTRIED),
    "enable_prefill_cp": ((), None, _UNTRIED),
    "enable_return_indexer_topk": ((), None, _UNTRIED),
}

# SGLang's options that a target cannot combine with some of ours: (its, ours, why).
_CLASHES = (
    (("enable_lora", "lora_paths"), ("parse",), "it reads drafts without an adapter"),
    (
        ("enable_mixed_chunk",),
        ("parse",),
        "requests that wait for a draft would decode in prefills",
    ),
    (
        (
            "enable_return_hidden_states",
            "return_hidden_states_mode",
            "enable_return_aux_hidden_states",
        ),
        ("parse", "dspark_path", "record_path"),
        "clients would get the states of other layers, or of only some tokens",
    ),
    (("enable_return_routed_experts",), ("parse",), "judged tokens' experts are not kept"),
    (
        ("enable_strict_thinking",),
        ("parse",),
        "it gives every request a grammar, so none is judged",
    ),
    (
        ("enable_hierarchical_cache", "disaggregation_mode"),
        ("record_path",),
        "KV that is loaded or transferred comes without its hidden states",
    ),
)


def conflicts(release: str | None = None) -> dict[str, tuple[tuple[object, ...], str | None, str]]:
    return _CONFLICTS | {name: ((), None, why) for name, why in release_of(release).refused.items()}


def adapt_server_args(args: argparse.Namespace, options: Options, *, on_cpu: bool) -> Options:
    """Refuses what cannot work, and sets what our role needs."""
    if options.role is None:
        return options
    for name, (fine, role, why) in conflicts().items():
        is_fine = getattr(args, name, None) in (None, *(fine or (False,)))
        if role in (None, options.role) and not is_fine:
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"remove {flag}, which cannot go with this --spectre-role: {why}.")
    _check_environment()
    if args.tokenizer_worker_num > 1 and args.api_key and not release_of().workers_check_keys:
        raise ConfigError(
            "SGLang's tokenizer workers take no --api-key: remove it or --tokenizer-worker-num."
        )
    groups = args.dp_size if getattr(args, "enable_dp_attention", False) else 1
    groups = max(groups, args.attn_dp_size, args.dwdp_size)
    # With DP attention, a group that slept would hold up one that has work.
    args.sleep_on_idle = groups == 1
    if not on_cpu and args.attention_backend is None and _needs_flashinfer(options):
        args.attention_backend = "flashinfer"
    if options.role == "target":
        _refuse_clashes(args, options)
        in_step = groups > 1 or args.moe_a2a_backend not in (None, "none") or args.moe_dense_tp_size
        if in_step and options.parse != "off":
            raise ConfigError("PARSE cannot go with DP attention or an all-to-all MoE backend.")
        if args.disaggregation_mode == "prefill":
            raise ConfigError(
                "A prefill server has no drafts to verify. Give the speculative flags to the "
                "decode server, and this one only --spectre-invariant-sampling."
            )
        if in_step and args.max_running_requests is None and not on_cpu:
            args.max_running_requests = IN_STEP_RUNNING_REQUESTS * groups
        if options.record_path:
            args.disable_cuda_graph = True  # a graph does not return the last hidden states
        options = dataclasses.replace(options, may_narrow=args.speculative_num_draft_tokens is None)
        steps, width = _size_drafts(args, MODEST_DRAFT_TOKENS if in_step else MAX_DRAFT_TOKENS)
        return dataclasses.replace(options, num_steps=steps, num_draft_tokens=width)
    # Any algorithm at all would make SGLang replace the worker that serves the drafter's users.
    args.speculative_algorithm = None
    if args.chunked_prefill_size is None:
        args.chunked_prefill_size = DRAFTER_PREFILL_CHUNK[on_cpu]
    return options


def _check_environment() -> None:
    from sglang.srt.environ import envs

    if envs.SGLANG_RUST_SERVER.get():
        raise ConfigError(f"remove SGLANG_RUST_SERVER: {_BYPASSES}.")
    if (resizes := envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING).get():
        raise ConfigError(
            f"unset {resizes.name}: the KV pool would take the room of our graphs and buffers."
        )
    resizes.set(False)  # or some models turn it on


def _refuse_clashes(args: argparse.Namespace, options: Options) -> None:
    for theirs, ours, why in _CLASHES:
        for name, own in itertools.product(theirs, ours):
            is_given = (value := getattr(args, name, None)) and value != "null"
            if is_given and getattr(options, own) not in (None, "off"):
                flags = f"--{name} cannot go with --spectre-{own}".replace("_", "-")
                raise ConfigError(f"{flags}: {why}.")


def _needs_flashinfer(options: Options) -> bool:
    """Hopper's and Blackwell's default backends take no masks, and Blackwell's has large pages."""
    from sglang.srt.runtime_context import get_platform

    return bool(get_platform().is_sm100) if options.role == "draft" else options.parse != "off"


def check_backends(options: Options) -> None:
    """Call once SGLang has resolved its options, and before it reads a weight."""
    from sglang.srt.runtime_context import attention_backends, get_schedule, get_spec

    from sglang_spec.srt.target.backends import require_same_results, require_verifier

    prefill, decode = attention_backends()
    if options.role == "draft":
        if get_schedule().page_size > 1 and not {prefill, decode} <= _TOKEN_BACKENDS:
            raise ConfigError("A drafter needs --page-size 1, or --attention-backend flashinfer.")
        return
    verifier = decode if get_spec().speculative_attention_mode == "decode" else prefill
    require_verifier(verifier)
    require_same_results(verifier)
    if options.parse != "off" and verifier not in (ATTENTION_BACKEND, "flashinfer"):
        raise ConfigError("PARSE needs masks of any size: use --attention-backend flashinfer.")


def _size_drafts(args: argparse.Namespace, usual_width: int) -> tuple[int, int]:
    steps, width = args.speculative_num_steps, args.speculative_num_draft_tokens
    if width is not None and not 2 <= width <= MAX_DRAFT_TOKENS:
        raise ConfigError(f"--speculative-num-draft-tokens must be from 2 to {MAX_DRAFT_TOKENS}.")
    if steps is None:
        steps = min(DEFAULT_NUM_STEPS, (width or MAX_DRAFT_TOKENS) - 1)
    if not 1 <= steps <= MAX_NUM_STEPS:
        raise ConfigError(f"--speculative-num-steps must be from 1 to {MAX_NUM_STEPS}.")
    if width is None:
        width = max(steps + 1, usual_width)
    if width <= steps:
        raise ConfigError("--speculative-num-draft-tokens must exceed --speculative-num-steps.")
    args.speculative_algorithm = ALGORITHM
    args.speculative_num_steps, args.speculative_num_draft_tokens = steps, width
    args.speculative_eagle_topk = 1
    return steps, width

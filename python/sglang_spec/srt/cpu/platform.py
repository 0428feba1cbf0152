"""The platform class. SGLang is half imported when this loads, so the rest is imported late."""

from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.interface import PlatformCapabilities

from sglang_spec.cpu.native import library
from sglang_spec.srt.cpu import footprint
from sglang_spec.verify.device import is_asynchronous

ATTENTION_BACKEND = "sglang_spec_cpu"
LORA_BACKEND = ATTENTION_BACKEND
# SGLang would take nearly all of RAM, but a CPU is shared, and too slow to fill much of a pool.
KV_POOL_BYTES = 2**28
# SGLang would set aside what a GPU needs for a prefill, which for a long one is more than all RAM.
MEMORY_SHARE = 0.85
MAX_DEFAULT_CONTEXT = 32768
MAX_RUNNING_REQUESTS = 256
# A recurrent state takes 20 MB or more. SGLang wants five for each request, and a verify its own.
RECURRENT_RUNNING_REQUESTS, STATES_PER_REQUEST = 4, 5
# A prefill chunk stops everyone else's decoding, and larger ones are no faster on a CPU.
PREFILL_CHUNK = 512
# SGLang's options that pin memory or call CUDA or Triton, each with the values that do not.
GPU_OPTIONS: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "disaggregation_decode_enable_offload_kvcache": (),
    "disaggregation_decode_host_receive_threshold": (1.0,),
    "disaggregation_decode_retraction_backup": ("cpu_tensor", "none"),
    "enable_deterministic_inference": (),
    "enable_flexkv": (),
    "enable_hierarchical_cache": (),
    "enable_lmcache": (),
    "enable_memory_saver": (),
    "enable_return_indexer_topk": (),
    "enable_return_routed_experts": (),
    "kv_canary": ("none",),
    "offload_group_size": (-1,),
    "rl_on_policy_target": (),
}


class CpuPlatform(CpuSRTPlatform):
    capabilities = PlatformCapabilities()
    _has_model = False

    def apply_server_args_defaults(self, args: Any) -> None:
        from sglang.srt.arg_groups.model_override_base import model_config_of

        from sglang_spec.srt import register
        from sglang_spec.srt.models import is_recurrent

        _refuse_gpu_options(args)
        library()
        model = model_config_of(args._cfg)
        _refuse_missing_kernels(model)
        if args.attention_backend in ("intel_amx", "torch_native"):
            args.attention_backend = ATTENTION_BACKEND if _fits_attention(model) else "torch_native"
        architectures = model.hf_config.architectures or []
        if (args.speculative_algorithm or "").upper() == "STANDALONE":
            draft = _check_standalone(args, model)
            architectures = [*architectures, *(draft.hf_config.architectures or [])]
            args.speculative_draft_attention_backend = "intel_amx"  # see `standalone.py`
        footprint.skip_other_models(architectures)
        if not is_asynchronous("cpu"):  # there is no device to overlap the scheduler with
            args.disable_overlap_schedule = True
        args.disable_hybrid_swa_memory = True
        args.sleep_on_idle = True
        if args.disaggregation_decode_retraction_backup is None:
            args.disaggregation_decode_retraction_backup = "cpu_tensor"
        if args.chunked_prefill_size is None:
            args.chunked_prefill_size = PREFILL_CHUNK
        args.lora_backend, args.enable_lora_overlap_loading = LORA_BACKEND, False
        args.lora_strict_loading = True  # or SGLang 1.0.1 answers without weights that do not fit
        if is_recurrent(model):
            register.require({"cpu"}, "every")
            args.max_running_requests = args.max_running_requests or RECURRENT_RUNNING_REQUESTS
            if args.max_mamba_cache_size is None:
                args.max_mamba_cache_size = STATES_PER_REQUEST * args.max_running_requests
        if args.max_running_requests is None:
            args.max_running_requests = MAX_RUNNING_REQUESTS
        if args.max_total_tokens is None and args.mem_fraction_static is None:
            heads = model.num_hidden_layers * model.get_total_num_kv_heads()
            token_bytes = 2 * heads * model.head_dim * model.dtype.itemsize
            context = args.context_length or min(model.context_len, MAX_DEFAULT_CONTEXT)
            args.max_total_tokens = max(context, min(KV_POOL_BYTES // token_bytes, 2**16))
        if args.mem_fraction_static is None:
            args.mem_fraction_static = MEMORY_SHARE

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from sglang_spec.srt.cpu.pool import CpuKvPool

        return CpuKvPool if kind == "mha" else None

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang.srt.runtime_context import get_spec

        from sglang_spec.srt.cpu import attention, layers, standalone

        attention.register(ATTENTION_BACKEND)
        if get_spec().speculative_algorithm == "STANDALONE":
            standalone.install()
        # The kernels have one tuning, which a draft model must not take from its target.
        layers.adopt(model, tune=not self._has_model)
        self._has_model = True
        footprint.shrink()


def _refuse_gpu_options(args: Any) -> None:
    for name, fine in GPU_OPTIONS.items():
        if (value := getattr(args, name)) is not False and value not in (None, *fine):
            raise SystemExit(f"sglang-spec: remove --{name.replace('_', '-')}, which needs a GPU.")


def _refuse_missing_kernels(model: Any) -> None:
    from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mambaish_config

    if model.quantization:
        raise SystemExit(
            f"sglang-spec: the CPU platform has no kernels for {model.quantization} quantization. "
            "Serve the model's unquantized weights, without --quantization."
        )
    if mambaish_config(model) is not None and hybrid_gdn_config(model) is None:
        raise SystemExit(
            f"sglang-spec: the CPU platform has no kernels for the recurrent layers of "
            f"{model.model_path}. It has those of Qwen3-Next and Qwen3.5."
        )


def _fits_attention(model: Any) -> bool:
    from sglang.srt.configs.model_config import AttentionArch

    return model.attention_arch == AttentionArch.MHA and not model.is_encoder_decoder


def _check_standalone(args: Any, target: Any) -> Any:
    """Returns the draft model's configuration."""
    from sglang.srt.arg_groups.model_override_base import record_of
    from sglang.srt.configs.model_config import ModelConfig

    from sglang_spec.srt.models import is_recurrent

    if args.speculative_draft_model_quantization:
        raise SystemExit(
            "sglang-spec: remove --speculative-draft-model-quantization. "
            "The CPU platform drafts from 8-bit weights of its own."
        )
    source = args.speculative_draft_model_path, args.speculative_draft_model_revision
    draft = ModelConfig.from_server_args(record_of(args._cfg), *source)
    _refuse_missing_kernels(draft)
    if args.attention_backend != ATTENTION_BACKEND or not _fits_attention(draft):
        raise SystemExit(
            "sglang-spec: STANDALONE needs the CPU platform's own attention. "
            "Use two decoders without MLA, and no --attention-backend."
        )
    if is_recurrent(draft):
        raise SystemExit(
            f"sglang-spec: {draft.model_path} cannot draft: it has recurrent layers, whose state "
            "cannot be rolled back after a rejected draft."
        )
    loaded = ModelConfig.from_server_args(record_of(args._cfg), *source, is_draft_model=True)
    if loaded.hf_config.architectures != draft.hf_config.architectures:
        raise SystemExit(
            f"sglang-spec: {draft.model_path} cannot draft: SGLang would load it as "
            f"{loaded.hf_config.architectures[0]}, a head that STANDALONE cannot run."
        )
    if is_recurrent(target) and (args.speculative_eagle_topk or 1) > 1:
        raise SystemExit(
            "sglang-spec: on the CPU platform, recurrent layers verify only chains. "
            "Use --speculative-eagle-topk 1."
        )
    return draft


def ignore_pinning() -> None:
    """For LoRA and for recurrent states SGLang pins tensors unasked, which needs a GPU's driver."""
    tensor_class: Any = torch.Tensor
    tensor_class.pin_memory = lambda tensor, *_device: tensor


def tracks_states(_original: Any) -> bool:
    return True


def is_active() -> bool:
    from sglang.srt.platforms import current_platform

    return isinstance(current_platform, CpuPlatform)


def describe_hardware() -> str:
    """Everything about this process's hardware that the time of a step depends on."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"
    return f"{name}, {library().name} kernels" if is_active() else name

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

    def apply_server_args_defaults(self, args: Any) -> None:
        from sglang.srt.arg_groups.model_override_base import model_config_of
        from sglang.srt.configs.model_config import AttentionArch

        from sglang_spec.srt import register
        from sglang_spec.srt.models import is_recurrent

        _refuse_gpu_options(args)
        library()
        model = model_config_of(args._cfg)
        _refuse_missing_kernels(model)
        footprint.skip_other_models(model.hf_config.architectures or [])
        if args.attention_backend in ("intel_amx", "torch_native"):
            ours = model.attention_arch == AttentionArch.MHA and not model.is_encoder_decoder
            args.attention_backend = ATTENTION_BACKEND if ours else "torch_native"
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
        from sglang_spec.srt.cpu import attention, layers

        attention.register(ATTENTION_BACKEND)
        layers.adopt(model)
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

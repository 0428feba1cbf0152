"""The CPU platform's patches. `srt/patches/` gives the reason for each."""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from sglang.srt.runtime_context import get_parallel

from sglang_spec.cpu import machine
from sglang_spec.srt.cpu.layers import stored_layout
from sglang_spec.srt.cpu.platform import ignore_pinning
from sglang_spec.srt.swap import swapped

Original = Callable[..., Any]


def set_threads(_original: Original, **_kwargs: Any) -> None:
    parallel = get_parallel()
    ranks = max(1, parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, machine.usable_cores() // ranks))


def skip(_original: Original, *_args: Any, **_kwargs: Any) -> bool:
    return False


def without_nccl(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"use_pynccl": False, "use_custom_allreduce": False})


def send_without_cuda(original: Original, sender: Any, *args: Any, **kwargs: Any) -> None:
    original(sender, *args, **kwargs)
    sender.supports_host_tensor_indices = False


def free_memory(_original: Original) -> int:
    return machine.free_memory()


def last_slots(_original: Original, *args: Any) -> Any:
    return get_last_loc_torch(*args)


def build_without_cuda(original: Original, *args: Any, **kwargs: Any) -> Any:
    with swapped(torch.cuda, current_device=torch.cpu.current_device):
        return original(*args, **kwargs)


def without_accelerator(original: Original, *args: Any) -> Any:
    with swapped(torch, get_device_module=lambda *_device: torch.cpu):
        return original(*args)


def with_delta_rule(original: Original, runner: Any, full_attn_backend: Any) -> Any:
    if (config := hybrid_gdn_config(runner.model_config)) is None:
        return original(runner, full_attn_backend)
    from sglang_spec.srt.cpu import recurrent

    ignore_pinning()
    recurrent.adopt(runner.model)
    linear = recurrent.CpuDeltaRule(runner)
    return recurrent.CpuHybridAttention(full_attn_backend, linear, config.full_attention_layer_ids)


def with_stored_layout(original: Original, owner: Any, *args: Any, **kwargs: Any) -> Any:
    get_model = getattr(owner, "get_model", None) or owner._get_model
    with stored_layout(get_model()):
        return original(owner, *args, **kwargs)

"""In a process of its own: launches, as far as they get before a weight is read, on a mocked GPU.

Only what torch and `nvidia-smi` say of the device is made up. SGLang takes its CUDA platform.
"""

import functools
import os
import sys
import types
from unittest import mock

import torch

from sglang_spec.srt.cpu import stand_in

GIB = 2**30
GPUS = {"H100": ((9, 0), 80 * GIB), "B200": ((10, 0), 179 * GIB), "RTX": ((12, 0), 96 * GIB)}
_gpu = types.SimpleNamespace(name="H100")


def _properties(*_device):
    (major, minor), size = GPUS[_gpu.name]
    facts = {"multi_processor_count": 132, "is_integrated": False, "name": f"NVIDIA {_gpu.name}"}
    return types.SimpleNamespace(major=major, minor=minor, total_memory=size, **facts)


def start():
    global common
    for name in [name for name in os.environ if name.startswith("SGLANG_")]:
        del os.environ[name]  # our CPU platform may have set it in the tests' own process
    torch.accelerator.is_available = torch.cuda.is_available = lambda: True
    torch.cuda.device_count, torch.cuda.current_device = lambda: 2, lambda: 0
    torch.cuda.get_device_properties, torch.cuda.empty_cache = _properties, lambda: None
    torch.cuda.get_device_capability = lambda *_: GPUS[_gpu.name][0]
    torch.cuda.get_device_name = lambda *_: _properties().name
    torch.cuda.mem_get_info = lambda *_: (0, GPUS[_gpu.name][1])
    sys.meta_path.insert(0, stand_in._Finder())  # for `sgl_kernel`, which needs a driver
    sys.modules["sgl_kernel.scalar_type"] = None
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils import is_cuda

    common = sys.modules[is_cuda.__module__]  # which has SGLang's probes of the device
    common.get_nvgpu_memory_capacity = lambda: GPUS[_gpu.name][1] / 2**20
    load_plugins()


def _publish(gpu, model, flags):
    from sglang.srt import runtime_context
    from sglang.srt.server_args import prepare_server_args

    _gpu.name = gpu
    for probe in vars(common).values():
        if isinstance(probe, functools._lru_cache_wrapper):
            probe.cache_clear()
    args = prepare_server_args(["--model-path", model, "--log-level", "error", *flags.split()])
    # The HTTP server and its patches take seconds to import, and decide nothing here.
    with (
        mock.patch("sglang_spec.srt.register.require"),
        mock.patch("sglang_spec.srt.http.routes", create=True),
    ):
        runtime_context.publish(args, role="tokenizer")
    return runtime_context


def resolve(gpu, model, flags):
    """What the server would run with, or why it would stop."""
    try:
        context = _publish(gpu, model, flags)
    except SystemExit as refusal:
        return str(refusal)
    schedule = context.get_schedule()
    return {
        "device": context.get_device().device,
        "backends": set(context.attention_backends()),
        "page_size": schedule.page_size,
        "overlap": not schedule.disable_overlap_schedule,
        "requests": schedule.max_running_requests,
    }


def sizes(model, flags):
    """The running requests, and the most rows that each has in a step."""
    context = _publish("H100", model, flags)
    return (
        context.get_schedule().max_running_requests,
        context.get_spec().speculative_num_draft_tokens,
    )


def takes_trees(model, flags):
    from sglang_spec.srt.target import backends

    context = _publish("H100", model, flags)
    lacking = dict.fromkeys(("lora_manager", "sliding_window_size", "use_mla_backend"))
    runner = mock.Mock(prefill_attention_backend_str=context.attention_backends()[0], **lacking)
    with mock.patch.object(backends, "is_recurrent", return_value=False):
        return backends.abilities_of(runner).trees


def share(model, flags, free_gib):
    """What a scheduler would stop with, before its weights, on an H100 that has so much free."""
    from sglang_spec.config.declare import ConfigError
    from sglang_spec.srt import memory

    _publish("H100", model, flags)
    try:
        memory.require_room(lambda **_: free_gib, device="cuda", is_draft_worker=False)
    except ConfigError as refusal:
        return str(refusal)

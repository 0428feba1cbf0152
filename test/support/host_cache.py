"""A plugin that lets SGLang's HiCache run on a CPU, with `--hicache-io-backend direct`.

It stands in for pinning memory and for the kernel that copies KV. All else is SGLang's own.
"""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_PINS = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
_POOL = "sglang.srt.mem_cache.pool_host.mha.MHATokenToKVPoolHost.__init__"


def _copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _with_copy(original, *args, **kwargs):
    from sglang.srt.mem_cache.pool_host import mha

    mha.transfer_kv_direct = _copy
    return original(*args, **kwargs)


def load():
    from sglang_spec.srt.cpu.platform import GPU_OPTIONS

    GPU_OPTIONS.pop("enable_hierarchical_cache", None)
    HookRegistry.register(_PINS, lambda *_args, **_kwargs: None, HookType.AROUND)
    HookRegistry.register(_POOL, _with_copy, HookType.AROUND)

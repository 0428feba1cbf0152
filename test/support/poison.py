"""A plugin that fills each KV slot with NaN as it is handed out.

A slot that is read before it is written then spoils the answer every time, and not by chance.
"""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_ALLOCATORS = {
    "token.TokenToKVPoolAllocator": ("alloc",),
    "paged.PagedTokenToKVPoolAllocator": ("alloc", "alloc_extend", "alloc_decode"),
}


def _poisoned(original, allocator, *args, **kwargs):
    slots, pool = original(allocator, *args, **kwargs), allocator.get_kvcache()
    if slots is not None:
        pool.k_buffer[0][slots] = pool.v_buffer[0][slots] = float("nan")
    return slots


def load():
    for allocator, methods in _ALLOCATORS.items():
        for method in methods:
            path = f"sglang.srt.mem_cache.allocator.{allocator}.{method}"
            HookRegistry.register(path, _poisoned, HookType.AROUND)

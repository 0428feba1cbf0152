"""The drafter's patches. `srt/patches/` gives the reason for each."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_server_args

from sglang_spec.protocol.messages import MAX_NODES
from sglang_spec.srt.options import options_of
from sglang_spec.srt.releases.current import ROW_WIDTH

Original = Callable[..., Any]


def add_draft_rows(original: Original, pool: Any, size: int, **kwargs: Any) -> None:
    """The table gets a row for each draft request, after those that SGLang hands out."""
    rows = options_of(get_server_args()).max_batch_size
    original(pool, size + rows, **kwargs | {ROW_WIDTH: kwargs[ROW_WIDTH] + MAX_NODES})
    vars(pool).update({"size": size, "_alloc_size": size + 1, ROW_WIDTH: kwargs[ROW_WIDTH]})
    pool.clear()


def forward(original: Original, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    service = getattr(runner, "spectre", None)
    if service is None or batch.sampling_info is None:  # no user's batch lacks that
        return original(runner, batch, *args, **kwargs)
    return service.forward(batch, lambda joined: original(runner, joined, *args, **kwargs))


def flush_cache(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    scheduler.spectre.flush()
    return original(scheduler, *args, **kwargs)


def token_info(original: Original, observer: Any, *args: Any) -> Any:
    """Draft KV counts as free, which it is: it goes as soon as a user's request needs it."""
    stats = original(observer, *args)
    held = getattr(observer.token_to_kv_pool_allocator, "held_by_drafts", 0)
    used = stats.full_num_used - held
    return dataclasses.replace(
        stats,
        full_num_used=used,
        full_token_usage=used / stats.full_capacity,
        full_available_size=stats.full_available_size + held,
    )

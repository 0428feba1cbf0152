"""The drafter's patches. `srt/patches/` gives the reason for each."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from sglang_spec.policy.drafter.steps import LANES

Original = Callable[..., Any]


def add_lanes(original: Original, pool: Any, size: int, *args: Any, **kwargs: Any) -> None:
    """The table gets rows for drafts, after those that SGLang hands out."""
    original(pool, size + LANES, *args, **kwargs)
    vars(pool).update({"size": size, "_alloc_size": size + 1})
    pool.clear()


def forward(original: Original, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    service = getattr(runner, "spectre", None)
    if service is None or batch.sampling_info is None:  # no user's batch lacks that
        return original(runner, batch, *args, **kwargs)
    return service.forward(batch, lambda joined: original(runner, joined, *args, **kwargs))


def on_idle(original: Original, scheduler: Any) -> None:
    if scheduler.spectre.is_between_steps:
        os.sched_yield()  # a user's request may be in the HTTP process, waiting for this core
    else:
        original(scheduler)


def flush_cache(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    scheduler.spectre.flush()
    return original(scheduler, *args, **kwargs)


def change_adapters(original: Original, scheduler: Any, request: Any) -> Any:
    with scheduler.spectre.changing_adapters():
        return original(scheduler, request)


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

"""The KV slots that drafts have borrowed from the server's pool."""

from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils.common import ceil_align

from sglang_spec.protocol.arrays import Array

# Borrowing reads the device, so it is done in bulk, and this many slots are kept for the next pass.
BORROWED_AT_ONCE, MOST_SPARE = 1024, 8192


class Slots:
    """Borrows whole pages, counts references by slot, and returns pages that have fallen idle."""

    def __init__(self, tree_cache: Any, size: int, share: float) -> None:
        self._cache, self._allocator = tree_cache, tree_cache.token_to_kv_pool_allocator
        self._page: int = self._allocator.page_size
        self.limit = int(size * share) // self._page * self._page
        self._allocator.held_by_drafts = 0  # there for the scheduler's accounts to read
        self._references = np.zeros((size // self._page + 2) * self._page, np.int32)
        self._spare = np.zeros(0, np.int64)  # unused slots of borrowed pages
        self.reserved = 0  # slots that the server's own requests may yet ask for

    @property
    def held(self) -> int:
        return int(self._allocator.held_by_drafts)

    @property
    def used(self) -> int:
        return self.held - len(self._spare)

    def unreserved(self) -> int:
        """Below 0, drafts hold what the server's own requests may need."""
        return int(self._allocator.available_size() + self._cache.evictable_size() - self.reserved)

    def available(self) -> int:
        more = min(self.limit - self.held, self.unreserved())
        return max(0, more) // self._page * self._page + len(self._spare)

    def take(self, count: int) -> Array:
        """`count` must be available."""
        if count > len(self._spare):
            wanted = min(self.available(), count + BORROWED_AT_ONCE) - len(self._spare)
            evict_from_tree_cache(self._cache, missing := ceil_align(wanted, self._page))
            self._spare = np.append(self._spare, self._allocator.alloc(missing).cpu().numpy())
            self._allocator.held_by_drafts += missing
        taken, self._spare = self._spare[:count], self._spare[count:]
        self._references[taken] = 1
        return taken

    def share(self, slots: Array) -> None:
        np.add.at(self._references, slots, 1)

    def release(self, parts: list[Array]) -> None:
        """Empties `parts`."""
        if parts:
            slots, counts = np.unique(np.concatenate(parts), return_counts=True)
            parts.clear()
            self._references[slots] -= counts
            self._spare = np.append(self._spare, slots[self._references[slots] == 0])
            if len(self._spare) > MOST_SPARE:
                self.give_back()

    def give_back(self) -> None:
        busy = self._references.reshape(-1, self._page)[self._spare // self._page].any(1)
        if len(idle := self._spare[~busy]):
            self._spare = self._spare[busy]
            self._allocator.held_by_drafts -= len(idle)
            self._allocator.free(torch.from_numpy(np.sort(idle)).to(self._allocator.device))

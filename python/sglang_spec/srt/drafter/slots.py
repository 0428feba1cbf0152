"""The KV slots that drafts have borrowed from the server's pool."""

from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils.common import ceil_align

from sglang_spec.protocol.slots import Slots

# Borrowing reads the device, so it is done in bulk, and this many slots are kept for later steps.
BORROWED_AT_ONCE, MOST_SPARE = 1024, 8192


class BorrowedSlots:
    """Borrows whole pages, and returns those that have fallen idle."""

    def __init__(self, tree_cache: Any, slots: Slots, limit: int) -> None:
        self._cache, self._allocator = tree_cache, tree_cache.token_to_kv_pool_allocator
        self._page: int = self._allocator.page_size
        self._slots, self.limit = slots, limit
        self._allocator.held_by_drafts = 0  # there for the scheduler's accounts to read
        self.reserved = 0  # slots that the server's own requests may yet ask for

    @property
    def held(self) -> int:
        return int(self._allocator.held_by_drafts)

    @property
    def used(self) -> int:
        return self.held - self._slots.spare

    def unreserved(self) -> int:
        """Below 0, drafts hold what the server's own requests may need."""
        return int(self._allocator.available_size() + self._cache.evictable_size() - self.reserved)

    def available(self) -> int:
        more = min(self.limit - self.held, self.unreserved())
        return max(0, more) // self._page * self._page + self._slots.spare

    def is_at_ease(self) -> bool:
        """Drafts have room to grow, and not too much."""
        return 0 < self._slots.spare <= MOST_SPARE

    def borrow(self, count: int) -> None:
        """Sees to it that so many are spare. They must be available."""
        if count > self._slots.spare:
            wanted = min(self.available(), count + BORROWED_AT_ONCE) - self._slots.spare
            evict_from_tree_cache(self._cache, missing := ceil_align(wanted, self._page))
            self._slots.add_spare(self._allocator.alloc(missing).cpu().long().numpy())
            self._allocator.held_by_drafts += missing

    def give_back(self, *, only_excess: bool = False) -> None:
        if self._slots.spare <= MOST_SPARE * only_excess:
            return
        spare = self._slots.remove_spare()
        busy = self._slots.holders.reshape(-1, self._page)[spare // self._page].any(1)
        self._slots.add_spare(spare[busy])
        if len(idle := spare[~busy]):
            self._allocator.held_by_drafts -= len(idle)
            self._allocator.free(torch.from_numpy(np.sort(idle)).to(self._allocator.device))

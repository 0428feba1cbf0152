"""The KV slots that a drafter's requests hold, and those that are spare.

Requests that begin alike share slots, so each slot counts its holders. The spare ones form a list.
Slot 0, which SGLang gives to no request, heads that list and counts its length.
"""

from typing import Annotated

import numpy as np

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, array_of, compiled, inner, record

NO_SLOT = 0
SLOT = record(holders="i4", next="i4")
SlotTable = Annotated[Array, array_of(SLOT)]


class Slots:
    def __init__(self, size: int) -> None:
        self.table = np.zeros(size, SLOT)
        self.holders = self.table["holders"]

    @property
    def spare(self) -> int:
        return int(self.holders[NO_SLOT])

    def add_spare(self, slots: Array) -> None:
        _add_spare(self.table, slots)

    def remove_spare(self) -> Array:
        return _remove_spare(self.table)


@inner
def take(table: Array) -> int:
    slot: int = table[NO_SLOT].next
    assert slot != NO_SLOT
    table[NO_SLOT].next, table[slot].holders = table[slot].next, 1
    table[NO_SLOT].holders -= 1
    return slot


@inner
def release(table: Array, slot: int) -> None:
    if slot != NO_SLOT:
        table[slot].holders -= 1
        if table[slot].holders == 0:
            table[slot].next, table[NO_SLOT].next = table[NO_SLOT].next, slot
            table[NO_SLOT].holders += 1


@compiled
def _add_spare(table: SlotTable, slots: Ints) -> None:
    for slot in slots[::-1]:
        table[slot].holders = 1
        release(table, slot)


@compiled
def _remove_spare(table: SlotTable) -> Array:
    slots = np.empty(table[NO_SLOT].holders, np.int64)
    for place in range(len(slots)):
        slots[place] = take(table)
        table[slots[place]].holders = 0
    return slots

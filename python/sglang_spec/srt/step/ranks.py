"""Tensor parallelism: one rank talks to the network and reads the clock, and tells the others."""

from typing import TypeVar

from sglang.srt.distributed.communication_op import attn_cp_tp_broadcast_pyobj
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import broadcast_pyobj

T = TypeVar("T")


class Ranks:
    """The ranks that serve the same requests. With DP attention, each group has its own leader.

    `whole` joins those groups, for work that has them all in one forward pass.
    """

    def __init__(self, *, whole: bool = False) -> None:
        parallel = get_parallel()
        self._group = parallel.tp_group
        self._is_part = parallel.attn_dp_enabled and not whole
        in_part = parallel.attn_tp_rank + parallel.attn_cp_rank
        self.is_leader: bool = (in_part if self._is_part else self._group.rank_in_group) == 0

    def share(self, value: T) -> T:
        """The leader's value, on every rank."""
        group, box = self._group, [value]
        if self._is_part:
            box = attn_cp_tp_broadcast_pyobj(box)
        elif group.world_size > 1:
            box = broadcast_pyobj(box, group.rank, group.cpu_group, src=group.ranks[0])
        return box[0]

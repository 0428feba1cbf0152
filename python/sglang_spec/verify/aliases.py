"""On a drafter with another tokenizer: its candidates under the ids that their targets give them.

A target's noise belongs to its own token ids and positions. With those, the drafter tends to draw
what the target will draw, wherever the two split the text alike.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_spec.policy.drafter.passes import DraftPass
from sglang_spec.protocol.arrays import Array
from sglang_spec.translation.pairs import UNWANTED, Alignment, TokenMaps
from sglang_spec.verify.device import send, upload
from sglang_spec.verify.noise import ID_BITS


class Aliases(NamedTuple):
    table: Tensor  # [vocabularies, the drafter's tokens]
    numbers: Tensor  # [rows, 1], of their vocabularies

    @classmethod
    def of(
        cls, alignment: Alignment, owners: Array, sizes: Array, device: torch.device | str
    ) -> list["Aliases"]:
        """For steps of these `sizes`. `owners` has the request of each of their rows."""
        [numbers] = upload((alignment.numbers[owners, None],), device)
        table = _on_device(alignment.maps, device)
        return [cls(table, part) for part in numbers.split_with_sizes(sizes.tolist())]

    def attach(self, scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Puts each token above the bits that noise reads, and its alias in those.

        scores, tokens: [rows, n], the likeliest first. Those that the target lacks go last.
        """
        aliases = self.table[self.numbers, tokens]
        scores, order = scores.masked_fill(aliases == UNWANTED, -torch.inf).sort(descending=True)
        return scores, (tokens << ID_BITS | aliases.clamp(min=0)).gather(1, order)

    @staticmethod
    def detach(tokens: Tensor) -> Tensor:
        return tokens >> ID_BITS


@functools.lru_cache(1)
def _on_device(maps: TokenMaps, device: torch.device | str) -> Tensor:
    return send(maps.first, device)


def shifts(alignment: Alignment, plan: DraftPass, owners: Array, rows: Array) -> Array:
    """A row of a later step has that of its nearest ancestor in the first: its token is unknown."""
    ancestors = plan.seen[owners, rows, plan.earlier : plan.earlier + plan.widths[0]]
    found: Array = alignment.shifts[owners, -1 - ancestors[:, ::-1].argmax(1)]
    return found

"""The attention mask that FlashInfer and SGLang's Triton kernels take."""

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, array_of, compiled
from sglang_spec.verify.device import upload


def flat_mask(contexts: Array, seen: Tensor) -> Tensor:
    """Each request's [rows, context + rows], flat and joined.

    seen: [requests, rows, window], for the last `window` of those keys. A row sees all before
    them. If a request has fewer keys than that, `seen` must be true where there is none.
    """
    _, rows, window = seen.shape
    lengths = (contexts + rows).repeat(rows)
    ends = lengths.cumsum()
    # The mask grows with the contexts, but its zeros do not, so it is made on the device.
    first, last, back = upload((ends - lengths, ends, np.arange(-window, 0)), seen.device)
    mask = torch.ones(int(ends[-1]), dtype=torch.bool, device=seen.device)
    return mask.index_put_(
        (torch.maximum(last[:, None] + back, first[:, None]),), seen.flatten(0, 1)
    )


@compiled
def packed_mask(
    lengths: Ints, seen: Annotated[Array, array_of(np.bool_, 3)]
) -> tuple[Array, Array]:
    """The same as FlashInfer's kernel reads it: in bits, and each request from a new byte.

    `lengths` count the rows too. Requests beyond those of `seen` pad a graph, and see everything.
    Also returns where each request begins: in those bytes, in the rows, and in the keys.
    """
    width, starts = seen.shape[1], np.zeros((3, len(lengths) + 1), np.int32)
    starts[0, 1:] = ((lengths * width + 7) // 8).cumsum()
    starts[1], starts[2, 1:] = np.arange(len(lengths) + 1) * width, lengths.cumsum()
    mask = np.full(starts[0, -1], 255, np.uint8)
    for request, row, key in np.ndindex(seen.shape):
        if not seen[request, row, key]:
            bit = (row + 1) * lengths[request] - width + key
            mask[starts[0, request] + bit // 8] &= 255 - (1 << bit % 8)
    return mask, starts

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
def bit_mask(
    lengths: Ints, counts: Ints, seen: Annotated[Array, array_of(np.bool_, 3)]
) -> tuple[Array, Array]:
    """The same as FlashInfer's kernel reads it: in bits, and each request from a new byte.

    `lengths` are of the keys, with a whole window, and `counts` of the rows. Requests beyond those
    of `seen` pad a graph, and see everything. Also returns where each request begins: in those
    bytes, in the rows, and in the keys.
    """
    window, starts = seen.shape[2], np.zeros((3, len(lengths) + 1), np.int32)
    starts[0, 1:] = ((lengths * counts + 7) // 8).cumsum()
    starts[1, 1:], starts[2, 1:] = counts.cumsum(), lengths.cumsum()
    mask = np.full(starts[0, -1], 255, np.uint8)
    for request in range(len(seen)):
        for row, key in np.ndindex(counts[request], window):
            if not seen[request, row, key]:
                bit = (row + 1) * lengths[request] - window + key
                mask[starts[0, request] + bit // 8] &= 255 - (1 << bit % 8)
    return mask, starts

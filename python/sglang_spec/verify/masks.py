"""The attention mask that FlashInfer and SGLang's Triton kernels take."""

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array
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

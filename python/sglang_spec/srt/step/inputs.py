"""A step with masks, in the form that SGLang's model runner and attention backends read."""

from typing import Any

import numpy as np
import torch
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

from sglang_spec.protocol.arrays import Array
from sglang_spec.verify.masks import flat_mask


class VerifyInput(NgramVerifyInput):
    def __init__(
        self,
        tokens: Tensor,
        positions: Tensor,
        contexts: Array,
        counts: Array,
        seen: Tensor,
        *,
        masked: bool,
    ) -> None:
        """The rows stand one request after the other. See `flat_mask` for `seen`.

        `masked` is for a backend that reads SGLang's custom mask; ours reads `seen` itself.
        """
        mask = flat_mask(contexts, seen) if masked else tokens.new_empty(0, dtype=torch.bool)
        super().__init__(tokens, mask, positions, draft_token_num=int(np.max(counts)))
        self.counts, self.seen = counts, seen


def no_rows(width: int, device: str) -> Any:
    """For a rank that has no request, in a step in which others verify."""
    mask = torch.ones(0, dtype=torch.bool, device=device)
    return NgramVerifyInput(custom_mask=mask, draft_token_num=width)

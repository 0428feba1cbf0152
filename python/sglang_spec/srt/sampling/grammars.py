"""Lets a grammar end an answer before `min_new_tokens`, if it allows nothing else."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sglang_spec.verify.device import is_asynchronous


def keep_a_token(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A row of the logits [rows, vocabulary] with no token left gets all that its mask allows."""
    original(*args, **kwargs)
    logits: Any = kwargs.get("logits", next(filter(torch.is_tensor, args), None))
    is_empty = logits.amax(1, keepdim=True) == -torch.inf
    if is_asynchronous(logits.device) or is_empty.any():  # a GPU must not be waited for
        logits.masked_fill_(is_empty, 0)
        original(*args, **kwargs)


def mask_thinking(
    original: Callable[..., None], logits: torch.Tensor, vocab_mask: torch.Tensor
) -> None:
    import xgrammar

    on_cpu = functools.partial(xgrammar.apply_token_bitmask_inplace, backend="cpu")
    keep_a_token(on_cpu if logits.is_cpu else original, logits, vocab_mask)

"""Keeps each of FlashInfer's attention plans whole until the device has it.

A graph's plan is written into one pinned buffer, which the device reads only as it begins the step.
A host that is a step ahead has by then written the next plan there. With other lengths in it, the
kernel runs for minutes and then ends the server. A copy from unpinned memory is taken at once, and
a plan is too small for that to wait.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend


def after_capture(original: Callable[..., None], graphs: Any, *args: Any, **kwargs: Any) -> None:
    original(graphs, *args, **kwargs)
    unpin(graphs.attn_backend)


def unpin(owner: Any) -> None:
    """The plans of a backend and of its parts."""
    if (pinned := getattr(owner, "_pin_memory_int_workspace_buffer", None)) is not None:
        owner._pin_memory_int_workspace_buffer = torch.empty(
            pinned.shape, dtype=pinned.dtype, device="cpu"
        )
    elif isinstance(owner, AttentionBackend):
        unpin(vars(owner))
    elif isinstance(owner, dict | list):
        for part in owner.values() if isinstance(owner, dict) else owner:
            unpin(part)

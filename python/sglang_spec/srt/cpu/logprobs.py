"""Lists equally likely tokens, such as those that a grammar forbids, by their ids."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _StableTopk(TorchFunctionMode):
    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_topk if func is torch.Tensor.topk else func)(*args, **kwargs or {})


def _topk(logprobs: torch.Tensor, k: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """logprobs: [rows, vocabulary]."""
    # One more shows a tie for the last place too.
    values, tokens = logprobs.topk(min(k + 1, logprobs.shape[dim]), dim)
    for row in (values[:, 1:] == values[:, :-1]).any(1).nonzero()[:, 0]:
        order = logprobs[row].argsort(descending=True, stable=True)
        tokens[row] = order[: tokens.shape[1]]
    return values[:, :k], tokens[:, :k]


def break_ties(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _StableTopk():
        return original(*args, **kwargs)

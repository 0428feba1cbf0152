"""Muon's idea at a price that a CPU can pay.

Muon makes all singular values of a matrix's update equal. That takes longer than the rest of a
small step, and `torch.optim.Muon` does it in bfloat16, which most CPUs only emulate. Here just the
largest few are cut down to the next, using one step of a power iteration that runs on from the
update before.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
RANK_SHARE = 1 / 12  # of a matrix's shorter side


class Levelled(torch.optim.Optimizer):
    """A group's `lr` is the spectral norm of each update."""

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(weight, group["lr"])

    def _update(self, weight: Tensor, rate: float) -> None:
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:
            rank = max(1, int(RANK_SHARE * min(weight.shape)))
            start = torch.randn(weight.shape[1], rank, generator=torch.Generator().manual_seed(0))
            state.update(momentum=torch.zeros_like(weight), right=start.to(weight.device))
        update = gradient.lerp_(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        if (size := update.norm()) == 0:  # as behind a layer that starts at zero
            return
        left = torch.linalg.qr(update.div_(size) @ state["right"]).Q
        scaled = update.T @ left
        squares, turn = torch.linalg.eigh(scaled.T @ scaled)
        values = squares.clamp(min=1e-7).sqrt()
        left, right = left @ turn, scaled @ (turn / values)
        state["right"] = right
        update.addmm_(left * (values[0] - values), right.T)
        weight.addcdiv_(update, values[0], value=-rate)

"""The training loop. Under torchrun each process takes its own batches."""

import abc
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

WARM_UP, COOL_DOWN = 0.04, 0.5  # shares of the steps in which the rate rises, and falls


@dataclasses.dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int  # answers in a step, for each process
    learning_rate: float
    seed: int

    def rate(self, step: int) -> float:
        done = (step + 0.5) / self.steps
        return self.learning_rate * min(1.0, done / WARM_UP, (1 - done) / COOL_DOWN)

    def answer_at(self, turn: int, count: int) -> int:
        """Each pass over the `count` answers has an order of its own."""
        epoch, place = divmod(turn, count)
        chance = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        return int(torch.randperm(count, generator=chance)[place])


def has_bfloat16(device: torch.device) -> bool:
    """Other CPUs emulate it, far slower than float32."""
    return device.type != "cpu" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def trained_weights(objective: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}


def rank_and_count() -> tuple[int, int]:
    """Of this process, among those that train together."""
    joined = distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)


class Loop(abc.ABC):
    """A step's batch depends only on its number, so a resumed run goes on as if never stopped."""

    def __init__(
        self, objective: nn.Module, optimizers: list[Optimizer], schedule: Schedule
    ) -> None:
        """Calling `objective` gives the loss. Each group of weights has a `factor` on the rate."""
        self.schedule, self._optimizers = schedule, optimizers
        self._trained = trained_weights(objective)
        self._moments = {
            weight: optimizer.state[weight]
            for optimizer in optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }
        self._device = next(iter(self._trained.values())).device
        self._rank, self._ranks = rank_and_count()
        self._loss: Callable[..., torch.Tensor] = objective
        if distributed.is_initialized():
            self._loss = DistributedDataParallel(objective, broadcast_buffers=False)
        self.step, self.loss = 0, 0.0

    @abc.abstractmethod
    def _batch(self) -> tuple[Any, ...]:
        """The objective's arguments for this step."""

    def _turns(self) -> range:
        """Which answers this process takes in this step, counted over all passes."""
        first = (self.step * self._ranks + self._rank) * self.schedule.batch_size
        return range(first, first + self.schedule.batch_size)

    def run(self, state: Path, save_every_s: float) -> None:
        """Keeps the file `state` up to date."""
        saved_at = time.monotonic()
        while self.step < self.schedule.steps:
            self.take_step()
            due = time.monotonic() - saved_at >= save_every_s or self.step == self.schedule.steps
            if due and self._rank == 0:
                self._save(state)
                saved_at = time.monotonic()

    def take_step(self) -> None:
        with torch.autocast(self._device.type, torch.bfloat16, has_bfloat16(self._device)):
            loss = self._loss(*self._batch())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0, error_if_nonfinite=True)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["factor"] * self.schedule.rate(self.step)
            optimizer.step()
            optimizer.zero_grad()
        self.loss += (loss.item() - self.loss) * (0.05 if self.loss else 1)
        self.step += 1

    def _save(self, path: Path) -> None:
        tensors = {name: weight.detach() for name, weight in self._trained.items()}
        for name, weight in self._trained.items():
            tensors |= {f"{name}:{k}": v.contiguous() for k, v in self._moments[weight].items()}
        save_file(tensors, path.with_suffix(".partial"), {"step": str(self.step)})
        os.replace(path.with_suffix(".partial"), path)

    @torch.no_grad()
    def restore(self, path: Path) -> bool:
        if not path.exists():
            return False
        with safe_open(path, "pt") as file:
            self.step = int(file.metadata()["step"])
        for key, value in load_file(path, str(self._device)).items():
            name, _, moment = key.partition(":")
            if moment:
                self._moments[self._trained[name]][moment] = value.clone()
            else:
                self._trained[name].copy_(value)
        return True

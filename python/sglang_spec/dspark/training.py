"""The training loop. Under torchrun each process takes its own batches."""

import dataclasses
import os
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.objective import Objective
from sglang_spec.dspark.optimizer import Levelled
from sglang_spec.dspark.start import hold_constant

WARM_UP, COOL_DOWN = 0.04, 0.5  # shares of the steps in which the rate rises, and falls
COLD = 0.6  # share of the steps in which the loss moves from cross-entropy to the paper's
MATRIX_RATE = 15.0  # from Adam's step for one weight to the norm of a whole matrix's
TABLE_RATE = 5.0  # a row of the Markov head is seldom used, and so must learn faster


@dataclasses.dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int  # answers in a step, for each process
    anchors: int  # blocks drawn from each
    learning_rate: float
    seed: int

    def rate(self, step: int) -> float:
        done = (step + 0.5) / self.steps
        return self.learning_rate * min(1.0, done / WARM_UP, (1 - done) / COOL_DOWN)

    def warmth(self, step: int) -> float:
        return min(1.0, max(0.0, 2 * (1 - step / (COLD * self.steps))))


def _optimizers(weights: dict[str, nn.Parameter], objective: Objective) -> list[Optimizer]:
    """The backbone's matrices have one of their own. Each weight has a factor on the rate."""
    # What a layer adds to the embedding must not drown it, since only that tells the anchor.
    embedding = objective.head.embed_tokens.weight[objective.head.vocabulary]
    stream = min(1.0, 2 * float(embedding.float().square().mean().sqrt()))
    matrices, others = [], []
    for name, weight in weights.items():
        factor = stream if "o_proj" in name or "down_proj" in name else 1.0
        if name.endswith(("_proj.weight", "fc.weight")):
            matrices.append({"params": [weight], "factor": MATRIX_RATE * factor})
        else:
            others.append({"params": [weight], "factor": TABLE_RATE if "_w1" in name else factor})
    return [Levelled(matrices), AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True)]


def _has_bfloat16(device: torch.device) -> bool:
    """Other CPUs emulate it, far slower than float32."""
    return device.type != "cpu" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Trainer:
    """A step's batch depends only on its number, so a resumed run goes on as if never stopped."""

    def __init__(self, objective: Objective, files: Sequence[Path], schedule: Schedule) -> None:
        self._objective, self._files, self._schedule = objective, files, schedule
        self._device = objective.scale.device
        self._trained = {n: p for n, p in objective.named_parameters() if p.requires_grad}
        self._optimizers = _optimizers(self._trained, objective)
        self._rank, self._ranks = 0, 1
        self._loss: Callable[..., torch.Tensor] = objective
        if distributed.is_initialized():
            self._rank, self._ranks = distributed.get_rank(), distributed.get_world_size()
            self._loss = DistributedDataParallel(objective, broadcast_buffers=False)
        self.step, self.loss = 0, 0.0

    def run(self, state: Path, save_every_s: float) -> None:
        """Keeps the file `state` up to date."""
        saved_at = time.monotonic()
        while self.step < self._schedule.steps:
            self._take_step()
            due = time.monotonic() - saved_at >= save_every_s or self.step == self._schedule.steps
            if due and self._rank == 0:
                self._save(state)
                saved_at = time.monotonic()

    def _take_step(self) -> None:
        schedule = self._schedule
        with torch.autocast(self._device.type, torch.bfloat16, _has_bfloat16(self._device)):
            loss = self._loss(*self._batch(), schedule.warmth(self.step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0, error_if_nonfinite=True)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["factor"] * schedule.rate(self.step)
            optimizer.step()
            optimizer.zero_grad()
        hold_constant(self._objective.head)
        self.loss += (loss.item() - self.loss) * (0.05 if self.loss else 1)
        self.step += 1

    def _batch(self) -> tuple[list[Sample], torch.Tensor]:
        schedule, count = self._schedule, len(self._files)
        first = (self.step * self._ranks + self._rank) * schedule.batch_size
        samples, anchors = [], []
        for turn in range(first, first + schedule.batch_size):
            epoch, place = divmod(turn, count)
            order = torch.randperm(
                count, generator=torch.Generator().manual_seed(schedule.seed + epoch)
            )
            sample = Sample.load(self._files[int(order[place])], self._device)
            # Evenly spread, since neighbouring blocks would teach much the same.
            start, chance = int(sample.prompt_length), random.Random(f"{schedule.seed} {turn}")
            stride = (len(sample.features) - start) / schedule.anchors
            anchors.append(
                [start + int((i + chance.random()) * stride) for i in range(schedule.anchors)]
            )
            samples.append(sample)
        return samples, torch.tensor(anchors, device=self._device)

    def _state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        (state,) = (
            optimizer.state[weight]
            for optimizer in self._optimizers
            if any(weight is own for group in optimizer.param_groups for own in group["params"])
        )
        return state  # type: ignore[no-any-return]

    def _save(self, path: Path) -> None:
        tensors = {name: weight.detach() for name, weight in self._trained.items()}
        for name, weight in self._trained.items():
            tensors |= {f"{name}:{k}": v.contiguous() for k, v in self._state(weight).items()}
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
                self._state(self._trained[name])[moment] = value.clone()
            else:
                self._trained[name].copy_(value)
        return True

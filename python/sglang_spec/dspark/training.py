"""How a head is trained: its optimizers and its batches."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.optim import AdamW, Optimizer

from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.objective import Objective
from sglang_spec.dspark.optimizer import Levelled
from sglang_spec.dspark.start import hold_constant
from sglang_spec.training.loop import Loop, Schedule, trained_weights

COLD = 0.6  # share of the steps in which the loss moves from cross-entropy to the paper's
MATRIX_RATE = 15.0  # from Adam's step for one weight to the norm of a whole matrix's
TABLE_RATE = 5.0  # a row of the Markov head is seldom used, and so must learn faster


def warmth(step: int, steps: int) -> float:
    return min(1.0, max(0.0, 2 * (1 - step / (COLD * steps))))


def _optimizers(objective: Objective) -> list[Optimizer]:
    """The backbone's matrices have one of their own. Each weight has a factor on the rate."""
    # What a layer adds to the embedding must not drown it, since only that tells the anchor.
    embedding = objective.head.embed_tokens.weight[objective.head.vocabulary]
    stream = min(1.0, 2 * float(embedding.float().square().mean().sqrt()))
    matrices, others = [], []
    for name, weight in trained_weights(objective).items():
        factor = stream if "o_proj" in name or "down_proj" in name else 1.0
        if name.endswith(("_proj.weight", "fc.weight")):
            matrices.append({"params": [weight], "factor": MATRIX_RATE * factor})
        else:
            others.append({"params": [weight], "factor": TABLE_RATE if "_w1" in name else factor})
    return [Levelled(matrices), AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True)]


class Trainer(Loop):
    def __init__(
        self, objective: Objective, files: Sequence[Path], schedule: Schedule, anchors: int
    ) -> None:
        """`anchors` is the number of blocks that are drawn from an answer in a step."""
        super().__init__(objective, _optimizers(objective), schedule)
        self._head, self._files, self._anchors = objective.head, files, anchors

    def take_step(self) -> None:
        super().take_step()
        hold_constant(self._head)

    def _batch(self) -> tuple[list[Sample], torch.Tensor, float]:
        schedule, files = self.schedule, self._files
        samples, anchors = [], []
        for turn in self._turns():
            sample = Sample.load(files[schedule.answer_at(turn, len(files))], self._device)
            # Evenly spread, since neighbouring blocks would teach much the same.
            start, chance = int(sample.prompt_length), random.Random(f"{schedule.seed} {turn}")
            stride = (len(sample.features) - start) / self._anchors
            anchors.append(
                [start + int((i + chance.random()) * stride) for i in range(self._anchors)]
            )
            samples.append(sample)
        places = torch.tensor(anchors, device=self._device)
        return samples, places, warmth(self.step, schedule.steps)

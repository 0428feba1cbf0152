"""How a head does on answers that it was not trained on, and the calibration of its confidence."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.objective import Objective

BINS = 10
_BLOCKS_AT_ONCE = 64
Weights = tuple[tuple[float, float, float], ...]


def evidence(confidence: Tensor, top: Tensor) -> Tensor:
    """What a calibration weighs, [..., 3]. `top` is the draft's probability of its first choice."""
    return torch.stack([confidence, top.logit(1e-4), torch.ones_like(top)], -1)


@dataclasses.dataclass
class Rounds:
    """The rounds of greedy decoding with whole blocks, replayed from recorded answers."""

    evidence: Tensor  # [rounds, block_size, 3]
    accepted: Tensor  # [rounds, block_size]: this token and all before it

    def accept_length(self, drafts: int | None = None) -> float:
        return 1 + float(self.accepted[:, :drafts].sum(1).mean())

    def by_position(self) -> list[float]:
        """The chance of each token, given that those before it were accepted."""
        counts = self.accepted.sum(0)
        reached = F.pad(counts[:-1], (1, 0), value=len(self.accepted))
        return (counts / reached.clamp(min=1)).tolist()

    def survival(self, weights: Weights) -> Tensor:
        return (self.evidence * torch.tensor(weights)).sum(-1).sigmoid().cumprod(1)

    def reliability(self, weights: Weights) -> list[tuple[float, float, int]]:
        """For each tenth of predicted survival: the mean prediction, the truth, and the count."""
        return _reliability(self.survival(weights).flatten(), self.accepted.flatten())

    def calibration_error(self, weights: Weights) -> float:
        """Each position's expected calibration error, averaged, so that none offsets another."""
        tables = list(map(_reliability, self.survival(weights).T, self.accepted.T))
        gaps = sum(abs(told - true) * count for table in tables for told, true, count in table)
        return gaps / self.accepted.numel()


def _reliability(told: Tensor, true: Tensor) -> list[tuple[float, float, int]]:
    bins = (told * BINS).long().clamp(max=BINS - 1)
    groups = [bins == index for index in bins.unique()]
    return [(float(told[g].mean()), float(true[g].mean()), int(g.sum())) for g in groups]


@torch.no_grad()
def replay(objective: Objective, files: Sequence[Path]) -> Rounds:
    """While drafts are right they follow the true tokens, so one pass tells every round."""
    device, clues, results = objective.scale.device, [], []
    for file in files:
        sample = Sample.load(file, device)
        anchors = torch.arange(int(sample.prompt_length), len(sample.features), device=device)
        seen, right = [], []
        for part in anchors.split(_BLOCKS_AT_ONCE):
            guess = objective.predict([sample], part[None])
            top = guess.logits[0].softmax(-1).max(-1)
            seen.append(evidence(guess.confidence[0], top.values))
            right.append(((top.indices == guess.labels[0]) & guess.real[0]).cumprod(1))
        accepted, visited = torch.cat(right).cpu(), [0]
        while (following := visited[-1] + 1 + int(accepted[visited[-1]].sum())) < len(accepted):
            visited.append(following)
        clues.append(torch.cat(seen).cpu()[visited])
        results.append(accepted[visited].float())
    return Rounds(torch.cat(clues), torch.cat(results))


def uncalibrated(block_size: int, *, has_confidence: bool = True) -> Weights:
    return ((1.0, 0.0, 0.0) if has_confidence else (0.0, 1.0, 0.0),) * block_size


def calibrate(rounds: Rounds) -> Weights:
    """Fits each position in turn, from the left, so that the running product is right."""
    before, fitted = torch.ones(len(rounds.accepted)), []
    weights = torch.tensor(uncalibrated(1)[0])
    for clues, accepted in zip(rounds.evidence.unbind(1), rounds.accepted.T, strict=True):
        weights = _fit(clues, accepted, before, weights)
        before = before * (clues @ weights).sigmoid()
        fitted.append((float(weights[0]), float(weights[1]), float(weights[2])))
    return tuple(fitted)


def _fit(clues: Tensor, accepted: Tensor, before: Tensor, prior: Tensor) -> Tensor:
    """Few rounds reach a late position, so its weights are drawn toward those of the one before."""
    weights = prior.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        survival = (before * (clues @ weights).sigmoid()).clamp(1e-6, 1 - 1e-6)
        total = F.binary_cross_entropy(survival, accepted, reduction="sum")
        total = (total + (weights - prior).square().sum()) / len(accepted)
        total.backward()
        return total

    optimizer.step(loss)
    return weights.detach()

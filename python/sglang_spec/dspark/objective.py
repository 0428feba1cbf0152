"""Runs a head over recorded answers, and scores it with the paper's loss."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.model import Head

CROSS_ENTROPY, DISTANCE, CONFIDENCE = 0.1, 0.9, 1.0
DECAY = 4.0  # position k weighs exp(-k / DECAY)


@dataclasses.dataclass
class Prediction:
    """Each is [texts, blocks, block_size, ...]."""

    logits: Tensor
    confidence: Tensor  # a logit
    labels: Tensor  # the head's numbers for the target's tokens
    places: Tensor  # where the target's states that chose them stand
    real: Tensor  # false beyond the end of an answer


class Objective(nn.Module):
    """`scale` evens out the features, a few of which are thousands of times the others."""

    scale: Tensor

    def __init__(self, head: Head, scale: Tensor) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("scale", scale)

    def weights(self) -> dict[str, Tensor]:
        """The state of a head that reads the features as they come."""
        return self.head.state_dict() | {"fc.weight": self.head.fc.weight.detach() * self.scale}

    def predict(self, samples: Sequence[Sample], anchors: Tensor) -> Prediction:
        """anchors: [texts, blocks], positions. Each token follows the true one before it."""
        head, device = self.head, anchors.device
        # No block sees what stands at or after its text's last anchor.
        lengths = anchors.amax(1).tolist()
        features = torch.cat([s.features[:n] for s, n in zip(samples, lengths, strict=True)])
        positions = torch.cat([torch.arange(n, device=device) for n in lengths])
        entries = head.context(features * self.scale, positions)
        context = pad_sequence(list(entries.split(lengths)), batch_first=True)
        tokens = pad_sequence([sample.tokens for sample in samples], batch_first=True)
        hidden = head.blocks(tokens.gather(1, anchors), anchors, context, anchors)
        ends = torch.tensor([len(sample.features) for sample in samples], device=device)
        places = anchors[..., None] + torch.arange(head.config.block_size, device=device)
        real = places < ends[:, None, None]
        places = places * real
        numbers, texts = head.numbers[tokens], torch.arange(len(ends), device=device)[:, None, None]
        logits, confidence = head.follow(hidden, head.lm_head(hidden), numbers[texts, places])
        return Prediction(
            logits.float(), confidence.float(), numbers[texts, places + 1], places, real
        )

    def forward(self, samples: Sequence[Sample], anchors: Tensor, warmth: float) -> Tensor:
        """`warmth` is the share of the distance term that cross-entropy stands in for.

        The L1 distance has next to no gradient while a head gives the right token no chance.
        """
        guess = self.predict(samples, anchors)
        with torch.no_grad():
            target = torch.stack([*map(self._target, samples, guess.places)])
        known = guess.labels < len(self.head.vocabulary)
        log_probs = guess.logits.log_softmax(-1)
        surprise = -log_probs.gather(-1, (guess.labels * known)[..., None])[..., 0]
        distance = (log_probs.exp() - target).abs().sum(-1)
        overlap = (1 - distance.detach() / 2).clamp(0, 1) * known
        if warmth:
            distance = distance.lerp(-(log_probs * target).sum(-1), warmth)
        doubt = F.binary_cross_entropy_with_logits(guess.confidence, overlap, reduction="none")
        loss = (CROSS_ENTROPY * surprise + DISTANCE * distance) * known + CONFIDENCE * doubt
        decay = torch.arange(loss.shape[-1], device=loss.device).div(-DECAY).exp()
        weight = guess.real * decay
        return (loss * weight).sum() / weight.sum()

    def _target(self, sample: Sample, places: Tensor) -> Tensor:
        """The target's distributions over the head's vocabulary. Blocks share many of them."""
        distinct, inverse = places.unique(return_inverse=True)
        logits: Tensor = self.head.lm_head(sample.final[distinct].float())
        return logits.float().softmax(-1)[inverse]

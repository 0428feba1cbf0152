"""A trained head at work: it keeps its context by the target's KV slots, and drafts trees."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sglang_spec.cpu import ops
from sglang_spec.dspark.config import HeadConfig, Notes
from sglang_spec.dspark.evaluation import evidence, uncalibrated
from sglang_spec.dspark.model import Head
from sglang_spec.policy.drafter.passes import CANDIDATES
from sglang_spec.protocol.arrays import Array, best_of_each
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.messages import Sampling
from sglang_spec.verify import candidates
from sglang_spec.verify.candidates import Draws
from sglang_spec.verify.device import upload

WINDOW = 4096  # the head reads so many of a text's last tokens; published ones saw no more
_GATHERED = 8 * WINDOW  # bounds the copy of their contexts that a batch needs
PATHS = 3  # of one request, that the Markov head goes on from at each position


class Text(NamedTuple):
    row: int  # of the table of KV slots
    cached: int  # tokens that have their context; the anchor follows them
    anchor: int
    sampling: Sampling | None


def bytes_per_slot(config: HeadConfig) -> int:
    """What `Drafting.reserve` takes for each."""
    values = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    return values * torch.bfloat16.itemsize + torch.int64.itemsize


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = ops.Weight(layer.weight.detach().to(torch.bfloat16, copy=True))
        self._bias = None if layer.bias is None else layer.bias.detach().bfloat16()
        self._weight.pack()

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x.bfloat16(), self._weight, self._bias, fp32=True)


class Drafting:
    def __init__(self, head: Head, notes: Notes, device: str) -> None:
        """Takes `head` over."""
        self.config, self._head = head.config, head.to(device)
        has_confidence = self.config.enable_confidence_head
        weights = notes.calibration or uncalibrated(
            self.config.block_size, has_confidence=has_confidence
        )
        self._calibration = torch.tensor(weights, device=device)
        self._device = torch.device(device)
        self._dtype = torch.float32 if device == "cpu" else torch.bfloat16
        for module in list(head.modules()):
            for name, child in module.named_children():
                if (
                    device == "cpu"
                    and isinstance(child, nn.Linear)
                    and ops.Weight.fits(child.weight)
                ):
                    setattr(module, name, _PackedLinear(child))
                elif isinstance(child, nn.Linear | nn.RMSNorm):
                    child.to(self._dtype)
        self._context = self._last_turn = torch.empty(0)

    def reserve(self, slots: int) -> None:
        config = self.config
        shape = (slots, config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim)
        self._context = torch.zeros(shape, dtype=torch.bfloat16, device=self._device)
        self._last_turn = torch.zeros(slots, dtype=torch.int64, device=self._device)

    @torch.inference_mode()
    def read(self, slots: Tensor, positions: Tensor, features: Tensor) -> None:
        """slots, positions: [tokens]; features: [tokens, layers * hidden]

        Of the tokens that name one slot, the last counts. The others go to slot 0, which is spare.
        """
        turns = torch.arange(len(slots), device=slots.device)
        self._last_turn.scatter_reduce_(0, slots, turns, "amax", include_self=False)
        entries = self._head.context(features.to(self._dtype), positions)
        self._context[slots * (self._last_turn[slots] == turns)] = entries.nan_to_num().bfloat16()

    @torch.inference_mode()
    def draft(self, table: Tensor, texts: Sequence[Text], depth: int, floor: float) -> Forest:
        """Goes on from a token only while the chance of reaching it is at least `floor`."""
        group = _GATHERED // min(WINDOW, max(text.cached for text in texts))
        parts = (texts[first : first + group] for first in range(0, len(texts), group))
        hidden = torch.cat([self._blocks(table, part) for part in parts])[:, :depth]
        logits, forest = self._head.lm_head(hidden), Forest.empty()
        lengths, tokens = np.array([(text.cached + 1, text.anchor) for text in texts]).T
        # The paths that go on: at first, each text itself.
        owners, nodes, survivals = (
            np.arange(len(texts)),
            np.full(len(texts), -1),
            np.ones(len(texts)),
        )
        for level in range(hidden.shape[1]):
            draws = _draws([texts[owner] for owner in owners], level, self._device)
            tokens, confidences = self._guess(hidden, logits, level, owners, tokens, draws)
            owners, nodes = owners.repeat(CANDIDATES), nodes.repeat(CANDIDATES)
            survivals, first = survivals.repeat(CANDIDATES) * confidences, len(forest)
            positions = lengths[owners] + level
            forest = forest.extended(Forest(owners, nodes, tokens, confidences, positions))
            order, rank = best_of_each(owners, survivals)
            best = order[(rank < PATHS) & (survivals[order] >= floor)]
            owners, nodes, tokens, survivals = (
                owners[best],
                first + best,
                tokens[best],
                survivals[best],
            )
            if not len(best):
                break
        return forest

    def _blocks(self, table: Tensor, texts: Sequence[Text]) -> Tensor:
        facts = torch.tensor([text[:3] for text in texts], device=self._device)
        rows, cached, anchors = facts.T[..., None]
        width = min(WINDOW, max(text.cached for text in texts))
        seen = cached.clamp(max=width)
        columns = cached - seen + torch.arange(width, device=self._device)
        context = self._context[table[rows, columns.minimum(cached - 1)]].to(self._dtype)
        return self._head.blocks(anchors, cached, context, seen)[:, 0]

    def _guess(
        self,
        hidden: Tensor,
        logits: Tensor,
        level: int,
        owners: Array,
        previous: Array,
        draws: Draws | None,
    ) -> tuple[Array, Array]:
        """The candidates after each path's `previous` token, one path after the other."""
        head, (whose, tokens) = self._head, upload((owners, previous), self._device)
        own = hidden[whose, level], logits[whose, level]
        logits, confidence = head.follow(*own, head.numbers[tokens])
        clues = evidence(confidence.float(), logits.float().softmax(1).amax(1))
        chances = (clues @ self._calibration[level]).sigmoid()[:, None]
        tokens, odds = candidates.propose(logits.float(), draws, head.vocabulary)
        # The first choice gets that chance, and the others their shares of half the rest.
        shares = odds[:, 1:] / odds[:, 1:].sum(1, keepdim=True).clamp(min=1e-6)
        confidences = torch.cat((chances, (1 - chances) / 2 * shares), 1)
        if draws:  # the calibration is of greedy decoding; with noise, the odds tell more
            confidences = torch.where(draws.settings[:, :1] > 0, odds, confidences)
        both = torch.stack((tokens, confidences.nan_to_num())).flatten(1).cpu().numpy()
        return both[0].astype(np.int64), both[1]


def _draws(texts: Sequence[Text], level: int, device: torch.device) -> Draws | None:
    if not any(text.sampling for text in texts):
        return None
    settings = [msgspec.structs.astuple(t.sampling) if t.sampling else (0,) * 5 for t in texts]
    seeds, others = np.array([s[0] for s in settings]), np.array([s[1:] for s in settings], float)
    positions = np.array([text.cached + level + 1 for text in texts])
    return Draws.of(seeds, positions, others, device)[0]

"""A trained head at work: it keeps its context by the target's KV slots, and drafts trees."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sglang_spec.cpu import ops
from sglang_spec.dspark.config import Notes
from sglang_spec.dspark.evaluation import evidence, uncalibrated
from sglang_spec.dspark.model import Head
from sglang_spec.protocol.guesses import Candidates, Node
from sglang_spec.protocol.messages import Sampling
from sglang_spec.verify import candidates

WINDOW = 4096  # the head reads so many of a text's last tokens; published ones saw no more
_GATHERED = 8 * WINDOW  # bounds the copy of their contexts that a batch needs
PATHS = 3  # of one request, that the Markov head goes on from at each position


class Text(NamedTuple):
    row: int  # of the table of KV slots
    cached: int  # tokens that have their context; the anchor follows them
    anchor: int
    sampling: Sampling | None


class _Path(NamedTuple):
    survival: float
    owner: int
    token: int
    node: Node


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
        self._context = torch.empty(0)

    def reserve(self, slots: int) -> None:
        config = self.config
        shape = (slots, config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim)
        self._context = torch.zeros(shape, dtype=torch.bfloat16, device=self._device)

    @torch.inference_mode()
    def read(self, slots: Tensor, positions: Tensor, features: Tensor) -> None:
        """slots, positions: [tokens]; features: [tokens, layers * hidden]"""
        entries = self._head.context(features.to(self._dtype), positions)
        self._context[slots] = entries.nan_to_num().bfloat16()

    @torch.inference_mode()
    def draft(self, table: Tensor, texts: Sequence[Text], depth: int, floor: float) -> list[Node]:
        """Goes on from a token only while the chance of reaching it is at least `floor`."""
        group = _GATHERED // min(WINDOW, max(text.cached for text in texts))
        parts = (texts[first : first + group] for first in range(0, len(texts), group))
        hidden = torch.cat([self._blocks(table, part) for part in parts])[:, :depth]
        logits = self._head.lm_head(hidden)
        roots = [Node() for _ in texts]
        paths = [_Path(1.0, i, text.anchor, roots[i]) for i, text in enumerate(texts)]
        for level in range(hidden.shape[1]):
            guesses = self._guess(hidden[:, level], logits[:, level], level, paths, texts)
            options: list[list[_Path]] = [[] for _ in texts]
            for path, guess in zip(paths, guesses, strict=True):
                path.node.candidates = guess
                options[path.owner] += [
                    _Path(path.survival * p, path.owner, token, path.node.child(token))
                    for token, p in guess
                    if path.survival * p >= floor
                ]
            paths = [p for own in options for p in heapq.nlargest(PATHS, own, key=lambda p: p[0])]
            if not paths:
                break
        return roots

    def _blocks(self, table: Tensor, texts: Sequence[Text]) -> Tensor:
        facts = torch.tensor([text[:3] for text in texts], device=self._device)
        rows, cached, anchors = facts.T[..., None]
        width = min(WINDOW, max(text.cached for text in texts))
        seen = cached.clamp(max=width)
        columns = cached - seen + torch.arange(width, device=self._device)
        context = self._context[table[rows, columns.minimum(cached - 1)]].to(self._dtype)
        return self._head.blocks(anchors, cached, context, seen)[:, 0]

    def _guess(
        self, hidden: Tensor, logits: Tensor, level: int, paths: list[_Path], texts: Sequence[Text]
    ) -> list[Candidates]:
        head, own = self._head, [texts[path.owner] for path in paths]
        owners, tokens = torch.tensor([path[1:3] for path in paths], device=self._device).T
        logits, confidence = head.follow(hidden[owners], logits[owners], head.numbers[tokens])
        clues = evidence(confidence.float(), logits.float().softmax(1).amax(1))
        chances = (clues @ self._calibration[level]).sigmoid().nan_to_num().tolist()
        samplings, positions = [t.sampling for t in own], [t.cached + level + 1 for t in own]
        guesses = candidates.propose(logits.float(), samplings, positions, head.vocabulary)
        # The calibration is of greedy decoding. With noise, the draft's own odds tell more.
        return [
            guess if sampling else _led_by(chance, guess)
            for guess, chance, sampling in zip(guesses, chances, samplings, strict=True)
        ]


def _led_by(chance: float, guess: Candidates) -> Candidates:
    """Gives the first choice that chance, and the others their shares of half the rest."""
    share = (1 - chance) / 2 / max(1e-6, sum(p for _, p in guess[1:]))
    return [(token, p * share if rank else chance) for rank, (token, p) in enumerate(guess)]

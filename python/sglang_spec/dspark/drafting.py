"""A trained head at work: it keeps its context by the target's KV slots, and drafts trees."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sglang_spec.cpu import ops
from sglang_spec.dspark.config import HeadConfig, Notes
from sglang_spec.dspark.evaluation import evidence, uncalibrated
from sglang_spec.dspark.graphs import Graphs
from sglang_spec.dspark.model import Head
from sglang_spec.policy.drafter.passes import CANDIDATES
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.messages import Sampling
from sglang_spec.verify import candidates
from sglang_spec.verify.candidates import Draws
from sglang_spec.verify.device import is_asynchronous, upload

WINDOW = 4096  # the head reads so many of a text's last tokens; published ones saw no more
_GATHERED = 8 * WINDOW  # bounds the copy of their contexts that a batch needs
PATHS = 3  # of one request, that the Markov head goes on from at each position
# What graphs are captured for. With more context than this, the device is slower than the host.
GRAPH_TEXTS, GRAPH_WINDOWS, _GRAPH_CONTEXT = (1, 2, 4, 8, 16), (512, 1024, 2048, WINDOW), 4 * WINDOW
GRAPH_READS = (32, 256)  # tokens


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
        self._graphs: Graphs | None = None

    def reserve(self, slots: int) -> None:
        config = self.config
        shape = (slots, config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim)
        self._context = torch.zeros(shape, dtype=torch.bfloat16, device=self._device)
        self._last_turn = torch.zeros(slots, dtype=torch.int64, device=self._device)

    def capture(self, table: Tensor) -> None:
        """On CUDA, once slots are reserved. `draft` must then be given this same table."""
        self._graphs = graphs = Graphs()
        for texts, window in itertools.product(GRAPH_TEXTS[::-1], GRAPH_WINDOWS[::-1]):
            if texts * window <= _GRAPH_CONTEXT:
                grow = functools.partial(self._grow, table, window, self.config.block_size, 0.0)
                inputs = self._inputs([Text(0, 1, 0, None)] * texts, draws=True)
                graphs.capture((texts, window), grow, *inputs)
        width = len(self.config.target_layer_ids) * self.config.hidden_size
        for tokens in GRAPH_READS:
            slots, positions = torch.zeros(2, tokens, dtype=torch.int64, device=self._device)
            features = torch.zeros(tokens, width, dtype=self._dtype, device=self._device)
            graphs.capture(tokens, self._read, slots, positions, features)

    def read(self, slots: Tensor, positions: Tensor, features: Tensor) -> None:
        """slots, positions: [tokens]; features: [tokens, layers * hidden]

        Of the tokens that name one slot, the last counts. The others go to slot 0, which is spare.
        """
        if self._graphs and (tokens := _least(GRAPH_READS, len(slots))):
            self._graphs.replay(tokens, slots, positions, features)
        else:
            self._read(slots, positions, features)

    @torch.inference_mode()
    def _read(self, slots: Tensor, positions: Tensor, features: Tensor) -> None:
        turns = torch.arange(len(slots), device=slots.device)
        self._last_turn.scatter_reduce_(0, slots, turns, "amax", include_self=False)
        entries = self._head.context(features.to(self._dtype), positions)
        self._context[slots * (self._last_turn[slots] == turns)] = entries.nan_to_num().bfloat16()

    def draft(self, table: Tensor, texts: Sequence[Text], depth: int, floor: float) -> Forest:
        """Goes on from a token only while the chance of reaching it is at least `floor`."""
        window = min(WINDOW, max(text.cached for text in texts))
        shape = _least(GRAPH_TEXTS, len(texts)), _least(GRAPH_WINDOWS, window)
        if self._graphs and shape in self._graphs:
            padded = [*texts, *[texts[0]] * (shape[0] - len(texts))]
            found = self._graphs.replay(shape, *self._inputs(padded, draws=True))
        else:
            inputs = self._inputs(texts, draws=any(text.sampling for text in texts))
            found = self._grow(table, window, depth, floor, *inputs)
        lengths = np.array([text.cached + 1 for text in texts])
        return _forest(found.cpu().numpy()[:depth, :, : len(texts)], lengths, floor)

    def _inputs(self, texts: Sequence[Text], *, draws: bool) -> list[Tensor]:
        """The texts' rows, lengths and anchors, and then the `Draws` of each level's paths."""
        facts = np.array([text[:3] for text in texts])
        inputs = upload((facts,), self._device)
        if draws:
            asked = [msgspec.structs.astuple(t.sampling) if t.sampling else (0,) * 5 for t in texts]
            seeds, settings = np.array([a[0] for a in asked]), np.array([a[1:] for a in asked])
            level, owner, _ = np.indices((self.config.block_size, len(texts), PATHS)).reshape(3, -1)
            positions = facts[owner, 1] + level + 1
            inputs += Draws.of(seeds[owner], positions, settings[owner], self._device)[0]
        return inputs

    @torch.inference_mode()
    def _grow(
        self, table: Tensor, window: int, depth: int, floor: float, facts: Tensor, *draws: Tensor
    ) -> Tensor:
        """[levels, 3, texts, PATHS * CANDIDATES]: each candidate's token, its confidence, and in
        the first few places the candidates that the next level goes on from."""
        groups = facts.split(_GATHERED // window)
        hidden = torch.cat([self._blocks(table, window, part) for part in groups])[:, :depth]
        logits, (count, levels) = self._head.lm_head(hidden), hidden.shape[:2]
        found = torch.zeros(levels, 3, count, PATHS * CANDIDATES, device=self._device)
        by_level = [part.unflatten(0, (-1, count, PATHS)) for part in draws]
        tokens, survivals = facts[:, 2:], torch.ones(count, 1, device=self._device)
        for level in range(levels):
            paths = tokens.shape[1]
            state, scores = (x[:, level, None].expand(-1, paths, -1) for x in (hidden, logits))
            noise = [part[level, :, :paths].flatten(0, 1) for part in by_level]
            drawn = Draws(*noise) if noise else None
            tokens, confidences = self._guess(level, state, scores, tokens, drawn)
            survivals, best = (survivals[:, :, None] * confidences).flatten(1).topk(PATHS)
            for place, part in zip(found[level], (tokens, confidences, best), strict=True):
                place[:, : part[0].numel()] = part.flatten(1)
            if not is_asynchronous(self._device):  # here looking costs less than computing
                if not (paths := int((survivals >= floor).sum(1).max())):
                    break
                survivals, best = survivals[:, :paths], best[:, :paths]
            tokens = tokens.flatten(1).gather(1, best)
        return found

    def _blocks(self, table: Tensor, window: int, facts: Tensor) -> Tensor:
        rows, cached, anchors = facts.T[..., None]
        seen = cached.clamp(max=window)
        columns = cached - seen + torch.arange(window, device=self._device)
        context = self._context[table[rows, columns.minimum(cached - 1)]].to(self._dtype)
        return self._head.blocks(anchors, cached, context, seen)[:, 0]

    def _guess(
        self, level: int, hidden: Tensor, logits: Tensor, previous: Tensor, draws: Draws | None
    ) -> tuple[Tensor, Tensor]:
        """Tokens and confidences [texts, paths, CANDIDATES], after each path's `previous` token."""
        head = self._head
        logits, confidence = (
            part.flatten(0, 1).float()
            for part in head.follow(hidden, logits, head.numbers[previous])
        )
        clues = evidence(confidence, logits.softmax(1).amax(1))
        chances = (clues @ self._calibration[level]).sigmoid()[:, None]
        tokens, odds = candidates.propose(logits.contiguous(), draws, head.vocabulary)
        # The first choice gets that chance, and the others their shares of half the rest.
        shares = odds[:, 1:] / odds[:, 1:].sum(1, keepdim=True).clamp(min=1e-6)
        confidences = torch.cat((chances, (1 - chances) / 2 * shares), 1)
        if draws:  # the calibration is of greedy decoding; with noise, the odds tell more
            confidences = torch.where(draws.settings[:, :1] > 0, odds, confidences)
        shape = *previous.shape, CANDIDATES
        return tokens.reshape(shape), confidences.nan_to_num().view(shape)


def _least(sizes: Sequence[int], needed: int) -> int:
    return next((size for size in sizes if size >= needed), 0)


def _forest(found: Array, lengths: Array, floor: float) -> Forest:
    """From what `Drafting._grow` gives, without the paths that fell below the floor."""
    forest, texts = Forest.empty(), np.arange(len(lengths))[:, None]
    # At first the text itself is the only path.
    nodes = np.full((len(lengths), PATHS), -1)
    survivals, live = np.ones(nodes.shape, np.float32), np.indices(nodes.shape)[1] == 0
    for level, (tokens, confidences, best) in enumerate(found):
        if not live.any():
            break
        nodes, live = nodes.repeat(CANDIDATES, 1), live.repeat(CANDIDATES, 1)
        owners, numbers = live.nonzero()[0], len(forest) + live.cumsum().reshape(live.shape) - 1
        new = tokens[live].astype(np.int64), confidences[live], lengths[owners] + level
        forest = forest.extended(Forest(owners, nodes[live], *new))
        chosen = texts, best[:, :PATHS].astype(np.int64)
        nodes, survivals = numbers[chosen], (survivals.repeat(CANDIDATES, 1) * confidences)[chosen]
        live = live[chosen] & (survivals >= np.float32(floor))
    return forest

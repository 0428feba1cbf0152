"""A trained head at work: it keeps its context by the target's KV slots, and drafts trees."""

import functools
import itertools
from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sglang_spec.cpu import ops
from sglang_spec.dspark.config import HeadConfig, Notes
from sglang_spec.dspark.evaluation import evidence, uncalibrated
from sglang_spec.dspark.graphs import Graphs
from sglang_spec.dspark.model import Head
from sglang_spec.dspark.trees import PATHS, PendingTrees
from sglang_spec.protocol.messages import CANDIDATES, Sampling
from sglang_spec.verify import candidates
from sglang_spec.verify.candidates import Draws
from sglang_spec.verify.device import is_asynchronous

WINDOW = 4096  # the head reads so many of a text's last tokens; published ones saw no more
_GATHERED = 8 * WINDOW  # bounds the copy of their contexts that a batch needs
# What graphs are captured for.
GRAPH_TEXTS, GRAPH_WINDOWS = (1, 2, 4, 8, 16, 32, 64, 128), (512, 1024, 2048, WINDOW)
GRAPH_READS = (32, 256, 1024)  # tokens


def bytes_per_slot(config: HeadConfig) -> int:
    """What `Drafting.reserve` takes for each."""
    values = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    return values * torch.bfloat16.itemsize + torch.int64.itemsize


def graph_bytes(config: HeadConfig) -> int:
    """What `Drafting.capture` takes: the gathered contexts, and the attention's copy of them."""
    return 2 * _GATHERED * bytes_per_slot(config)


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
        """On CUDA, once slots are reserved. `launch` must then be given this same table."""
        self._graphs = graphs = Graphs()
        for texts, window in itertools.product(GRAPH_TEXTS[::-1], GRAPH_WINDOWS[::-1]):
            grow = functools.partial(self._grow, table, window, self.config.block_size, 0.0)
            ends = torch.zeros(texts, 3, dtype=torch.int64, device=self._device)
            graphs.capture((texts, window), grow, ends, *self._draws([None] * texts))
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

    def launch(
        self,
        table: Tensor,
        ends: Tensor,
        longest: int,
        samplings: Sequence[Sampling | None],
        depth: int,
        floor: float,
    ) -> PendingTrees:
        """It reads nothing, and goes on from a token only while its survival is at least `floor`.

        ends: [texts, 3], on the device: each text's row of the table of KV slots, how many of its
        tokens have their context (`longest` at most), and the anchor that follows those.
        """
        window = min(WINDOW, longest)
        shape = _least(GRAPH_TEXTS, len(ends)), _least(GRAPH_WINDOWS, window)
        if self._graphs and shape in self._graphs:
            found = self._graphs.replay(shape, ends, *self._draws(samplings))[:depth]
        else:
            draws = self._draws(samplings) if any(samplings) else ()
            found = self._grow(table, window, depth, floor, ends, *draws)
        found, ends = (part.to("cpu", non_blocking=True) for part in (found, ends))
        return PendingTrees(found, ends, floor)

    def _draws(self, samplings: Sequence[Sampling | None]) -> Draws:
        """Without positions, which only the device knows yet."""
        asked = [msgspec.structs.astuple(s) if s else (0,) * 5 for s in samplings]
        seeds, settings = np.array([a[0] for a in asked]), np.array([a[1:] for a in asked])
        return Draws.of(seeds, np.zeros_like(seeds), settings, self._device)

    @torch.inference_mode()
    def _grow(
        self, table: Tensor, window: int, depth: int, floor: float, ends: Tensor, *draws: Tensor
    ) -> Tensor:
        """[levels, 3, texts, PATHS * CANDIDATES]: each candidate's token, its confidence, and in
        the first few places the candidates that the next level goes on from."""
        groups = ends.split(_GATHERED // window)
        hidden = torch.cat([self._blocks(table, window, part) for part in groups])[:, :depth]
        logits, (count, levels) = self._head.lm_head(hidden), hidden.shape[:2]
        found = torch.zeros(levels, 3, count, PATHS * CANDIDATES, device=self._device)
        tokens, survivals = ends[:, 2:], torch.ones(count, 1, device=self._device)
        for level in range(levels):
            paths = tokens.shape[1]
            state, scores = (x[:, level, None].expand(-1, paths, -1) for x in (hidden, logits))
            drawn = _at(Draws(*draws), ends[:, 1] + (level + 1), paths) if draws else None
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

    def _blocks(self, table: Tensor, window: int, ends: Tensor) -> Tensor:
        rows, cached, anchors = ends.T[..., None]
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


def _at(draws: Draws, positions: Tensor, paths: int) -> Draws:
    """Each text's, at its position, once for each of its paths."""
    keys = torch.stack((draws.keys[:, 0], positions), 1)
    return Draws(*(part.repeat_interleave(paths, 0) for part in (keys, draws.settings)))


def _least(sizes: Sequence[int], needed: int) -> int:
    return next((size for size in sizes if size >= needed), 0)

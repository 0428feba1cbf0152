"""On the drafter: fills in the tokens of a draft pass on the device, with no read between steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.policy.drafter.passes import CANDIDATES, DraftPass, PassResult
from sglang_spec.protocol.arrays import Array
from sglang_spec.translation.pairs import Alignment
from sglang_spec.verify import aliases, candidates
from sglang_spec.verify.candidates import Draws
from sglang_spec.verify.device import send, upload


class BeamStep(NamedTuple):
    """The rows stand one request after the other."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    counts: Array  # of each request's rows
    earlier: int  # places in the window before theirs
    seen: Tensor  # [requests, most rows, window so far]


class Beam:
    """In turn: `next_step`, and `advance` with the model's logits for it."""

    def __init__(
        self,
        plan: DraftPass,
        device: torch.device | str,
        vocab_size: int,
        alignment: Alignment | None = None,
    ) -> None:
        self.plan, self.step, self._counts = plan, 0, plan.counts
        sizes, first = self._counts.sum(1), plan.widths[0]
        # The rows that are computed, one step after the other.
        who, row = plan.computed.nonzero()
        order = np.arange(plan.steps).repeat(plan.widths)[row].argsort(kind="stable")
        who, row = self._places = who[order], row[order]
        in_step = np.zeros(plan.computed.shape, np.int64)
        in_step[who, row] = np.arange(len(who)) - (sizes.cumsum() - sizes).repeat(sizes)
        parents, rank = np.divmod(plan.sources, CANDIDATES)
        sources = in_step[np.arange(len(parents))[:, None], parents] * candidates.POOL + rank
        # A target may have added tokens that this model lacks.
        inputs = np.concatenate((plan.tokens * (plan.tokens < vocab_size), sources), 1)
        columns = [
            part[who, row] for part in (inputs, plan.positions, plan.slots[:, plan.earlier :])
        ]
        self._draws: list[Draws | None] = [None] * plan.steps
        self._aliases: list[aliases.Aliases | None] = [None] * plan.steps
        if alignment or plan.sampling[:, 0].any():
            positions = columns[1] + plan.offsets[who] + 1
            if alignment:
                positions += aliases.shifts(alignment, plan, who, row)
                self._aliases[:] = aliases.Aliases.of(alignment, who, sizes, device)
            self._draws[:] = Draws.of(plan.seeds[who], positions, plan.sampling[who], device, sizes)
        self._inputs, self._positions, self._slots = (
            part.split_with_sizes(sizes.tolist()) for part in upload(columns, device)
        )
        self._seen = send(np.ascontiguousarray(plan.seen), device)
        self._rows = slice(0, first)
        self._scores: list[Tensor] = []
        self._tokens: list[Tensor] = []

    @property
    def is_finished(self) -> bool:
        return self.step == self.plan.steps

    def next_step(self) -> BeamStep:
        step, rows, earlier = self.step, self._rows, self.plan.earlier
        tokens = self._tokens[-1].take(self._inputs[step]) if step else self._inputs[0]
        return BeamStep(
            *(tokens, self._positions[step], self._slots[step], self._counts[step]),
            earlier=earlier + rows.start,
            seen=self._seen[:, rows, : earlier + rows.stop],
        )

    def advance(self, logits: Tensor) -> None:
        """logits: [the step's rows, vocabulary]"""
        step = self.step
        scores, tokens = candidates.rank(logits, self._draws[step], aliases=self._aliases[step])
        self._scores.append(scores)
        self._tokens.append(tokens)
        self.step += 1
        if not self.is_finished:
            self._rows = slice(self._rows.stop, self._rows.stop + self.plan.widths[self.step])

    def packed(self) -> Tensor:
        """All that the pass has found, for one copy to the host."""
        # fp32 holds whole numbers up to 16 million.
        return torch.cat(candidates.best_few(torch.cat(self._scores), torch.cat(self._tokens)), 1)

    def unpack(self, packed: Tensor) -> PassResult:
        found = np.zeros((*self.plan.computed.shape, 2 * CANDIDATES), np.float32)
        found[self._places] = packed.numpy()
        # A model that yields NaN must cost no more than its drafts.
        confidences = np.fmin(np.fmax(found[:, :, CANDIDATES:], 0.0), 1.0)
        return PassResult(found[:, :, :CANDIDATES].astype(np.int64), confidences)

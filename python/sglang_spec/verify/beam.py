"""On the drafter: grows the trees of a draft pass on the device, with no read between steps.

Each step computes the `width` nodes of each request that are worth most, wherever they stand in
its tree. A candidate is worth its parent's worth times its own confidence.
"""

import numpy as np
import torch
from torch import Tensor

from sglang_spec.policy.drafter.passes import DraftPass, PassResult
from sglang_spec.verify import candidates
from sglang_spec.verify.candidates import COUNT, Draws
from sglang_spec.verify.device import upload


class Beam:
    """`tokens`, `positions` and `slots` [n, rows] and `seen` [n, rows, window] are the next step.

    Only in the first step may a request have fewer rows than the others.
    """

    def __init__(self, plan: DraftPass, device: torch.device | str, vocab_size: int) -> None:
        self.plan, self.step = plan, 0
        (count, first), window = plan.tokens.shape, plan.slots.shape[1]
        self.earlier, self.counts = plan.earlier, plan.counts
        known, spares = plan.earlier + first, plan.spare_tokens.shape[1]
        # The frontier: the spare nodes, and then each row's candidates as they come.
        frontier = np.zeros((3, count, spares + COUNT * (window - plan.earlier)))
        frontier[:, :, :spares] = plan.spare_tokens, plan.spare_parents, plan.spare_worth
        frontier[1, :, spares:] = np.arange(plan.earlier, window).repeat(COUNT)
        # A target may have added tokens that this model lacks.
        tokens = plan.tokens * (plan.tokens < vocab_size)
        positions = plan.contexts[:, None] + plan.seen[:, plan.earlier :].sum(2) - 1
        columns = plan.slots, frontier[:2], plan.contexts[:, None] - 1, np.arange(count)[:, None]
        self.tokens, self.positions, self._slots, self._frontier, self._before, self._requests = (
            upload((tokens, positions, *columns), device)
        )
        second_choices = np.where(plan.branch[:, None, None] | (np.arange(COUNT) == 0), 1, 0)
        self._worth, self._frontier_worth, self._weights = upload(
            (plan.worth, frontier[2], second_choices), device, np.float32
        )
        seen = np.zeros((count, window + 1, window), bool)  # the last row is the text's
        seen[:, :known, :known] = plan.seen
        self._seen = torch.from_numpy(seen).to(device, non_blocking=True)
        self.slots = self._slots[:, plan.earlier : known]
        self.seen = self._seen[:, plan.earlier : known, :known]
        self._filled = spares
        self._draws: list[Tensor] = []
        if plan.sampling[:, 0].any():
            self._draws = upload((plan.seeds[:, None], plan.offsets[:, None] + 1), device)
            self._draws += upload((plan.sampling[:, None],), device, np.float32)
        self._steps: list[tuple[Tensor, ...]] = []
        self._choices: list[Tensor] = []

    @property
    def is_finished(self) -> bool:
        return self.step == self.plan.steps

    def advance(self, logits: Tensor, places: Tensor | None = None) -> None:
        """logits: [n x rows, vocabulary], or only the rows with these `places` among those."""
        count, rows = self.tokens.shape
        tokens, confidences = candidates.propose(logits, self._row_draws(places))
        if places is not None:
            tokens, confidences = (
                part.new_zeros(count * rows, COUNT).index_copy_(0, places, part)
                for part in (tokens, confidences)
            )
        tokens, confidences = tokens.reshape(count, -1), confidences.reshape(count, rows, COUNT)
        self._steps.append((self._worth, self.positions, tokens, confidences))
        self.step += 1
        self.earlier += rows
        if not self.is_finished:
            self._choose(tokens, self._worth[:, :, None] * confidences * self._weights)

    def _row_draws(self, places: Tensor | None) -> Draws | None:
        if not self._draws:
            return None
        (seeds, offsets, settings), rows = self._draws, self.tokens.shape[1]
        whole = torch.stack((seeds.expand(-1, rows), self.positions + offsets), 2).flatten(0, 1)
        settings = settings.expand(-1, rows, -1).flatten(0, 1)
        if places is not None:
            whole, settings = whole[places], settings[places]
        return Draws(*whole.unbind(1), *settings.unbind(1))

    def _choose(self, tokens: Tensor, worth: Tensor) -> None:
        width, start = self.plan.width, self._filled
        self._filled += tokens.shape[1]
        self._frontier[0, :, start : self._filled] = tokens
        self._frontier_worth[:, start : self._filled] = worth.flatten(1)
        # A row that finds nothing of worth computes token 0, and is dropped afterwards.
        self._worth, chosen = self._frontier_worth.topk(width, sorted=False)
        self._frontier_worth.scatter_(1, chosen, 0.0)
        self.tokens, parents = self._frontier.gather(2, chosen.expand(2, -1, -1))
        self._choices.append(chosen)
        own = slice(self.earlier, self.earlier + width)
        seen = self._seen[self._requests, parents]
        seen.diagonal(self.earlier, 1, 2).fill_(True)
        self._seen[:, own] = seen
        self.seen, self.slots = seen[:, :, : own.stop], self._slots[:, own]
        self.positions = seen.sum(2) + self._before
        self.counts = np.full(len(self.counts), width)

    def packed(self) -> Tensor:
        """All that the pass has found, for one copy to the host."""
        worth, positions, tokens, confidences = zip(*self._steps, strict=True)
        flat = (confidence.flatten(1) for confidence in confidences)
        # fp32 holds whole numbers up to 16 million.
        return torch.cat((*worth, *positions, *tokens, *flat, *self._choices), 1)

    def unpack(self, packed: Tensor) -> PassResult:
        values = packed.numpy()
        count, rows = len(values), self.earlier - self.plan.earlier
        ends = np.cumsum((1, 1, COUNT, COUNT)) * rows
        worth, positions, tokens, confidences, choices = np.split(values, ends, 1)
        # A model that yields NaN must cost no more than its drafts.
        confidences = np.fmin(np.fmax(confidences, 0.0), 1.0).reshape(count, rows, COUNT)
        return PassResult(
            choices.astype(np.int64),
            worth,
            positions.astype(np.int64),
            tokens.astype(np.int64).reshape(count, rows, COUNT),
            confidences,
        )

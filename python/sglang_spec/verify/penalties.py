"""Penalties for all the rows of a verify step at once.

They depend only on a request's output and on a row's path, and both are known before the step. The
arithmetic is in SGLang's order, so that a row's logits are those of plain decoding to the last bit.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array, ragged
from sglang_spec.verify.device import upload
from sglang_spec.verify.layout import Layout

_LEAST_LISTED = 4096  # few answers have more distinct tokens, so a round's cost seldom grows


class Penalties(NamedTuple):
    """Of one request."""

    place: int  # in the layout
    key: Hashable  # the same from round to round, for as long as its output only grows
    output: Sequence[int]
    latest: Array  # tokens that follow `output`
    frequency: float
    presence: float
    repetition: float
    min_new_tokens: int
    stop_tokens: Sequence[int]


class Penalizer:
    """Keeps each request's penalties by token, so a round reads only the tokens that are new."""

    def __init__(self, *, summed: bool) -> None:
        """A `summed` frequency penalty grows with each occurrence, so rounds unlike a product."""
        self._summed = summed
        self.clear()

    def clear(self) -> None:
        self._slots: dict[Hashable, int] = {}
        self._counted: dict[Hashable, int] = {}  # tokens of each output
        self._distinct: dict[int, dict[int, int]] = {}  # by slot: each token's place in its list
        self._tallies = np.zeros((0, 0), np.float32)  # [slots, vocabulary]: sums, or else counts
        # Likewise, on the device: what is taken off each logit, and whether the token has come.
        self._amounts = self._seen = torch.zeros(0)
        # The distinct ones as a list, so that only their logits are touched. Any others may follow.
        self._listed = torch.zeros(0)

    def apply(
        self, logits: Tensor, layout: Layout, rows: Array, requests: Sequence[Penalties]
    ) -> None:
        """logits: [rows of the step, vocabulary]. `rows` [requests, width] are the layout's."""
        if repeating := [r for r in requests if r.frequency or r.presence or r.repetition != 1]:
            self._penalise_repeats(logits, layout, rows, repeating)
        else:
            self.clear()
        _hold_back_stops(logits, layout, rows, requests)

    def _penalise_repeats(
        self, logits: Tensor, layout: Layout, rows: Array, requests: Sequence[Penalties]
    ) -> None:
        slots, places = self._place(requests, logits), np.array([r.place for r in requests])
        settings = np.array([(r.frequency, r.presence, r.repetition) for r in requests], np.float32)
        steps = settings[:, 0] if self._summed else np.ones(len(requests), np.float32)

        def amounts(tallies: Array, whose: Array) -> Array:
            found: Array = tallies if self._summed else tallies * settings[whose, 0]
            return np.asarray(found + settings[whose, 1])

        new = [self._uncounted(request) for request in requests]
        writers, new_tokens = ragged(np.array(list(map(len, new))))[0], np.concatenate(new)
        np.add.at(self._tallies, (slots[writers], new_tokens), steps[writers])
        new_amounts = amounts(self._tallies[slots[writers], new_tokens], writers)

        # A row also counts the drafts on its path. Row 0's token is in the output already.
        owners, own = layout.real[places].nonzero()
        paths, tokens = layout.seen[places[owners], own, 1:], layout.tokens[places[owners], 1:]
        row, node = paths.nonzero()
        drafts, whose = tokens[row, node], owners[row]
        repeats = (paths[row] & (tokens[row] == drafts[:, None])).sum(1)
        tallies = self._tallies[slots[whose], drafts]
        for count in range(repeats.max(initial=0)):
            tallies = np.where(repeats > count, tallies + steps[whose], tallies)

        chosen = rows[places[owners], own]
        each = np.where(layout.real[places], rows[places], rows[places, :1])[:, :, None]
        parts = slots[writers], new_tokens, each, slots, chosen[row], drafts
        uploaded = upload((self._list(slots, new), *parts), logits.device)
        listed, *cells, step_rows, own_slots, path_rows, path_tokens = uploaded
        reals = new_amounts, settings[:, 2:], amounts(tallies, whose), settings[whose, 2]
        updates, scales, path_amounts, path_scales = upload(reals, logits.device, np.float32)
        self._amounts[tuple(cells)] = updates
        self._seen[tuple(cells)] = self._seen.new_ones(())  # a number would wait for the device
        on_paths = _scaled(logits[path_rows, path_tokens] - path_amounts, path_scales)
        self._listed[cells[0], listed] = cells[1]
        longest = max(_LEAST_LISTED, *(len(self._distinct[slot]) for slot in slots))
        columns = self._listed[:, :longest][own_slots]
        in_step, in_tables = (step_rows, columns[:, None]), (own_slots[:, None], columns)
        scales = torch.where(self._seen[in_tables], scales, 1.0)[:, None]
        logits[in_step] = _scaled(logits[in_step] - self._amounts[in_tables][:, None], scales)
        logits[path_rows, path_tokens] = on_paths

    def _list(self, slots: Array, new: list[Array]) -> Array:
        """Each new token's place in the list of its slot."""
        places = []
        for slot, tokens in zip(slots.tolist(), new, strict=True):
            known = self._distinct[slot]
            places += [known.setdefault(token, len(known)) for token in tokens.tolist()]
        return np.array(places, np.int64)

    def _place(self, requests: Sequence[Penalties], logits: Tensor) -> Array:
        """Each one's slot in the tables. A request that is not among them loses its own."""
        kept = {r.key: self._slots[r.key] for r in requests if r.key in self._slots}
        if len(requests) > len(self._tallies):
            shape, kept = (1 << (len(requests) - 1).bit_length(), logits.shape[1]), {}
            self._tallies, self._amounts = np.zeros(shape, np.float32), logits.new_zeros(shape)
            self._seen = logits.new_zeros(shape, dtype=torch.bool)
            self._listed = logits.new_zeros(shape, dtype=torch.int64)
        self._counted = {key: self._counted[key] for key in kept}
        free = iter(set(range(len(self._tallies))) - set(kept.values()))
        if new := {r.key: next(free) for r in requests if r.key not in kept}:
            self._tallies[list(new.values())] = 0
            self._distinct |= {slot: {} for slot in new.values()}
            [slots] = upload((np.array(list(new.values())),), logits.device)
            self._amounts.index_fill_(0, slots, 0)
            self._seen.index_fill_(0, slots, 0)
        self._slots = kept | new
        return np.array([self._slots[r.key] for r in requests])

    def _uncounted(self, request: Penalties) -> Array:
        start, known = self._counted.get(request.key, 0), len(request.output)
        self._counted[request.key] = known + len(request.latest)
        parts = np.array(request.output[start:], np.int64), request.latest[max(0, start - known) :]
        return np.concatenate(parts)


def _scaled(scores: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * scales, scores / scales)


def _hold_back_stops(
    logits: Tensor, layout: Layout, rows: Array, requests: Sequence[Penalties]
) -> None:
    held_rows, held_tokens = [], []
    for r in requests:
        if (missing := r.min_new_tokens - len(r.output) - len(r.latest)) > 0:
            early = rows[r.place, layout.real[r.place] & (layout.depths[r.place] < missing)]
            held_rows.append(early.repeat(len(r.stop_tokens)))
            held_tokens.append(np.tile(r.stop_tokens, len(early)))
    if held_rows:
        places = upload((np.concatenate(held_rows), np.concatenate(held_tokens)), logits.device)
        logits[tuple(places)] -= torch.inf

"""Penalties for all the rows of a verify step at once.

They depend only on a request's output and on a row's path, and both are known before the step. The
arithmetic is in SGLang's order, so that a row's logits are those of plain decoding to the last bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array, ragged
from sglang_spec.verify.device import upload
from sglang_spec.verify.layout import Layout


class Penalties(NamedTuple):
    """Of one request."""

    place: int  # in the layout
    output: Array  # its tokens so far
    frequency: float
    presence: float
    repetition: float
    min_new_tokens: int
    stop_tokens: Sequence[int]


def apply(
    logits: Tensor, layout: Layout, rows: Array, requests: Sequence[Penalties], summed: bool = True
) -> None:
    """logits: [the step's rows, vocabulary]. `rows` [requests, width] places the layout there.

    A `summed` frequency penalty is added once for each occurrence, which rounds unlike a product.
    """
    if repeating := [r for r in requests if r.frequency or r.presence or r.repetition != 1]:
        _penalise_repeats(logits, layout, rows, repeating, summed)
    held_rows, held_tokens = [], []
    for r in requests:
        if (missing := r.min_new_tokens - len(r.output)) > 0:
            early = rows[r.place, layout.real[r.place] & (layout.depths[r.place] < missing)]
            held_rows.append(early.repeat(len(r.stop_tokens)))
            held_tokens.append(np.tile(r.stop_tokens, len(early)))
    if held_rows:
        places = upload((np.concatenate(held_rows), np.concatenate(held_tokens)), logits.device)
        logits[tuple(places)] -= torch.inf


def _penalise_repeats(
    logits: Tensor, layout: Layout, rows: Array, requests: Sequence[Penalties], summed: bool
) -> None:
    places, lengths = np.array([(r.place, len(r.output)) for r in requests]).T
    owners, own = layout.real[places].nonzero()
    drafted = layout.seen[places[owners], own]
    drafted[:, 0] = False  # the output has that token
    settings = np.array([(r.frequency, r.presence, r.repetition) for r in requests], np.float32)
    sums = np.zeros((len(requests), lengths.max() + layout.width), np.float32)
    sums[:, 1:] = settings[:, :1] if summed else 1
    sums = sums.cumsum(1) * (1 if summed else settings[:, :1])
    # Only these tokens can have a penalty. One that is listed twice gets the same result twice.
    texts = np.zeros((len(requests), lengths.max() + layout.width), np.int64)
    texts[ragged(lengths)] = np.concatenate([r.output for r in requests])
    texts[:, -layout.width :] = (layout.tokens * layout.real)[places]
    paths = np.where(drafted, layout.tokens[places[owners]], -1)
    parts = texts, lengths, owners, rows[places[owners], own], paths
    tokens, length, owner, chosen, path = upload(parts, logits.device)
    by_count, setting = upload((sums, settings[owners]), logits.device, np.float32)

    in_output = torch.arange(texts.shape[1], device=logits.device) < length[:, None]
    counts = torch.zeros(len(requests), logits.shape[1], dtype=torch.int32, device=logits.device)
    counts = counts.scatter_add_(1, tokens, in_output.int()).gather(1, tokens)[owner]
    cells = chosen[:, None], tokens[owner]
    counts = counts + (cells[1][:, :, None] == path[:, None]).sum(2)
    seen, scores = counts > 0, logits[cells]
    if settings[:, :2].any():
        scores -= by_count[owner[:, None], counts] + setting[:, 1:2] * seen
    if (settings[:, 2] != 1).any():
        scale = torch.where(seen, setting[:, 2:], 1.0)
        scores = torch.where(scores < 0, scores * scale, scores / scale)
    logits[cells] = scores

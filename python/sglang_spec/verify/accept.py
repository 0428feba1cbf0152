"""The acceptance rule, for a whole batch on the device.

A draft is followed only where it is the very token that the target picks, so drafts cannot change
the result.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_spec.protocol.arrays import Array
from sglang_spec.verify.device import upload
from sglang_spec.verify.layout import Layout


class Accepted(NamedTuple):
    """[requests, most]. Only each request's first `counts` have a meaning."""

    tokens: Tensor  # the accepted drafts, and then the bonus token
    counts: Tensor  # [requests]
    rows: Tensor  # of the step, that each token was picked from
    places: Tensor  # the rows whose KV slots their KV belongs in


def paths_of(layout: Layout) -> Array:
    """[requests, width, most]: each row's ancestor at each depth, and past the row, that depth."""
    most = int(layout.depths[layout.real].max()) + 1
    paths = np.tile(np.arange(most), (*layout.tokens.shape, 1))
    request, row, ancestor = (layout.seen & layout.real[:, :, None]).nonzero()
    paths[request, row, layout.depths[request, ancestor]] = ancestor
    return paths


def accept(layout: Layout, rows: Array, picks: Tensor) -> Accepted:
    """`rows` [requests, width] places the layout in the step; `picks` follow the step's rows."""
    rows = np.where(layout.real, rows, rows[:, :1])
    drafted = np.where(layout.real, layout.tokens, -1)
    ancestors = layout.seen.copy()
    ancestors[:, :, 0] = False  # the committed token is no draft
    paths, requests = paths_of(layout), np.arange(len(rows))
    parents = rows[requests[:, None], layout.parents * layout.real]
    parts = rows, drafted, ancestors, paths, requests, parents, layout.depths + 1
    own, wanted, above, ways, everyone, before, lengths = upload(parts, picks.device)
    wrong = picks[before] != wanted
    counts, last = (lengths * ((above * wrong[:, None]).sum(2) == 0)).max(1)
    chosen = own.gather(1, ways[everyone, last])
    return Accepted(picks[chosen], counts, chosen, own[:, : paths.shape[2]])


def follow(layout: Layout, rows: Array, reached: Array, picks: Array) -> Array:
    """The rows of the step that come after `reached` ones, given the `picks` of those."""
    parents = np.take_along_axis(rows, layout.parents * layout.real, 1)
    is_next = np.isin(parents, reached) & layout.real & (rows != parents)
    following: Array = rows[is_next & (picks[parents] == layout.tokens)]
    return following


def plain(picks: Tensor) -> Accepted:
    """For a step with one row for each request."""
    rows = torch.arange(len(picks), device=picks.device)[:, None]
    return Accepted(picks[:, None], torch.ones_like(rows[:, 0]), rows, rows)

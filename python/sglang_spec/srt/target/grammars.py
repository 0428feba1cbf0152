"""A grammar's mask for each row of a tree, made on the host while the device works."""

from typing import Any

import torch

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.target.stops import stop_tokens
from sglang_spec.verify.layout import Layout


def apply(logits: torch.Tensor, reqs: list[Any], layout: Layout, rows: Array) -> None:
    """logits: [the step's rows, vocabulary]. `rows` [requests, width] places the layout there."""
    places = [place for place, req in enumerate(reqs) if req.grammar is not None]
    first = reqs[places[0]].grammar
    masks = first.allocate_vocab_mask(logits.shape[1], len(logits), logits.device)
    if masks is None:
        return
    for place in places:
        req, count = reqs[place], layout.counts[place]
        if not (req.grammar.finished or req.grammar.is_terminated()):
            tree = (part[place, :count].tolist() for part in (rows, layout.parents, layout.tokens))
            _fill(req, masks, list(zip(*tree, strict=True)), 0)
    first.apply_vocab_mask(logits=logits, vocab_mask=first.move_vocab_mask(masks, logits.device))


def _fill(req: Any, masks: torch.Tensor, tree: list[tuple[int, ...]], node: int) -> None:
    """A row keeps an open mask if its token is forbidden or ends the answer, as none reads it."""
    grammar, row = req.grammar, tree[node][0]
    grammar.fill_vocab_mask(masks, row)
    for child, (_, parent, token) in enumerate(tree[node + 1 :], node + 1):
        if parent != node or token // 32 >= masks.shape[1]:
            continue
        ends = token in stop_tokens(req) and not req.sampling_params.ignore_eos
        if not ends and int(masks[row, token // 32]) >> token % 32 & 1:
            grammar.accept_token(token)
            if not grammar.is_terminated():
                _fill(req, masks, tree, child)
            grammar.rollback(1)

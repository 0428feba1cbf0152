"""Checks the buffers of a message in bulk. Whoever reads them afterwards may trust them."""

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, ragged


def check_tokenizer(data: m.TokenizerData) -> None:
    if np.frombuffer(data.lengths, np.uint8).sum() != len(data.spellings):
        raise ValueError("the spellings do not have the lengths that are stated")
    _at_most(np.array(data.sample), len(data.lengths) - 1, "a token")


def check_update(update: m.TreeUpdate) -> None:
    """Raises ValueError, as numpy does for a buffer that ends inside an item."""
    asks = _requests(update.asks, m.ASK)
    _at_most(asks["start"], m.MAX_COUNT, "a start")
    _at_most(asks["depth"], m.MAX_DEPTH, "a depth")
    _at_most(asks["outcomes"], m.MAX_OUTCOMES, "a count of outcomes")
    _at_most(asks["pending"], m.MAX_PENDING, "a count of pending tokens")
    _shares(asks["floor"])
    tokens = _tokens(update.tokens, asks["tokens"])
    if len(tokens) + sum(len(opened.tokens) for opened in update.opens) > m.MAX_TOKENS:
        raise ValueError("too many tokens")
    _tokens(update.pending, asks["pending"])
    _parents(update.pending_parents, asks["pending"])


def check_trees(message: m.Trees) -> None:
    trees = _requests(message.trees, m.TREE)
    _at_most(trees["length"], m.MAX_COUNT, "a length")
    _at_most(trees["nodes"], m.MAX_NODES, "a count of nodes")
    if len(_tokens(message.tokens, trees["nodes"])) > m.MAX_MESSAGE_NODES:
        raise ValueError("too many nodes")
    _parents(message.parents, trees["nodes"])
    _shares(_items(message.confidences, m.CONFIDENCE, trees["nodes"]))


def _requests(buffer: bytes, record: np.dtype[np.void]) -> Array:
    records = np.frombuffer(buffer, record)
    ids = records["req"]
    if len(ids) > m.MAX_REQUESTS or (ids[1:] <= ids[:-1]).any():
        raise ValueError("too many requests, or their ids do not rise")
    _at_most(ids[-1:], 2**63 - 1, "an id")
    return records


def _items(buffer: bytes, kind: np.dtype[np.generic], counts: Array) -> Array:
    items = np.frombuffer(buffer, kind)
    if len(items) != counts.sum():
        raise ValueError("a buffer does not have the length that its requests state")
    return items


def _tokens(buffer: bytes, counts: Array) -> Array:
    tokens = _items(buffer, m.TOKEN, counts)
    _at_most(tokens, m.MAX_COUNT, "a token")
    return tokens


def _parents(buffer: bytes, counts: Array) -> None:
    if (_items(buffer, m.PARENT, counts) > ragged(counts.astype(np.int64))[1]).any():
        raise ValueError("a parent does not precede its child")


def _shares(values: Array) -> None:
    if len(values) and not 0 <= values.min() <= values.max() <= 1:
        raise ValueError("a share is not from 0 to 1")


def _at_most(values: Array, most: int, name: str) -> None:
    if len(values) and values.max() > most:
        raise ValueError(f"{name} is over {most}")

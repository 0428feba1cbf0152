"""Checks the buffers of a message. Whoever reads them afterwards may trust them."""

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Asks, Confidences, Parents, Tokens, Trees
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import compiled, inner


def check_tokenizer(data: m.TokenizerData) -> None:
    if np.frombuffer(data.lengths, np.uint8).sum() != len(data.spellings):
        raise ValueError("the spellings do not have the lengths that are stated")
    if max(data.sample, default=0) >= len(data.lengths):
        raise ValueError("the sample has a token that the tokenizer lacks")


def check_update(update: m.TreeUpdate) -> None:
    """Raises ValueError, as numpy does for a buffer that ends inside an item."""
    tokens, pending = np.frombuffer(update.tokens, m.TOKEN), np.frombuffer(update.pending, m.TOKEN)
    if len(tokens) + sum(len(opened.tokens) for opened in update.opens) > m.MAX_TOKENS:
        raise ValueError("too many tokens")
    parents = np.frombuffer(update.pending_parents, m.PARENT)
    _check_asks(np.frombuffer(update.asks, m.ASK), tokens, pending, parents)


def check_trees(message: m.Trees) -> None:
    _check_trees(
        np.frombuffer(message.trees, m.TREE),
        np.frombuffer(message.parents, m.PARENT),
        np.frombuffer(message.tokens, m.TOKEN),
        np.frombuffer(message.confidences, m.CONFIDENCE),
    )


@inner
def _check_ids(records: Array) -> None:
    last = -1
    for record in records:
        if np.int64(record.req) <= last or len(records) > m.MAX_REQUESTS:
            raise ValueError("too many requests, or their ids do not rise or are over 2**63 - 1")
        last = np.int64(record.req)  # type: ignore[assignment]


@inner
def _check_tokens(tokens: Array, count: int) -> None:
    if len(tokens) != count:
        raise ValueError("a buffer does not have the length that its requests state")
    for token in tokens:
        if token > m.MAX_COUNT:
            raise ValueError("a token is over 2**31 - 1")


@inner
def _check_parents(parents: Array) -> None:
    """Of one tree."""
    for place, parent in enumerate(parents):
        if parent > place:
            raise ValueError("a parent does not precede its child")


@compiled
def _check_asks(asks: Asks, tokens: Tokens, pending: Tokens, parents: Parents) -> None:
    _check_ids(asks)
    token_count = end = 0
    for ask in asks:
        if ask.start > m.MAX_COUNT or ask.depth > m.MAX_DEPTH or not 0 <= ask.floor <= 1:
            raise ValueError("an ask's start, depth or floor is out of bounds")
        if ask.outcomes > m.MAX_OUTCOMES or ask.pending > m.MAX_PENDING:
            raise ValueError("an ask has too many outcomes or pending tokens")
        _check_parents(parents[end : end + ask.pending])
        token_count, end = token_count + ask.tokens, end + ask.pending
    _check_tokens(tokens, token_count)
    _check_tokens(pending, end)
    _check_tokens(pending, len(parents))


@compiled
def _check_trees(trees: Trees, parents: Parents, tokens: Tokens, confidences: Confidences) -> None:
    _check_ids(trees)
    end = 0
    for tree in trees:
        if tree.length > m.MAX_COUNT or tree.nodes > m.MAX_NODES:
            raise ValueError("a tree's length or number of nodes is out of bounds")
        _check_parents(parents[end : end + tree.nodes])
        end += tree.nodes
    if end > m.MAX_MESSAGE_NODES:
        raise ValueError("too many nodes")
    _check_tokens(tokens, end)
    if len(parents) != end or len(confidences) != end:
        raise ValueError("a buffer does not have the length that its requests state")
    for confidence in confidences:
        if not 0 <= confidence <= 1:
            raise ValueError("a confidence is not from 0 to 1")

"""The first release's tree builder, one request and one token at a time.

`trees.grow` must give the same trees. This one is slow and plain, so that it can be read.
"""

import dataclasses
import heapq
from collections.abc import Callable
from typing import NamedTuple


class Node:
    """A text: the committed one, plus the tokens on the way down from the root."""

    def __init__(self):
        self.candidates = None  # for the next token, once known: (token, confidence), best first
        self.children = {}

    def child(self, token):
        return self.children.setdefault(token, Node())


class Offer(NamedTuple):
    """A candidate token. Offers sort by falling survival."""

    negative_survival: float  # survival: the chance that it and all before it are accepted
    order: int
    parent: int  # a row of the verify: 0 for the committed text, i + 1 for the tree's node i
    depth: int
    token: int
    source: str  # "remote", "head", "lookup", or "both" for lookup and one of the others
    confidence: float
    first: bool  # its source's first choice
    opposed: bool  # the other source names another token


@dataclasses.dataclass
class Sources:
    model: Node | None  # the guesses of a remote drafter, or of the DSpark head
    model_name: str
    lookup: list[tuple[int, float]]
    chance: Callable  # from a confidence, a depth, a source, `first` and `opposed`


@dataclasses.dataclass
class Tree:
    """Nodes stand in order of falling survival, so that every prefix of them is a tree."""

    nodes: list[Offer] = dataclasses.field(default_factory=list)
    offers: list[Offer] = dataclasses.field(default_factory=list)  # also those left out
    frontier: list[int] = dataclasses.field(default_factory=list)  # rows the model has not left

    def follow(self, tokens):
        """The rows that `tokens` pass through, from row 0, for as long as they stay in the tree."""
        rows = [0]
        for row, node in enumerate(self.nodes, start=1):
            if len(rows) > len(tokens):
                break
            if node.parent == rows[-1] and node.token == tokens[node.depth]:
                rows.append(row)
        return rows


def grow(sources, *, size, depth, floor, branch):
    """Takes the best offer, `size` times at most, as long as its survival reaches `floor`."""
    tree, heap = Tree(), []
    node, on_lookup, survival, level = sources.model, True, 1.0, 0
    guessed = [node]  # the model's node for each row
    while True:
        if level < depth and node is not None and node.candidates is None:
            tree.frontier.append(len(tree.nodes))
        if level < depth and (on_lookup or node):
            offers = _offers(sources, tree, node, on_lookup, survival, level)
            for offer in offers if branch or not offers else [min(offers)]:
                if -offer.negative_survival >= floor:
                    heapq.heappush(heap, offer)
        if not heap or len(tree.nodes) == size:
            return tree
        best = heapq.heappop(heap)
        survival, level, parent = -best.negative_survival, best.depth + 1, guessed[best.parent]
        node = parent.child(best.token) if parent and best.source != "lookup" else None
        on_lookup = best.source != sources.model_name
        tree.nodes.append(best)
        guessed.append(node)


def _offers(sources, tree, node, on_lookup, survival, level):
    """The candidates that follow the tree's newest row."""
    known = (node and node.candidates) or []
    looked_up, lookup_confidence = -1, 0.0
    if on_lookup and level < len(sources.lookup):
        looked_up, lookup_confidence = sources.lookup[level]
    guesses = [
        (
            token,
            "both",
            max(p + (1 - p) * lookup_confidence / 2, lookup_confidence),
            not rank,
            False,
        )
        if token == looked_up
        else (token, sources.model_name, p, not rank, looked_up >= 0)
        for rank, (token, p) in enumerate(known)
    ]
    if looked_up >= 0 and looked_up not in dict(known):
        odds = lookup_confidence / (1 - lookup_confidence) * (0.3 if known else 1)
        confidence = odds / (1 + odds)
        guesses.append((looked_up, "lookup", confidence, True, bool(known)))
    row, offers, start = len(tree.nodes), tree.offers, len(tree.offers)
    for token, source, p, first, opposed in guesses:
        worth = -survival * sources.chance(p, level, source, first, opposed)
        offers.append(Offer(worth, len(offers), row, level, token, source, p, first, opposed))
    return offers[start:]

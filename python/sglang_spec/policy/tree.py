"""One request's draft: the likeliest continuations from all its sources, as one tree."""

import dataclasses
import heapq
from typing import NamedTuple

from sglang_spec.policy.calibration import Calibration, Cell
from sglang_spec.protocol.guesses import Node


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
    calibration: Calibration
    cell: Cell


@dataclasses.dataclass
class Sources:
    model: Node | None  # the guesses of a remote drafter, or of the DSpark head
    model_name: str
    model_calibration: Calibration
    lookup: list[tuple[int, float]]
    lookup_calibration: Calibration
    kind: object  # whatever else about the request bears on acceptance


@dataclasses.dataclass
class Tree:
    """Nodes stand in order of falling survival, so that every prefix of them is a tree."""

    nodes: list[Offer] = dataclasses.field(default_factory=list)
    offers: list[Offer] = dataclasses.field(default_factory=list)  # also those left out
    survivals: list[float] = dataclasses.field(default_factory=list)  # of the nodes
    # Survival, depth and node of the places from which the drafter has yet to go on.
    frontier: list[tuple[float, int, Node]] = dataclasses.field(default_factory=list)

    @property
    def is_outdated(self) -> bool:
        """Whether guesses have arrived that it could grow by."""
        return any(node.candidates is not None for _, _, node in self.frontier)

    def follow(self, tokens: list[int]) -> list[int]:
        """The rows that `tokens` pass through, from row 0, for as long as they stay in the tree."""
        rows = [0]
        for row, node in enumerate(self.nodes, start=1):
            if len(rows) > len(tokens):
                break
            if node.parent == rows[-1] and node.token == tokens[node.depth]:
                rows.append(row)
        return rows


def profit(survivals: list[float], price: float) -> float:
    """Tokens that a draft should bring, beyond the `price` of verifying each."""
    return sum(survival - price for survival in survivals if survival > price)


def grow(sources: Sources, *, size: int, depth: int, floor: float, branch: bool) -> Tree:
    """Takes the best offer, `size` times at most, as long as its survival reaches `floor`."""
    tree = Tree()
    heap: list[Offer] = []
    node, on_lookup, survival, level = sources.model, True, 1.0, 0
    guessed = [node]  # the model's node for each row
    while True:
        if level < depth and node is not None and node.candidates is None:
            tree.frontier.append((survival, level, node))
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
        tree.survivals.append(survival)
        guessed.append(node)


def _offers(
    sources: Sources, tree: Tree, node: Node | None, on_lookup: bool, survival: float, level: int
) -> list[Offer]:
    """The candidates that follow the tree's newest row."""
    known = (node and node.candidates) or []
    looked_up, lookup_confidence = -1, 0.0
    if on_lookup and level < len(sources.lookup):
        looked_up, lookup_confidence = sources.lookup[level]
    guesses = [
        (token, p + (1 - p) * lookup_confidence / 2, "both", not rank, False)
        if token == looked_up
        else (token, p, sources.model_name, not rank, looked_up >= 0)
        for rank, (token, p) in enumerate(known)
    ]
    if looked_up >= 0 and looked_up not in dict(known):
        confidence = lookup_confidence * (0.3 if known else 1)
        guesses.append((looked_up, confidence, "lookup", True, bool(known)))
    row, offers, start = len(tree.nodes), tree.offers, len(tree.offers)
    for token, p, source, first, opposed in guesses:
        judge = sources.lookup_calibration if source == "lookup" else sources.model_calibration
        cell = judge.cell(p, level, (source, first, opposed, sources.kind))
        worth = -survival * judge.chance(p, cell)
        fields = (worth, len(offers), row, level, token, source, p, first, judge, cell)
        offers.append(tuple.__new__(Offer, fields))  # twice as fast as `Offer(*fields)`
    return offers[start:]

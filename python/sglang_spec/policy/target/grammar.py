"""Fits a request's drafts to its grammar: drops what that forbids, and adds what it forces.

A grammar is a machine that takes one token at a time, so this is the one part of a round that
loops over requests. It runs only for those with a grammar, and only as far as a token could pay.
"""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target.chains import NO_TOKEN, Chains
from sglang_spec.policy.target.spelling import Speller, allows
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.forest import Forest

GRAMMAR = SOURCES.index("grammar")
VISIT_S = 4e-5  # about what a grammar takes to advance by a token and say what may follow
_LEAST_SHARE = 0.3  # of the confidence, that is taken to be left for the tokens that are allowed


class Grammar(Protocol):
    """It stands at the end of its request's committed text."""

    speller: Speller

    def allowed(self) -> Array:
        """See `spelling.allows`."""

    def accept(self, token: int) -> bool:
        """Takes a token that is allowed. False, and nothing is taken, if that ends the answer."""

    def rollback(self) -> None: ...


class Constraints(NamedTuple):
    grammars: Mapping[int, Grammar]  # by the request's place in the batch
    sizes: Array  # [requests]: the most tokens to visit, and so the deepest draft
    floor: float  # the least survival from which to go on
    propose_after: Callable[[int, list[int]], list[Chains]]  # for a place, after these drafts


class _Offer(NamedTuple):
    token: int
    confidence: float
    source: int


def constrain(
    forest: Forest, sources: Array, lengths: Array, constraints: Constraints
) -> tuple[Forest, Array]:
    """The forest with more nodes at its end, and the sources of all.

    A node that is forbidden, or was not reached, stays with a confidence of 0.
    """
    walk = _Walk(forest, sources, constraints)
    for place in constraints.grammars:
        walk.start(place)
    owner, parent, token, depth = np.array(walk.added, np.int64).reshape(-1, 4).T
    whole = forest.extended(Forest(owner, parent, token, owner * 0.0, lengths[owner] + depth))
    confidences = np.minimum(1.0, walk.confidences)
    fitted = Forest(whole.owner, whole.parent, whole.token, confidences, whole.position)
    return fitted, np.array(walk.sources, np.int64)


class _Walk:
    def __init__(self, forest: Forest, sources: Array, constraints: Constraints) -> None:
        self._constraints, self._place, self._visits = constraints, 0, 0
        is_bound = np.isin(forest.owner, list(constraints.grammars))
        self.confidences: list[float] = (forest.confidence * ~is_bound).tolist()
        self.sources: list[int] = sources.tolist()
        self.added: list[tuple[int, int, int, int]] = []  # owner, parent, token, depth
        # By node, or by the complement of its place for a request's text.
        self._children = collections.defaultdict[int, list[tuple[int, int, float]]](list)
        parents = np.where(forest.parent < 0, ~forest.owner, forest.parent)
        columns = parents, np.arange(len(forest)), forest.token, forest.confidence
        for parent, *child in zip(*(c[is_bound].tolist() for c in columns), strict=True):
            self._children[parent].append(tuple(child))

    def start(self, place: int) -> None:
        self._place, self._visits = place, int(self._constraints.sizes[place])
        if self._visits > 0:
            self._visit(~place, [], 1.0, [])

    def _visit(self, node: int, path: list[int], survival: float, chain: list[_Offer]) -> None:
        """`chain` is what a known text says from here on."""
        grammar = self._constraints.grammars[self._place]
        self._visits -= 1
        mask = grammar.allowed()
        children = self._allowed_children(node, mask)
        guess = grammar.speller.guess(path, mask)
        if not (guess or children or chain) and path and self.sources[node] == GRAMMAR:
            chain = self._chain_after(path)
        offers = chain[:1] + ([_Offer(*guess, GRAMMAR)] if guess else [])
        for token, confidence, source in offers:
            if not allows(mask, token):
                continue
            if (child := children.setdefault(token, len(self.sources))) == len(self.sources):
                self.added.append((self._place, max(node, -1), token, len(path)))
                self.confidences.append(0.0)
                self.sources.append(source)
            if confidence >= self.confidences[child] or source == GRAMMAR:
                self.sources[child] = source
            self.confidences[child] = max(self.confidences[child], confidence)
        for token, child in sorted(children.items(), key=lambda c: -self.confidences[c[1]]):
            reach = survival * min(1.0, self.confidences[child])
            if reach >= self._constraints.floor and self._visits and grammar.accept(token):
                try:
                    rest = chain[1:] if chain and chain[0].token == token else []
                    self._visit(child, [*path, token], reach, rest)
                finally:
                    grammar.rollback()

    def _allowed_children(self, node: int, mask: Array) -> dict[int, int]:
        """By token. They share the confidence that was put in the others."""
        offered = self._children.get(node, ())
        allowed = [child for child in offered if allows(mask, child[1])]
        lost = sum(child[2] for child in offered) - sum(child[2] for child in allowed)
        for child, _, confidence in allowed:
            self.confidences[child] = confidence / max(_LEAST_SHARE, 1 - lost)
        return {token: child for child, token, _ in allowed}

    def _chain_after(self, path: list[int]) -> list[_Offer]:
        proposals = self._constraints.propose_after(self._place, path)
        if not proposals:
            return []
        best = max(proposals, key=lambda chains: chains.confidences[0, 0])
        pairs = zip(best.tokens[0].tolist(), best.confidences[0].tolist(), strict=True)
        return [_Offer(token, p, best.source) for token, p in pairs if token != NO_TOKEN]

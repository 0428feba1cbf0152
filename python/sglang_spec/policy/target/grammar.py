"""Fits a request's drafts to its grammar: drops what that forbids, and adds what it forces.

A grammar is a machine that takes one token at a time, so this is the one part of a round that
loops over requests in Python. It runs only for those with a grammar, and only as far as a token
could pay.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from sglang_spec.policy.target import trees
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.round import Round
from sglang_spec.policy.target.spelling import Speller, allows
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.remote_reqs import GRAMMAR

VISIT_S = 4e-5  # about what a grammar takes to advance by a token and say what may follow
_LEAST_SHARE = 0.3  # of the chance, that is taken to be left for the tokens that are allowed
_MOST_OFFERED = 96  # of the other sources' tokens, before any is dropped
Chain = list[tuple[int, float]]  # tokens, each with its confidence


class Grammar(Protocol):
    """It stands at the end of its request's committed text."""

    speller: Speller

    def allowed(self) -> Array:
        """See `spelling.allows`."""

    def accept(self, token: int) -> bool:
        """Takes a token that is allowed. False, and nothing is taken, if that ends the answer."""

    def rollback(self) -> None: ...


def plant(
    round_: Round, grammars: Mapping[int, Grammar], known: KnownText, drafters: Drafters
) -> None:
    """Gives each of these requests, by its place in the batch, a tree that its grammar allows."""
    requests, options, entries = drafters.requests, round_.options, round_.entries[list(grammars)]
    arena = requests.facts, requests.nodes, drafters.calibration.tallies
    sizes = np.full(len(entries), _MOST_OFFERED)
    offered = trees.grow(*arena, entries, sizes, options.num_steps, round_.floor / 8, True, True)
    floor = round_.floor + round_.rate * VISIT_S * (round_.share is None)
    visits = np.minimum(requests.room(entries), min(round_.budget.size, options.longest_draft))
    nodes: list[tuple[int, int, float]] = []
    counts = np.zeros(len(entries), np.int64)
    for place, (entry, grammar) in enumerate(zip(entries.tolist(), grammars.values(), strict=True)):
        chain_after = functools.partial(known.chain_after, entry, options=options)
        walk = _Walk(grammar, offered[place], int(visits[place]), floor, chain_after)
        # Even a tree with nothing to offer must take the place of the others.
        own = walk.nodes or [(0, 0, 0.0)]
        nodes, counts[place] = nodes + own, len(own)
    parents, tokens, confidences = zip(*nodes, strict=True)
    columns = np.array(parents, m.PARENT), np.array(tokens, m.TOKEN)
    forest = Forest(counts, *columns, np.array(confidences, m.CONFIDENCE))
    requests.plant(GRAMMAR, entries, requests["length"][entries], forest)


class _Walk:
    def __init__(
        self,
        grammar: Grammar,
        drafts: Array,
        visits: int,
        floor: float,
        chain_after: Callable[[list[int]], Chain],
    ) -> None:
        """`floor` is the least survival from which to go on."""
        self._grammar, self._visits, self._floor = grammar, visits, floor
        self._chain_after = chain_after
        self.nodes: list[tuple[int, int, float]] = []  # parent, token and confidence
        # By a draft's row: its children's rows and chances, by their tokens.
        self._children = collections.defaultdict[int | None, dict[int, tuple[int, float]]](dict)
        rows = drafts[drafts["survival"] > 0][["token", "parent", "survival"]].tolist()
        for row, (token, parent, survival) in enumerate(rows[1:], 1):
            self._children[parent][token] = row, survival / rows[parent][2]
        if visits > 0:
            self._visit(0, 0, [], 1.0, [])

    def _visit(
        self, node: int, row: int | None, path: list[int], survival: float, chain: Chain | None
    ) -> None:
        """`chain` is what a known text says from here on, or None if it has not been asked."""
        grammar, offered = self._grammar, self._children[row]
        self._visits -= 1
        mask = grammar.allowed()
        chances = {token: chance for token, (_, chance) in offered.items() if allows(mask, token)}
        # Those share the chance that was put in the others.
        left = 1 - sum(chance for _, chance in offered.values()) + sum(chances.values())
        chances = {token: chance / max(_LEAST_SHARE, left) for token, chance in chances.items()}
        guess = grammar.speller.guess(path, mask)
        if not (guess or chances) and chain is None:
            chain = self._chain_after(path)
        for token, confidence in [*(chain or ())][:1] + ([guess] if guess else []):
            if allows(mask, token):
                chances[token] = max(chances.get(token, 0.0), confidence)
        first, ranked = len(self.nodes) + 1, sorted(chances, key=chances.__getitem__, reverse=True)
        self.nodes += [(node, token, min(1.0, chances[token])) for token in ranked]
        for child, token in enumerate(ranked, first):
            reach = survival * min(1.0, chances[token])
            if reach >= self._floor and self._visits and grammar.accept(token):
                rest = chain[1:] if chain and chain[0][0] == token else []
                try:
                    below = offered[token][0] if token in offered else None
                    is_forced = guess and guess[0] == token and not rest
                    self._visit(child, below, [*path, token], reach, None if is_forced else rest)
                finally:
                    grammar.rollback()

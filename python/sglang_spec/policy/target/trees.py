"""Each request's draft: the likeliest continuations from all its sources, as one tree."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_spec.config.metrics import SOURCES
from sglang_spec.policy.target import calibration
from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.chains import NO_TOKEN, Chains
from sglang_spec.policy.target.grammar import GRAMMAR, Constraints, constrain
from sglang_spec.protocol.arrays import Array, ancestry, best_of_each
from sglang_spec.protocol.forest import Forest

REMOTE, HEAD, LOOKUP, BOTH = map(SOURCES.index, ("remote", "head", "lookup", "both"))
# By source: whose counts apply to a token that no model has proposed.
_CALIBRATED_AS = np.array([getattr(calibration, name.upper(), -1) for name in SOURCES])
_CONTESTED_ODDS = 0.3  # of a chain's token, where another source names another


class ModelDrafts(NamedTuple):
    """From remote drafters or from the DSpark head. The columns have a value for each request."""

    forest: Forest
    source: int
    calibrated_as: Array
    kind: Array  # from 0 to 7: whatever else about the request bears on acceptance


class Shape(NamedTuple):
    """The limits of each request's tree."""

    lengths: Array  # of the texts that they follow
    sizes: Array
    depths: Array  # of a model's drafts
    floor: float  # the least survival
    branch: bool
    constraints: Constraints | None = None

    @property
    def has_room(self) -> Array:
        """For a model's draft."""
        return (self.depths > 0) & (self.sizes > 0)


class Candidates(NamedTuple):
    """All the tokens that were on offer, whether or not they are in a tree."""

    forest: Forest
    depth: Array
    source: Array
    first: Array  # its source's first choice
    cell: Array
    by_model: int  # so many of the first ones are a model's

    def score(self, tokens: Array, counts: Array, counted_in: Calibrator) -> None:
        """Every one whose parent was right has met the target's own token, verified or not."""
        forest, known = self.forest, self.depth < counts[self.forest.owner]
        right = known & (forest.token == tokens[forest.owner, self.depth * known])
        reached = np.append(forest.along_paths(np.logical_and, right), True)[forest.parent]
        met = (reached & known & (forest.confidence > 0)).nonzero()[0]
        if len(met):
            counted_in.observe(forest.confidence[met], self.cell[met], self.first[met], right[met])


@dataclasses.dataclass(frozen=True)
class DraftTrees:
    """[requests, size]. Nodes stand by falling survival, so every prefix of a row is a tree."""

    survivals: Array  # the chance that it and all before it are accepted; 0 where there is none
    tokens: Array
    parents: Array  # a row of the verify: 0 for the committed text, i + 1 for node i
    depths: Array
    sources: Array
    unfinished: Array  # its model has yet to say what follows it
    has_model: Array  # [requests]: whether a model has said what follows the text
    candidates: tuple[Candidates, ...] = ()

    @classmethod
    def empty(cls, requests: int) -> "DraftTrees":
        none = np.zeros((requests, 0), np.int64)
        return cls(none * 0.0, none, none, none, none, none > 0, np.zeros(requests, bool))

    def profits(self, price: float) -> Array:
        """Tokens that each should bring, beyond the `price` of verifying them."""
        profits: Array = np.maximum(0, self.survivals - price).sum(1)
        return profits

    def run_past(self, depth: int) -> Array:
        """The requests that a known text is likely to take further than that."""
        likely = (self.depths >= depth) & (self.survivals >= 0.5) & (self.sources != GRAMMAR)
        past: Array = likely.any(1)
        return past

    def or_else(self, others: "DraftTrees", taken: Array) -> "DraftTrees":
        """With `others`' trees for the requests that are `taken`."""
        size, columns = max(self.tokens.shape[1], others.tokens.shape[1]), {}
        for name in ("survivals", "tokens", "parents", "depths", "sources", "unfinished"):
            both = (getattr(trees, name) for trees in (others, self))
            theirs, ours = (np.pad(part, ((0, 0), (0, size - part.shape[1]))) for part in both)
            columns[name] = np.where(taken[:, None], theirs, ours)
        return dataclasses.replace(self, **columns, candidates=self.candidates + others.candidates)

    def passed_by(self, tokens: Array, counts: Array) -> Array:
        """The nodes that lie on the way of each request's first `counts` of `tokens`."""
        known = (self.survivals > 0) & (self.depths < counts[:, None])
        right = known & (self.tokens == np.take_along_axis(tokens, self.depths * known, 1))
        above = np.where(self.parents > 0, self.parents - 1, np.arange(self.parents.shape[1]))
        passed: Array = ~(ancestry(above) & ~right[:, None]).any(2)
        return passed


def grow(
    model: ModelDrafts, chains: Sequence[Chains], shape: Shape, counted_in: Calibrator
) -> DraftTrees:
    """Takes the likeliest candidates of each request, as many as its shape allows."""
    requests = len(shape.lengths)
    if not (chains or len(model.forest) or shape.constraints):
        return DraftTrees.empty(requests)
    offered = _candidates(model, chains, shape)
    if not len(forest := offered.forest):
        return DraftTrees.empty(requests)
    chances = counted_in.chances(forest.confidence, offered.cell)
    if not shape.branch:
        order, rank = best_of_each(
            np.where(forest.parent < 0, ~forest.owner, forest.parent), chances
        )
        chances[order[rank > 0]] = 0
    survivals = forest.along_paths(np.multiply, chances)
    nodes = (survivals >= max(shape.floor, 1e-9)).nonzero()[0]
    order, rank = best_of_each(forest.owner[nodes], survivals[nodes])
    fits = rank < shape.sizes[forest.owner[nodes[order]]]
    nodes, rank = nodes[order[fits]], rank[fits]

    # Node -1 is a spare one, for the places that hold none and for the text as a parent.
    placed = np.full((requests, rank.max(initial=-1) + 1), -1)
    placed[forest.owner[nodes], rank] = nodes
    rows, guessed = np.zeros(len(forest) + 1, np.int64), np.zeros(len(forest) + 1, bool)
    rows[nodes] = rank + 1
    by_model, exists = np.arange(len(forest)) < offered.by_model, placed >= 0
    guessed[forest.parent[by_model]] = True
    depths, has_model = offered.depth[placed], np.zeros(requests, bool)
    has_model[forest.owner[by_model]] = True
    return DraftTrees(
        survivals[placed] * exists,
        forest.token[placed],
        rows[forest.parent[placed]] * exists,
        depths,
        offered.source[placed],
        by_model[placed] & ~guessed[placed] & (depths + 1 < shape.depths[:, None]),
        has_model,
        (offered,),
    )


def _candidates(model: ModelDrafts, chains: Sequence[Chains], shape: Shape) -> Candidates:
    forest = model.forest
    depth = forest.position - shape.lengths[forest.owner]
    if not (shallow := depth < shape.depths[forest.owner]).all():
        forest, depth = forest.select(shallow.nonzero()[0]), depth[shallow]
    by_model, is_first, whose = len(forest), forest.is_first(), model.calibrated_as[forest.owner]
    source, opposed = np.full(by_model, model.source), np.zeros(by_model, bool)
    for own in chains:
        forest, source, opposed = _merged(forest, depth, source, opposed, own, shape.lengths)
        depth = forest.position - shape.lengths[forest.owner]
    if shape.constraints:
        forest, source = constrain(forest, source, shape.lengths, shape.constraints)
        opposed = np.append(opposed, np.zeros(len(forest) - len(opposed), bool))
        depth = forest.position - shape.lengths[forest.owner]
    first, calibrated_as = np.ones(len(forest), bool), _CALIBRATED_AS[source]
    first[:by_model], calibrated_as[:by_model] = is_first, whose
    kinds = ((source * 2 + first) * 2 + opposed) * 8 + model.kind[forest.owner]
    cells = Calibrator.cells(calibrated_as, kinds, depth, forest.confidence)
    return Candidates(forest, depth, source, first, cells, by_model)


def _merged(
    forest: Forest, depth: Array, source: Array, opposed: Array, chains: Chains, lengths: Array
) -> tuple[Forest, Array, Array]:
    """Adds one source's chains. Also gives the sources, and the nodes that another opposes."""
    owner, level = forest.owner, np.minimum(depth, chains.tokens.shape[1] - 1)
    named = np.where(level == depth, chains.tokens[owner, level], NO_TOKEN)
    shared = forest.along_paths(np.logical_and, forest.token == named)
    beside = np.concatenate((shared, (True,)))[forest.parent] & (named >= 0)
    theirs = chains.confidences[owner, level] * shared
    raised = np.maximum(theirs, forest.confidence + (1 - forest.confidence) * theirs / 2)
    nodes, contested = np.full(chains.tokens.shape, -1), np.zeros(chains.tokens.shape, bool)
    nodes[owner[shared], depth[shared]] = shared.nonzero()[0]
    contested[owner[beside], depth[beside]] = True

    new = owners, depths = ((chains.tokens >= 0) & (nodes < 0)).nonzero()
    nodes[new] = np.arange(len(forest), len(forest) + len(owners))
    confidence, contested = chains.confidences[new], contested[new]
    lowered = confidence * np.where(contested, _CONTESTED_ODDS, 1)
    added = Forest(
        owners,
        np.where(depths > 0, nodes[owners, depths - 1], -1),
        chains.tokens[new],
        lowered / (lowered + 1 - confidence),
        lengths[owners] + depths,
    )
    source = np.where(shared, BOTH if chains.source == LOOKUP else chains.source, source)
    return (
        Forest(owner, forest.parent, forest.token, raised, forest.position).extended(added),
        np.concatenate((source, np.full(len(owners), chains.source))),
        np.concatenate((opposed | beside & ~shared, contested)),
    )

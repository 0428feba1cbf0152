"""Drafts that need no model: what followed where a known text ended like the request's.

The *lookup* knows the request's own text, the *memory* earlier answers, and a *prediction* the text
that the client expects. One kind of index serves all three: a hash table from a text's last few
tokens to the place that last followed them. What it names is checked against the text and its
scope, so a collision or a stale entry only loses a match.
"""

import itertools
import secrets
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.target.requests import NO_SCOPE, RequestTable
from sglang_spec.protocol.arena import Texts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, Record, array_of, compiled, inner, record
from sglang_spec.protocol.remote_reqs import (
    LOOKUP,
    MEMORY,
    NO_NODE,
    PREDICTION,
    ROOTS,
    Facts,
    Nodes,
    add_child,
)

PREDICTION_TOKENS = 2**22  # a prediction is lost once so many tokens have come after it
LONGEST_MATCH = 32
SURE_MATCH = 8  # tokens. A shorter match is followed no further than a drafter's draft goes.
_ENDINGS = (2, 3, 6, 16)  # the lengths that are indexed
_END = -1  # the token after a text
_MOST_VOTES = 4
_INDEXED = 4096  # tokens of a corpus in one round, so that a long text delays none
# After an edit the answer goes on near the place where it left the prediction. These are tried
# first, the nearest first, since one or two tokens find a place there that the index cannot.
_NEAR = np.array(sorted(range(-24, 40), key=lambda offset: abs(offset - 0.25)))
_FOUND = 3  # tokens of a match from which it is taken for the place
# Guesses at how often a match of each length goes on, which calibration corrects. The memory's also
# go by the number of answers that agree on the next token, which is 0 if they disagree.
_LENGTHS = np.arange(2 * LONGEST_MATCH + 1)
_OF_LOOKUP = np.interp(_LENGTHS, (2, 4, 10), (0.25, 0.5, 0.8))
_OF_PREDICTION = np.interp(_LENGTHS, (0, 1, 2, 4, 12), (0.2, 0.5, 0.75, 0.9, 0.98))
_OF_MEMORY = 1 - 1 / (1 + (_LENGTHS[:, None] / 5) ** 1.7 * np.array([0.4, 1, 2.5, 4, 6]))

# `votes` is how often in a row the token has followed its ending, or minus the length of the ending
# that it shares with a text that went on otherwise.
_TOKEN = record(scope="i8", token="i4", votes="i4")
_Ring = Annotated[Array, array_of(_TOKEN)]
_Index = Annotated[Array, array_of(np.int32)]


class Corpus:
    """Texts in a ring, each with a scope."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        # The system hands over this memory only as it is written.
        self.ring, self.index = np.zeros(self.capacity, _TOKEN), _new_index(self.capacity)
        self._end = self._indexed = 0  # of all the tokens that were ever added

    def __len__(self) -> int:
        return min(self._end, self.capacity)

    def add(self, scope: int, lead: Array, text: Array) -> int:
        """Returns where `text` starts. The tokens that `lead` to it are matched, never drafted."""
        whole = np.concatenate((lead[-LONGEST_MATCH:], text, (_END,)))[-self.capacity :]
        places = (self._end + np.arange(len(whole))) % self.capacity
        self.ring[places] = NO_SCOPE, 0, 1
        self.ring["token"][places], self.ring["scope"][places[-len(text) - 1 : -1]] = whole, scope
        self._end += len(whole)
        return self._end - 1 - len(text)

    def take_in(self, secret: int) -> None:
        start = max(self._indexed, self._end - self.capacity)
        self._indexed = min(self._end, start + _INDEXED)
        _index_corpus(self.ring, self.index, secret, start, self._indexed)


def _new_index(tokens: int) -> Array:
    return np.zeros(1 << (len(_ENDINGS) * tokens - 1).bit_length(), np.int32)


class KnownText:
    def __init__(self, requests: RequestTable, memory_tokens: int) -> None:
        self._requests, self._lookup, self._scopes = requests, _new_index(2**20), itertools.count(1)
        self.memory, self.predictions = Corpus(memory_tokens), Corpus(PREDICTION_TOKENS)
        # Unless the hash is secret, a client could aim its texts at another's entries.
        self._secret = secrets.randbits(62) * 2 + 1

    def add_prediction(self, entry: int) -> None:
        request, req = self._requests.arrived_as[entry], self._requests.facts[entry]
        if request.prediction is not None and not request.exclusion:
            req["prediction"], prompt = next(self._scopes), request.text[: request.prompt_length]
            start = self.predictions.add(req["prediction"], prompt, request.prediction)
            req["predicted_position"] = start

    def remember(self, entry: int, answer: Sequence[int], setting: str) -> None:
        request, req = self._requests.arrived_as[entry], self._requests.facts[entry]
        is_allowed = setting == "shared" or (setting == "salted" and req["is_salted"])
        if is_allowed and req["scope"] != NO_SCOPE and len(answer):
            self.memory.add(req["scope"], request.text[: request.prompt_length], np.array(answer))

    def forget(self) -> None:
        """The earlier answers, and also what the requests at hand have written, or will."""
        self.memory.clear()
        self._requests["scope"][:] = NO_SCOPE

    def take_in(self, entries: Array, options: Options) -> None:
        """Indexes the tokens that are new. A round does so while the device works."""
        requests = self._requests
        if options.lookup == "on":
            _index_own(requests.facts, requests.texts, self._lookup, self._secret, entries)
        for corpus in (self.memory, self.predictions):
            corpus.take_in(self._secret)

    def propose(self, entries: Array, options: Options) -> None:
        """Plants each source's chain."""
        requests, memory, predictions = self._requests, self.memory, self.predictions
        _propose(
            *(requests.facts, requests.texts, requests.nodes, entries, self._secret),
            *(self._lookup, memory.ring, memory.index, predictions.ring, predictions.index),
            *(options.lookup == "on", options.memory != "off", options.memory == "shared"),
            *(options.num_steps, options.longest_draft),
        )

    def chain_after(
        self, entry: int, tokens: list[int], options: Options
    ) -> list[tuple[int, float]]:
        """The likeliest one for a request, as if its text went on with these."""
        requests, req = self._requests, self._requests.facts[entry : entry + 1]
        before, nodes = req.copy(), requests.nodes[entry, ROOTS[LOOKUP] :].copy()
        requests.append(entry, tokens)
        self.propose(np.array([entry]), options)
        chains = [requests.likeliest_chain(entry, own) for own in (LOOKUP, MEMORY, PREDICTION)]
        req[:], requests.nodes[entry, ROOTS[LOOKUP] :] = before, nodes
        return max(chains, key=lambda chain: chain[0][1] if chain else 0.0)


@inner
def _key(index: Array, secret: int, scope: int, tokens: Array, end: int, size: int) -> int:
    """Of the `size` tokens before `end`."""
    key = scope
    for back in range(1, size + 1):
        key = (key ^ key >> 29) * secret + tokens[(end - back) % len(tokens)] + 1
    return ((key ^ key >> 29) * secret >> 32) & (len(index) - 1)


@inner
def _match(known: Array, place: int, text: Array, end: int, most: int) -> int:
    """How many tokens before `place` in one ring are those before `end` in the other."""
    count = 0
    while (
        count < most
        and known[(place - count - 1) % len(known)] == text[(end - count - 1) % len(text)]
    ):
        count += 1
    return count


@inner
def _find(
    ring: Array, index: Array, secret: int, scope: int, text: Array, end: int
) -> tuple[int, int]:
    """The place in a corpus with the longest match, and that length: -1 if there is none."""
    best, longest = 0, -1
    for size in _ENDINGS:
        place = index[_key(index, secret, scope, text, end, size)]
        if ring[place].scope == scope:
            length = _match(ring["token"], place, text, end, LONGEST_MATCH)
            best, longest = (place, length) if length > longest else (best, longest)
    return best, longest


@compiled
def _index_corpus(ring: _Ring, index: _Index, secret: int, start: int, end: int) -> None:
    for position in range(start, end):
        place = position % len(ring)
        own = ring[place]
        if own.scope == NO_SCOPE:
            continue
        earlier, length = _find(ring, index, secret, own.scope, ring["token"], place)
        if length >= _ENDINGS[0] and earlier != place:
            agreeing = min(max(ring[earlier].votes, 1) + 1, _MOST_VOTES)
            own.votes = agreeing if ring[earlier].token == own.token else -length
        for size in _ENDINGS:
            index[_key(index, secret, own.scope, ring["token"], place, size)] = place


@compiled
def _index_own(facts: Facts, texts: Texts, index: _Index, secret: int, entries: Ints) -> None:
    for entry in entries:
        req, text = facts[entry], texts[entry]
        for position in range(
            max(req.indexed, req.length - len(text)), req.length * (req.max_length > 0)
        ):
            for size in _ENDINGS:
                index[_key(index, secret, entry, text, position, size)] = position
        req.indexed = req.length


@inner
def _extend(req: Record, nodes: Array, source: int, depth: int, token: int, chance: float) -> None:
    """Adds a token to that source's chain, which has `depth` so far."""
    root = req.cursors[source] = ROOTS[source]
    nodes[root + depth].child = NO_NODE
    add_child(nodes, root + depth, root + depth + 1, token, chance)


@compiled
def _propose(
    facts: Facts,
    texts: Texts,
    arena: Nodes,
    entries: Ints,
    secret: int,
    lookup: _Index,
    memory: _Ring,
    memory_index: _Index,
    predictions: _Ring,
    predictions_index: _Index,
    looks_up: bool,
    remembers: bool,
    is_shared: bool,
    usual_depth: int,
    sure_depth: int,
) -> None:
    for entry in entries:
        req, text, nodes, end = facts[entry], texts[entry], arena[entry], facts[entry].length
        req.cursors[LOOKUP] = req.cursors[MEMORY] = req.cursors[PREDICTION] = NO_NODE
        start, length = 0, 0
        for size in _ENDINGS if looks_up else (0, 0, 0, 0):
            place = lookup[_key(lookup, secret, entry, text, end, size)]
            # An entry may still hold an earlier request's tokens outside the text.
            known = (place - max(0, end - len(text))) * (size > 0 and place < end)
            found = _match(text, place, text, end, min(known, LONGEST_MATCH))
            if found > length:
                start, length = place, found
        for depth in range((sure_depth if length >= SURE_MATCH else usual_depth) * (length > 1)):
            token = text[(start + depth % (end - start)) % len(text)]  # near the end, it is a loop
            _extend(req, nodes, LOOKUP, depth, token, _OF_LOOKUP[length + depth])

        if remembers and req.scope != NO_SCOPE and (is_shared or req.is_salted):
            start, length = _find(memory, memory_index, secret, req.scope, text, end)
            # A short match says little about much more than its own length.
            most = sure_depth if length >= SURE_MATCH else min(usual_depth, length) * (length > 1)
            for depth in range(most):
                own = memory[(start + depth) % len(memory)]
                if own.scope != req.scope:
                    break
                # A text that disagrees counts only if it matches the request as far back.
                votes = 0 if -own.votes >= length + depth else max(own.votes, 1)
                _extend(req, nodes, MEMORY, depth, own.token, _OF_MEMORY[length + depth, votes])

        if req.prediction != NO_SCOPE:
            start, length = _follow_prediction(req, text, predictions, predictions_index, secret)
            # The client's word counts for some tokens of a match.
            for depth in range(
                (sure_depth if 2 * length >= SURE_MATCH else usual_depth) * (length >= 0)
            ):
                own = predictions[(start + depth) % len(predictions)]
                if own.scope != req.prediction:
                    break
                _extend(req, nodes, PREDICTION, depth, own.token, _OF_PREDICTION[length + depth])


@inner
def _follow_prediction(
    req: Record, text: Array, ring: Array, index: Array, secret: int
) -> tuple[int, int]:
    """Like `_find`. An answer may say something else first, so expect the start until then."""
    written = min(req.length - req.predicted_length, LONGEST_MATCH) * (req.predicted_length > 0)
    best, longest = 0, -1
    for offset in _NEAR:
        place = (req.predicted_position + written + offset) % len(ring)
        if ring[place].scope == req.prediction:
            length = _match(ring["token"], place, text, req.length, LONGEST_MATCH)
            best, longest = (place, length) if length > longest else (best, longest)
    place, length = _find(ring, index, secret, req.prediction, text, req.length)
    best, longest = (place, length) if length > longest else (best, longest)
    if longest >= _FOUND:
        req.predicted_position, req.predicted_length = best, req.length
    return best, longest

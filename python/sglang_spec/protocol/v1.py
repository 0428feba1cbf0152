"""Speaks version 1 of the protocol, at the edge. It has an object for each guess, and is slow."""

import itertools
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from sglang_spec.protocol import messages as m

Path = tuple[int, ...]


def _pieces(buffer: bytes, kind: np.dtype[np.generic], counts: list[int]) -> Iterator[list[int]]:
    items = iter(np.frombuffer(buffer, kind).tolist())
    return (list(itertools.islice(items, count)) for count in counts)


def _joined(parts: Sequence[Sequence[float]], kind: np.dtype[np.generic]) -> bytes:
    return b"".join(np.asarray(part, kind).tobytes() for part in parts)


class _Guesses:
    """The tree that a request's guesses add up to, below the first `length` of its text."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.since: list[int] = []  # the text from there on
        self._clear()

    def _clear(self) -> None:
        self._nodes: dict[Path, int] = {(): 0}  # counted from 1, as on the wire
        self.parents, self.tokens, self.confidences = array("H"), array("I"), array("f")

    def move_to(self, length: int) -> None:
        passed, nodes, confidences = length - self.length, self._nodes, self.confidences
        prefix, self.since, self.length = tuple(self.since[:passed]), self.since[passed:], length
        self._clear()
        for path, node in nodes.items():
            if len(path) > passed and path[:passed] == prefix:
                self.add(path[passed:], confidences[node - 1])

    def learn(self, guesses: list[m.Guess]) -> bool:
        """Returns whether the tree has grown."""
        size = len(self.tokens)
        candidates = (
            ((*guess.path, token), confidence)
            for guess in guesses
            for token, confidence in zip(guess.tokens, guess.confidences, strict=False)
        )
        for path, confidence in itertools.islice(candidates, m.MAX_NODES):
            self.add(path, confidence)
        return len(self.tokens) > size

    def add(self, path: Path, confidence: float) -> None:
        """A token on the way that nobody has guessed gets no confidence."""
        if len(self.tokens) + len(path) > m.MAX_NODES:
            return
        known = next(n for n in range(len(path), -1, -1) if path[:n] in self._nodes)
        for end in range(known + 1, len(path) + 1):
            self.parents.append(self._nodes[path[: end - 1]])
            self.tokens.append(path[end - 1])
            self.confidences.append(0.0)
            self._nodes[path[:end]] = len(self.tokens)
        self.confidences[self._nodes[path] - 1] = confidence


class DrafterAdapter:
    """On a target, for a drafter of version 1."""

    def __init__(self) -> None:
        self._requests: dict[int, _Guesses] = {}

    def to_wire(self, update: m.TreeUpdate) -> m.Update:
        for req in update.closes:
            self._requests.pop(req, None)
        self._requests |= {opened.req: _Guesses(opened.length) for opened in update.opens}
        records, asks = np.frombuffer(update.asks, m.ASK), []
        for record, tokens, pending, parents in zip(
            records.tolist(),
            _pieces(update.tokens, m.TOKEN, records["tokens"].tolist()),
            _pieces(update.pending, m.TOKEN, records["pending"].tolist()),
            _pieces(update.pending_parents, m.PARENT, records["pending"].tolist()),
            strict=True,
        ):
            req, start, _, floor, depth, branch, outcomes, _ = record
            known = self._requests[req]
            known.since += tokens[known.length + len(known.since) - start :]
            wanted = depth, floor, bool(branch), outcomes
            asks.append(m.Ask(req, start, tokens, *wanted, pending, parents))
        times = update.sent_at, update.lease_s
        return m.Update(update.session, *times, update.opens, asks, update.closes)

    def from_wire(self, message: m.Drafts) -> m.Trees:
        for req in message.lost:
            self._requests.pop(req, None)
        records, trees = [], []
        # A request has one draft in a message, and its tree goes on only if that adds to it.
        # Otherwise a few bytes from the drafter could cost the target whole trees, again and again.
        for req, draft in sorted({draft.req: draft for draft in message.drafts}.items()):
            known = self._requests.get(req)
            if known is None or not 0 <= draft.length - known.length <= len(known.since):
                continue
            if draft.length > known.length:
                known.move_to(draft.length)
            if grew := known.learn(draft.guesses):
                trees.append(known)
            records.append((req, known.length, len(known.tokens) * grew, draft.done))
        return m.Trees(
            *(message.session, message.echo, message.held_s, message.step_s, message.prefill_s),
            message.room,
            message.credit,
            lost=message.lost,
            trees=np.array(records, m.TREE).tobytes(),
            parents=_joined([tree.parents for tree in trees], m.PARENT),
            tokens=_joined([tree.tokens for tree in trees], m.TOKEN),
            confidences=_joined([tree.confidences for tree in trees], m.CONFIDENCE),
        )


class TargetAdapter:
    """On a drafter, for a target of version 1."""

    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, set[Path]]] = {}  # a length, and the paths guessed from it

    def forget(self, req: int) -> None:
        self._sent.pop(req, None)

    def from_wire(self, update: m.Update) -> m.TreeUpdate:
        asks = [ask for _, ask in sorted({ask.req: ask for ask in update.asks}.items())]
        parents = [
            [min(parent, place) for place, parent in enumerate(a.pending_parents[: len(a.pending)])]
            for a in asks
        ]
        records = [
            (a.req, a.start, len(a.tokens), a.floor, a.depth, a.branch, a.outcomes, len(own))
            for a, own in zip(asks, parents, strict=True)
        ]
        pending = [ask.pending[: len(own)] for ask, own in zip(asks, parents, strict=True)]
        return m.TreeUpdate(
            *(update.session, update.sent_at, update.lease_s),
            opens=update.opens,
            closes=update.closes,
            asks=np.array(records, m.ASK).tobytes(),
            tokens=_joined([ask.tokens for ask in asks], m.TOKEN),
            pending=_joined(pending, m.TOKEN),
            pending_parents=_joined(parents, m.PARENT),
        )

    def to_wire(self, message: m.Trees) -> m.Drafts:
        records, drafts = np.frombuffer(message.trees, m.TREE), []
        counts, left = records["nodes"].tolist(), m.MAX_MESSAGE_GUESSES
        for (req, length, _, done), *columns in zip(
            records.tolist(),
            _pieces(message.parents, m.PARENT, counts),
            _pieces(message.tokens, m.TOKEN, counts),
            _pieces(message.confidences, m.CONFIDENCE, counts),
            strict=True,
        ):
            guesses = self._new_guesses(req, length, columns, min(left, m.MAX_GUESSES))
            drafts.append(m.Draft(req, length, guesses, bool(done)))
            left -= len(guesses)
        load = message.step_s, message.prefill_s, message.room, message.credit
        return m.Drafts(message.session, message.echo, message.held_s, *load, drafts, message.lost)

    def _new_guesses(
        self, req: int, length: int, columns: list[list[int]], most: int
    ) -> list[m.Guess]:
        if self._sent.get(req, (-1,))[0] != length:
            self._sent[req] = length, set()
        sent = self._sent[req][1]
        paths: list[Path] = [()]
        guesses: dict[Path, m.Guess] = {}
        for parent, token, confidence in zip(*columns, strict=True):
            path = paths[parent]
            paths.append((*path, token))
            if path not in sent and len(path) <= m.MAX_PATH:
                guess = guesses.setdefault(path, m.Guess(list(path), [], []))
                guess.tokens.append(token)
                guess.confidences.append(confidence)
        new = dict(itertools.islice(guesses.items(), most))
        sent.update(new)
        return list(new.values())

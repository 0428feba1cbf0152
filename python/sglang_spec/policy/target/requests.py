"""What the target's policies know about its requests."""

import dataclasses
import zlib

import numpy as np

from sglang_spec.policy.target.accounts import Accounts
from sglang_spec.policy.target.trees import Drafts
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Ints, compiled
from sglang_spec.protocol.messages import Sampling
from sglang_spec.protocol.remote_reqs import NO_LINK, Facts, RemoteReqs

WINDOW = 32768  # the lookup sees so many of a text's last tokens
PREFIX = 64  # requests that begin with this many equal tokens go to the same drafter
NO_SCOPE = 0


@dataclasses.dataclass(frozen=True)
class TargetReq:
    """A request as it arrives."""

    text: Array  # the prompt, and any output so far
    prompt_length: int
    max_length: int
    sampling: Sampling | None = None
    salt: int = 0
    exclusion: str | None = None  # why it gets no drafts at all
    is_local: bool = False  # its text must not leave the target
    draft_model: str | None = None  # the only one that may draft for it
    is_whole_answer: bool = False  # PARSE's copy, all of which a drafter writes
    scope: int = NO_SCOPE  # equal for the requests that may learn from each other's answers
    is_salted: bool = False  # the client has named its scope
    prediction: Array | None = None
    has_adapter: bool = False


class RequestTable(RemoteReqs):
    def __init__(self, capacity: int, vocab_size: int) -> None:
        super().__init__(capacity, WINDOW, vocab_size)
        self.arrived_as: dict[int, TargetReq] = {}
        self.accounts = Accounts(capacity)

    def admit(self, request: TargetReq) -> int:
        req = self.facts[entry := self.add(request.text)]
        self.arrived_as[entry] = request
        req["kind"] = (request.sampling is not None) + 2 * request.has_adapter
        req["is_local"] = request.is_local
        if not request.exclusion:
            req["max_length"] = request.max_length
            req["scope"], req["is_salted"] = request.scope, request.is_salted
        if len(request.text) > PREFIX:
            req["prefix"] = 1 + zlib.crc32(request.text[:PREFIX].tobytes())
        return entry

    def remove(self, entry: int) -> None:
        del self.arrived_as[entry]
        self.accounts.clear(entry)
        super().remove(entry)

    def keep_local(self, entry: int) -> None:
        """From now on. It leaves the memory's scope too, from which drafters get tokens."""
        self.arrived_as[entry] = dataclasses.replace(self.arrived_as[entry], is_local=True)
        self["is_local"][entry], self["scope"][entry] = True, NO_SCOPE

    def room(self, entries: Array) -> Array:
        """The most draft tokens that could still be used; the bonus token takes one place."""
        room: Array = np.maximum(0, self["max_length"][entries] - self["length"][entries] - 1)
        return room

    def drafters_lengths(self, entries: Array) -> Array:
        """Of the texts as their drafters hold them, which may be excerpts."""
        lengths: Array = self["length"][entries] - self["skipped"][entries]
        return lengths

    def may_leave(self, entries: Array) -> Array:
        """Which of them a drafter may have, and could still help."""
        able: Array = (self.room(entries) > 0) & ~self["is_local"][entries]
        return able

    def text(self, entry: int) -> list[int]:
        """An answer that has outgrown the window lacks its start."""
        first, length = self.arrived_as[entry].text, self["length"][entry]
        later = np.arange(max(len(first), length - WINDOW), length)
        return [*first.tolist(), *self.texts[entry, later % WINDOW].tolist()]

    def ask(
        self,
        entries: Array,
        depth: int,
        floor: float = 0.0,
        branch: bool = False,
        outcomes: int = 0,
    ) -> None:
        """See `messages.ASK`. The next update to each one's drafter says so."""
        _ask(self.facts, entries, depth, floor, branch, outcomes)

    def note_pending(self, entries: Array, drafts: Array, counts: Array) -> None:
        """After `ask`: the first `counts` of each one's `drafts` are under verification."""
        _note_pending(self.facts, entries, drafts, counts)


@compiled
def _ask(
    facts: Facts, entries: Ints, depth: int, floor: float, branch: bool, outcomes: int
) -> None:
    for entry in entries:
        req = facts[entry]
        own = max(0, min(depth, req.max_length - req.length - 1))
        is_idle = req.depth == 0 or req.is_done  # such a drafter need not be told to stop
        if req.link != NO_LINK and (own > 0 or not is_idle):
            req.depth, req.floor, req.branch, req.outcomes = own, floor, branch, outcomes
            req.is_done, req.is_unsent = own == 0, True
            req.asked_length, req.pending_count = req.length, 0


@compiled
def _note_pending(facts: Facts, entries: Ints, drafts: Drafts, counts: Ints) -> None:
    for place, entry in enumerate(entries):
        req = facts[entry]
        req.pending_count = counts[place] * (req.depth > 0)
        for node in range(req.pending_count):
            draft = drafts[place, node + 1]
            req.pending[node], req.pending_parents[node] = draft.token, draft.parent

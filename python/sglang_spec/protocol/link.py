"""The target's side of its conversation with one drafter."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.remote_reqs import RemoteReqs

HEARTBEAT_S = 0.5
# A drafter is given up after this long, or this many of its own steps, without a word.
SILENCE_S, SILENCE_STEPS, MAX_SILENCE_S = 2.0, 50, 30.0
REFUSED_RETRY_S = 5.0
RENEW_S = MAX_REST_S = 2.0
# Every ask repeats these tokens. Beyond so many, the request is better handed over afresh.
MAX_UNACKNOWLEDGED = 512
_FAR_S = 0.1  # of a round trip


class Link:
    """It sends the asks that stand in `reqs` for the requests that are open on it."""

    def __init__(
        self, number: int, reqs: RemoteReqs, hello: m.Hello, sessions: Iterator[int]
    ) -> None:
        self.number, self._reqs, self._hello, self._sessions = number, reqs, hello, sessions
        self._ids = itertools.count()
        self.entries: dict[int, int] = {}  # by request id
        self.model = self.release = ""
        self.round_trip_s = self.step_s = self.prefill_s = self.key_s = 0.0
        self.reset("no answer yet")

    def reset(self, reason: str) -> None:
        """Forgets the session. The drafter's leases free whatever it still holds."""
        self._reqs.detach(self._open_entries(), lost=True)
        self.entries = {}
        self.up, self.reason, self.limit = False, reason, ""
        self.is_translated = self._owes_description = False
        self.max_context = self.room = self.credit = 0
        self._session = next(self._sessions)
        self._opens: list[m.Open] = []
        self._closes: list[int] = []
        self.rest_s = self.rests_until = 0.0
        self._speak_at = self._opened_at = self._sent_at = 0.0
        self._unanswered_since: float | None = None
        self._lease_s = math.inf  # the shortest that a request may be on

    def _open_entries(self) -> Array:
        """By rising id."""
        return np.fromiter(self.entries.values(), np.int64, len(self.entries))

    @property
    def accepts_more(self) -> bool:
        has_room = self.up and len(self.entries) < self.room and self.credit > 0
        return has_room and sum(len(o.tokens) for o in self._opens) < m.MAX_TOKENS // 8

    def open(self, entry: int, excerpt: list[int], sampling: m.Sampling | None, salt: int) -> None:
        reqs, req, length = self._reqs, next(self._ids), int(self._reqs["length"][entry])
        self.entries[req] = entry
        reqs["link"][entry], reqs["id"][entry], reqs["is_lost"][entry] = self.number, req, False
        reqs["acknowledged"][entry], reqs["skipped"][entry] = length, length - len(excerpt)
        self.credit -= len(excerpt)
        self._opens.append(m.Open(req, length, excerpt, sampling, salt))

    def close(self, entry: int, *, lost: bool = False) -> None:
        req = int(self._reqs["id"][entry])
        del self.entries[req]
        self._reqs.detach(entry, lost=lost)
        self._opens = [opened for opened in self._opens if opened.req != req]
        self._closes.append(req)

    def outgoing(self, now: float, lease_s: float, due_s: float = 0.0) -> m.ToDrafter | None:
        """Call after handing over everything that has arrived."""
        patience = min(MAX_SILENCE_S, max(SILENCE_S, SILENCE_STEPS * self.step_s))
        if self._unanswered_since is not None and now - self._unanswered_since > patience:
            self.reset("silent")
        # A long step is coming, which the leases that the drafter has would not outlast.
        outgrown = self.up and lease_s > 1.5 * self._lease_s
        entries = self._entries_to_ask(math.inf if outgrown else now - RENEW_S)
        if now < self._speak_at and not (outgrown or len(entries) or self._opens or self._closes):
            return None
        self._speak_at = now + HEARTBEAT_S
        self._lease_s = lease_s if outgrown else min(lease_s, self._lease_s)
        if not self.up:
            # The tokenizer is large, so it goes only to a drafter that has just asked for it.
            described = self._hello.tokenizer if self._owes_description else None
            self._owes_description = False
            return replace(self._hello, session=self._session, tokenizer=described)
        update = m.TreeUpdate(self._session, now, lease_s, due_s, self._opens, self._closes)
        if len(entries):
            self._reqs.write_asks(entries, update)
        self._opens, self._closes, self._sent_at = [], [], now
        if update.opens:
            self._opened_at = now
        if self._unanswered_since is None:
            self._unanswered_since = now
        return update

    def _entries_to_ask(self, renew_before: float) -> Array:
        """During a long prefill no round mentions the requests, but they are still wanted."""
        reqs, entries = self._reqs, self._open_entries()
        if not len(entries):
            return entries
        stale = (reqs["depth"][entries] > 0) & (reqs["asked_at"][entries] < renew_before)
        entries = entries[reqs["is_unsent"][entries] | stale]
        behind = reqs["length"][entries] - reqs["acknowledged"][entries] > MAX_UNACKNOWLEDGED
        for entry in entries[behind].tolist():
            self.close(entry, lost=True)
        return entries[~behind]

    def receive(self, message: m.ToTarget, now: float, *, promptly: bool) -> None:
        """`promptly` says that the target was listening, so that `now` is the time of arrival."""
        if message.session != self._session:
            return
        if isinstance(message, m.Refusal) and message.reason == "describe":
            self._owes_description = True
        elif isinstance(message, m.Refusal):
            self.reset(f"{message.reason}: {message.detail}")
            self._speak_at = now + (0 if message.reason == "session" else REFUSED_RETRY_S)
        elif isinstance(message, m.Welcome):
            self._welcome(message, now)
        elif message.echo > self._sent_at:
            # Such a drafter would take all our asks for late ones, until the session ends.
            self.reset("nonsense: the drafter answered an update that we never sent")
            self._speak_at = now + HEARTBEAT_S
        elif self.up:
            self._unanswered_since = None
            self._note_load(message, now if promptly else None)
            self._note_trees(message)
            self.rest_s = min(message.rest_s, MAX_REST_S)
            self.rests_until = now + self.rest_s

    def _welcome(self, welcome: m.Welcome, now: float) -> None:
        if welcome.version not in self._hello.versions:
            self.reset(f"version: the drafter chose {welcome.version}, which we did not offer")
            self._speak_at = now + REFUSED_RETRY_S
        elif not self.up:
            self.up, self.reason, self._speak_at = True, "", now
            self.model, self.is_translated = welcome.model, welcome.translated
            self.release = welcome.release[:64]
            self.max_context = min(welcome.max_context, m.MAX_TOKENS // 2)

    def _note_load(self, message: m.Trees, arrived_at: float | None) -> None:
        self.step_s, self.prefill_s, self.limit = message.step_s, message.prefill_s, message.limit
        self.room, self.key_s = min(message.room, m.MAX_REQUESTS // 4), message.key_s
        if message.echo >= self._opened_at:
            self.credit = message.credit
        if arrived_at is not None:
            sample = max(0.0, arrived_at - message.echo - message.held_s)
            # One stall of either server must not make the drafter seem too far to wait for.
            sample = min(sample, 4 * self.round_trip_s + _FAR_S)
            # Queueing only ever adds to a sample, so believe a low one sooner.
            weight = 0.5 if sample < self.round_trip_s or not self.round_trip_s else 0.1
            self.round_trip_s += weight * (min(sample, MAX_SILENCE_S) - self.round_trip_s)

    def _note_trees(self, message: m.Trees) -> None:
        reqs = self._reqs
        unsent = self._opens[0].req if self._opens else math.inf
        for req in message.lost:
            if req in self.entries and req < unsent:
                reqs.detach(self.entries.pop(req), lost=True)
        if message.trees:
            trees = np.frombuffer(message.trees, m.TREE)
            reqs.take_trees(look_up(self.entries, trees["req"].tolist()), trees, message)

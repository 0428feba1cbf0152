"""The target's side of its conversation with one drafter."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol import v1
from sglang_spec.protocol.arrays import Array, look_up, ragged
from sglang_spec.protocol.remote_reqs import RemoteReqs

HEARTBEAT_S = 0.5
# A drafter is given up after this long, or this many of its own steps, without a word.
SILENCE_S, SILENCE_STEPS, MAX_SILENCE_S = 2.0, 50, 30.0
REFUSED_RETRY_S = 5.0
RENEW_S = 2.0
# Every ask repeats these tokens. Beyond so many, the request is better handed over afresh.
MAX_UNACKNOWLEDGED = 512


class Link:
    """It sends the asks that stand in `reqs` for the requests that are open on it."""

    def __init__(
        self, number: int, reqs: RemoteReqs, hello: m.Hello, sessions: Iterator[int]
    ) -> None:
        self.number, self._reqs, self._hello, self._sessions = number, reqs, hello, sessions
        self._ids = itertools.count()
        self.rows: dict[int, int] = {}  # by request id
        self.model = ""
        self.round_trip_s = self.step_s = self.prefill_s = 0.0
        self.reset("no answer yet")

    def reset(self, reason: str) -> None:
        """Forgets the session. The drafter's leases free whatever it still holds."""
        self._reqs.detach(self._open_rows(), lost=True)
        self.rows = {}
        self.up, self.reason, self.limit = False, reason, ""
        self.is_translated = self._owes_description = False
        self.max_context = self.room = self.credit = 0
        self._session = next(self._sessions)
        self._adapter: v1.DrafterAdapter | None = None
        self._opens: list[m.Open] = []
        self._closes: list[int] = []
        self._speak_at = self._opened_at = self._sent_at = 0.0
        self._unanswered_since: float | None = None
        self._lease_s = math.inf  # the shortest that a request may be on

    def _open_rows(self) -> Array:
        """By rising id."""
        return np.fromiter(self.rows.values(), np.int64, len(self.rows))

    @property
    def accepts_more(self) -> bool:
        has_room = self.up and len(self.rows) < self.room and self.credit > 0
        return has_room and sum(len(o.tokens) for o in self._opens) < m.MAX_TOKENS // 8

    def open(self, row: int, excerpt: list[int], sampling: m.Sampling | None, salt: int) -> None:
        reqs, req, length = self._reqs, next(self._ids), int(self._reqs.length[row])
        self.rows[req] = row
        reqs.link[row], reqs.id[row], reqs.lost[row] = self.number, req, False
        reqs.acknowledged[row], reqs.skipped[row] = length, length - len(excerpt)
        self.credit -= len(excerpt)
        self._opens.append(m.Open(req, length, excerpt, sampling, salt))

    def close(self, row: int, *, lost: bool = False) -> None:
        req = int(self._reqs.id[row])
        del self.rows[req]
        self._reqs.detach(row, lost=lost)
        self._opens = [opened for opened in self._opens if opened.req != req]
        self._closes.append(req)

    def outgoing(self, now: float, lease_s: float, due_s: float = 0.0) -> m.ToDrafter | None:
        """Call after handing over everything that has arrived."""
        patience = min(MAX_SILENCE_S, max(SILENCE_S, SILENCE_STEPS * self.step_s))
        if self._unanswered_since is not None and now - self._unanswered_since > patience:
            self.reset("silent")
        # A long step is coming, which the leases that the drafter has would not outlast.
        outgrown = self.up and lease_s > 1.5 * self._lease_s
        rows = self._rows_to_ask(math.inf if outgrown else now - RENEW_S)
        if now < self._speak_at and not (outgrown or len(rows) or self._opens or self._closes):
            return None
        self._speak_at = now + HEARTBEAT_S
        self._lease_s = lease_s if outgrown else min(lease_s, self._lease_s)
        if not self.up:
            # The tokenizer is large, so it goes only to a drafter that has just asked for it.
            described = self._hello.tokenizer if self._owes_description else None
            self._owes_description = False
            return replace(self._hello, session=self._session, tokenizer=described)
        update = m.TreeUpdate(self._session, now, lease_s, due_s, self._opens, self._closes)
        if len(rows):
            self._write_asks(update, rows)
        self._opens, self._closes, self._sent_at = [], [], now
        if update.opens:
            self._opened_at = now
        if self._unanswered_since is None:
            self._unanswered_since = now
        return self._adapter.to_wire(update) if self._adapter else update

    def _rows_to_ask(self, renew_before: float) -> Array:
        """During a long prefill no round mentions the requests, but they are still wanted."""
        reqs, rows = self._reqs, self._open_rows()
        if not len(rows):
            return rows
        stale = (reqs.depth[rows] > 0) & (reqs.asked_at[rows] < renew_before)
        rows = rows[reqs.unsent[rows] | stale]
        behind = reqs.length[rows] - reqs.acknowledged[rows] > MAX_UNACKNOWLEDGED
        for row in rows[behind].tolist():
            self.close(row, lost=True)
        return rows[~behind]

    def _write_asks(self, update: m.TreeUpdate, rows: Array) -> None:
        """Everything since the last acknowledgement goes again, so a lost ask mends itself."""
        reqs, asks = self._reqs, np.empty(len(rows), m.ASK)
        starts, lengths = reqs.acknowledged[rows], reqs.length[rows]
        # What was pending for a shorter text is no longer.
        pending = reqs.pending_count[rows] * (reqs.asked_length[rows] == lengths)
        asks["req"], asks["start"], asks["tokens"] = reqs.id[rows], starts, lengths - starts
        asks["depth"], asks["floor"] = reqs.depth[rows], reqs.floor[rows]
        asks["branch"], asks["outcomes"] = reqs.branch[rows], reqs.outcomes[rows]
        asks["pending"] = pending
        update.asks = asks.tobytes()
        owners, places = ragged(lengths - starts)
        update.tokens = reqs.at(rows[owners], starts[owners] + places).astype(m.TOKEN).tobytes()
        owners, places = ragged(pending)
        update.pending = reqs.pending[rows[owners], places].astype(m.TOKEN).tobytes()
        parents = reqs.pending_parents[rows[owners], places]
        update.pending_parents = parents.astype(m.PARENT).tobytes()
        reqs.unsent[rows], reqs.asked_at[rows] = False, update.sent_at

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
            if isinstance(message, m.Drafts):
                if self._adapter is None:
                    return
                message = self._adapter.from_wire(message)
            elif self._adapter:
                return
            self._unanswered_since = None
            self._note_load(message, now if promptly else None)
            self._note_trees(message)

    def _welcome(self, welcome: m.Welcome, now: float) -> None:
        if welcome.version not in self._hello.versions:
            self.reset(f"version: the drafter chose {welcome.version}, which we did not offer")
            self._speak_at = now + REFUSED_RETRY_S
        elif not self.up:
            self.up, self.reason, self._speak_at = True, "", now
            self.model, self.is_translated = welcome.model, welcome.translated
            self.max_context = min(welcome.max_context, m.MAX_TOKENS // 2)
            self._adapter = v1.DrafterAdapter() if welcome.version == 1 else None

    def _note_load(self, message: m.Trees, arrived_at: float | None) -> None:
        self.step_s, self.prefill_s, self.limit = message.step_s, message.prefill_s, message.limit
        self.room = min(message.room, m.MAX_REQUESTS // 4)
        if message.echo >= self._opened_at:
            self.credit = message.credit
        if arrived_at is not None:
            sample = max(0.0, arrived_at - message.echo - message.held_s)
            # Queueing only ever adds to a sample, so believe a low one sooner.
            weight = 0.5 if sample < self.round_trip_s or not self.round_trip_s else 0.1
            self.round_trip_s += weight * (min(sample, MAX_SILENCE_S) - self.round_trip_s)

    def _note_trees(self, message: m.Trees) -> None:
        reqs = self._reqs
        unsent = self._opens[0].req if self._opens else math.inf
        for req in message.lost:
            if req in self.rows and req < unsent:
                reqs.detach(self.rows.pop(req), lost=True)
        if not message.trees:
            return
        trees = np.frombuffer(message.trees, m.TREE)
        rows, lengths = look_up(self.rows, trees["req"].tolist()), trees["length"]
        usable = (rows >= 0) & (lengths >= reqs.acknowledged[rows]) & (lengths <= reqs.length[rows])
        reqs.acknowledged[rows[usable]] = lengths[usable]
        latest = usable & (lengths >= reqs.asked_length[rows]) & ~reqs.unsent[rows]
        latest &= reqs.asked_at[rows] <= message.echo
        reqs.done[rows[latest]] = trees["done"][latest] > 0
        reqs.take_trees(np.where(usable, rows, -1), trees, message)

"""The drafter's side of its conversations with all targets."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol import vocabulary
from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.draft_reqs import DraftReqs

P = TypeVar("P", bound=Hashable)  # a connection
MAX_SESSIONS = 1024
MAX_LEASE_S = 600.0
HANDSHAKE_LEASE_S = 60.0
REPLY_S = 0.1  # for which the answer to an update may wait for its trees
CLOCK_DRIFT_S = 1e-4  # the most, from one update to the next


@dataclasses.dataclass
class Capacity:
    """What the drafter can take on now. Its owner keeps this current."""

    requests: int  # over all targets; never more than at first
    max_context: int
    backlog: int  # unread prompt tokens, for each account
    tokens: int  # KV slots that are free for drafts
    slots: int  # that the server has
    step_s: float = 0.0
    prefill_s: float = 0.0
    limit: str = ""
    key_s: float = 0.0
    rest_s: float = 0.0


@dataclasses.dataclass(frozen=True)
class Adapter:
    name: str
    id: str  # new with each loading


@dataclasses.dataclass(eq=False)
class Session:
    id: int
    model: str
    expires_at: float
    identity: str  # the credential's name; empty if none is required
    # The sessions of one credential have one account and one share, so more of them gain nothing.
    account: int
    entries: dict[int, int] = dataclasses.field(default_factory=dict)  # by rising request id
    lost: list[int] = dataclasses.field(default_factory=list)
    last_opened: int = -1
    echo: float = 0.0
    read_at: float = 0.0
    clock_lead: float = math.inf  # of ours over the target's, with the quickest trip here
    reply_at: float = math.inf  # at the latest
    due_at: float = 0.0  # from when it wants to hear of every tree that grows
    is_translated: bool = False
    release: str = ""
    adapter: Adapter | None = None  # of LoRA, with which its drafts are made

    def open_entries(self) -> Array:
        return np.fromiter(self.entries.values(), np.int64, len(self.entries))


class DraftSessions(Generic[P]):
    """One session for each connection. Request ids mean nothing outside their session."""

    release = ""  # that targets are told of

    def __init__(self, model: str, fingerprint: list[int], capacity: Capacity) -> None:
        self._model, self._fingerprint, self.capacity = model, fingerprint, capacity
        self.reqs = DraftReqs(capacity.requests, capacity.max_context, capacity.slots)
        self.sessions: dict[P, Session] = {}
        self.session_of: dict[int, Session] = {}  # by entry
        self._accounts: dict[int, list[Session]] = {}
        self.served = np.zeros(MAX_SESSIONS)  # seconds that each account has had of late
        self.rows_drafted = np.zeros(MAX_SESSIONS, np.int64)  # by account, until they are counted
        # [vocabularies, our tokens], where targets have other ones. See `translation/pairs.py`.
        self.aliases = self.token_counts = np.ones((1, 1), np.int64)
        self.refusals: collections.Counter[str] = collections.Counter()
        self.new_entries: list[int] = []  # for the owner to look at
        self._replies: list[tuple[P, m.ToTarget]] = []
        self._adapter_for: Callable[[str], Adapter | None] = lambda _: None

    def use_adapters(self, by_identity: Callable[[str], Adapter | None]) -> None:
        """A session whose adapter changes ends, with its KV. Its target at once begins another."""
        self._adapter_for = by_identity
        for peer, session in list(self.sessions.items()):
            if session.adapter != by_identity(session.identity):
                self.end(peer)

    def receive(self, peer: P, message: m.ToDrafter, now: float, identity: str = "") -> None:
        """`identity` names the connection's credential. Without one it is its own account."""
        session = self.sessions.get(peer)
        if isinstance(message, m.Hello):
            self._replies.append((peer, self._greet(peer, message, now, identity)))
        elif session is None or session.id != message.session:
            self._replies.append((peer, m.Refusal(message.session, "session", "it has ended")))
        else:
            self._update(session, message, now)

    def _greet(self, peer: P, hello: m.Hello, now: float, identity: str) -> m.ToTarget:
        if m.VERSION not in hello.versions:
            detail = f"the drafter speaks version {m.VERSION}, and the target {hello.versions[:8]}"
            return self._refuse(hello, "version", detail)
        if not vocabulary.compatible(self._fingerprint, hello.vocabulary):
            detail = f"{self._model[-200:]} does not tokenize as {hello.model[-200:]} does"
            return self._refuse(hello, "tokenizer", detail)
        if peer not in self.sessions or self.sessions[peer].id != hello.session:
            self.end(peer)
            if len(self.sessions) >= MAX_SESSIONS:
                return self._refuse(hello, "full", f"the drafter has {MAX_SESSIONS} targets")
            account, expires_at = self._account(identity), now + HANDSHAKE_LEASE_S
            session = Session(hello.session, hello.model, expires_at, identity, account)
            session.release, session.adapter = hello.release[:64], self._adapter_for(identity)
            self.sessions[peer] = session
            self._accounts.setdefault(account, []).append(session)
        session, context = self.sessions[peer], self.capacity.max_context
        # With an adapter it is another model, for which PARSE has not been calibrated.
        model = self._model[-200:] + (f"+{session.adapter.name[:200]}" if session.adapter else "")
        return m.Welcome(session.id, m.VERSION, model, context, session.is_translated, self.release)

    def _account(self, identity: str) -> int:
        for number, sessions in self._accounts.items():
            if identity and sessions[0].identity == identity:
                return number
        number = min(set(range(len(self._accounts) + 1)) - set(self._accounts))
        # Level with the others, so that connecting again earns no head start.
        self.served[number] = min(self.served[list(self._accounts)], default=0.0)
        return number

    def _refuse(self, hello: m.Hello, reason: str, detail: str) -> m.Refusal:
        self.refusals[reason] += 1
        return m.Refusal(hello.session, reason, detail)

    def _update(self, session: Session, update: m.TreeUpdate, now: float) -> None:
        expires_at = now + min(update.lease_s, MAX_LEASE_S)
        session.expires_at, session.reply_at = expires_at, min(session.reply_at, now + REPLY_S)
        if update.sent_at >= session.echo:
            session.echo, session.read_at = update.sent_at, now
        session.clock_lead = min(session.clock_lead + CLOCK_DRIFT_S, now - update.sent_at)
        closed = {session.entries[req] for req in update.closes if req in session.entries}
        self._release(list(closed))  # first, to make room
        self._open(session, update.opens, expires_at)
        if not update.asks:
            session.reply_at = now
            return
        # The update may have lain unread during a step, and its deadline counts from its arrival.
        session.due_at = update.sent_at + session.clock_lead + update.due_s
        reqs, asks = self.reqs, np.frombuffer(update.asks, m.ASK)
        entries = look_up(session.entries, asks["req"].tolist())
        session.lost += asks["req"][entries < 0].tolist()
        ends = asks["start"] + asks["tokens"].astype(np.int64)
        gap = (entries >= 0) & (asks["start"] > reqs["length"][entries] + reqs["skipped"][entries])
        full = (ends - reqs["skipped"][entries] > self.capacity.max_context) | (ends > m.MAX_COUNT)
        self.drop(entries[gap].tolist(), "gap")
        self.drop(entries[(entries >= 0) & full & ~gap].tolist(), "context")
        entries[gap | full] = -1
        reqs["expires_at"][entries[entries >= 0]] = expires_at
        self._follow(session, entries, update)

    def _follow(self, session: Session, entries: Array, update: m.TreeUpdate) -> None:
        self.reqs.follow(entries, update, update.sent_at + session.clock_lead)

    def _open(self, session: Session, opens: list[m.Open], expires_at: float) -> None:
        shortage = None  # found only once, since finding it looks at every session
        for opened in opens:
            # Ids rise, so this is a repeat, or so late that its request was reported lost.
            if opened.req <= session.last_opened:
                continue
            session.last_opened = opened.req
            fits = 0 < len(opened.tokens) <= min(opened.length, self.capacity.max_context)
            if fits:
                shortage = shortage or self._shortage(session, len(opened.tokens))
            if reason := shortage if fits else "context":
                self.refusals[reason] += 1
                session.lost.append(opened.req)
                continue
            if len(self.reqs) >= self.capacity.requests:
                self._evict_for(session.account)
            entry = session.entries[opened.req] = self._add(session, opened, expires_at)
            self.session_of[entry] = session
            self.new_entries.append(entry)

    def _add(self, session: Session, opened: m.Open, expires_at: float) -> int:
        return self.reqs.open(opened, session.account, expires_at)

    def _shortage(self, session: Session, tokens: int) -> str | None:
        if len(session.entries) >= self._rooms()[session]:
            return "busy"
        if self._unread(session.account) >= self.capacity.backlog:
            return "pace"
        promised = (self.reqs["length"] - self.reqs["cached"]).sum()
        return "memory" if promised + tokens > self.capacity.tokens else None

    def _unread(self, account: int) -> int:
        return int(
            (self.reqs["length"] - self.reqs["cached"])[self.reqs["account"] == account].sum()
        )

    def _held(self) -> dict[int, int]:
        return {n: sum(len(s.entries) for s in sessions) for n, sessions in self._accounts.items()}

    @property
    def busy_accounts(self) -> int:
        """That hold a request, or 1."""
        return max(1, sum(map(bool, self._held().values())))

    def _rooms(self) -> dict[Session, int]:
        """All that is free, or else enough to draw level with whoever holds most.

        Accounts level with each other, and sessions with the others of their account.
        """
        if self.capacity.requests == 0:
            return dict.fromkeys(self.sessions.values(), 0)
        held, rooms = self._held(), {}
        free, most = self.capacity.requests - len(self.reqs), max(held.values(), default=0)
        for account, sessions in self._accounts.items():
            due = max(free, (most - held[account]) // 2)
            fullest = max(len(session.entries) for session in sessions)
            for session in sessions:
                rooms[session] = len(session.entries) + max(
                    due, (fullest - len(session.entries)) // 2
                )
        return rooms

    def _evict_for(self, account: int) -> None:
        held = self._held()
        greediest = max(held, key=held.__getitem__)
        sessions = self._accounts[greediest if held[greediest] > held[account] + 1 else account]
        victim = max(sessions, key=lambda session: len(session.entries))
        self.drop([next(reversed(victim.entries.values()))], "fairness")

    def drop(self, entries: list[int], reason: str) -> None:
        for entry in entries:
            self.refusals[reason] += 1
            self.session_of[entry].lost.append(int(self.reqs["id"][entry]))
        self._release(entries)

    def drop_all(self, reason: str) -> None:
        self.drop(list(self.session_of), reason)

    def _release(self, entries: list[int]) -> None:
        for entry in entries:
            session, req = self.session_of.pop(entry), int(self.reqs["id"][entry])
            del session.entries[req]
            self.reqs.release(entry)

    def end(self, peer: P) -> None:
        if session := self.sessions.pop(peer, None):
            self._release(list(session.entries.values()))
            self._accounts[session.account].remove(session)
            if not self._accounts[session.account]:
                del self._accounts[session.account]

    def expire(self, now: float) -> None:
        for peer in [peer for peer, s in self.sessions.items() if s.expires_at < now]:
            self.end(peer)
        expired = (self.reqs["size"] > 0) & (self.reqs["expires_at"] < now)
        self.drop(expired.nonzero()[0].tolist(), "lease")

    def outgoing(self, now: float) -> list[tuple[P, m.ToTarget]]:
        """A message takes both hosts' time, so news waits until it is complete or due."""
        replies, self._replies = self._replies, []
        reqs, rooms = self.reqs, dict[Session, int]()
        has_news = np.count_nonzero(reqs["is_unacknowledged"] | reqs["has_grown"])
        for peer, session in self.sessions.items():
            if session.lost or now >= session.reply_at or (has_news and self._is_due(session, now)):
                rooms = rooms or self._rooms()
                replies.append((peer, self._report(session, rooms[session], now)))
        return replies

    def _is_due(self, session: Session, now: float) -> bool:
        is_late = now + self.capacity.step_s >= session.due_at
        return self.reqs.has_news(session.open_entries(), is_late=is_late)

    def _report(self, session: Session, room: int, now: float) -> m.Trees:
        lost, session.lost, session.reply_at = session.lost, [], math.inf
        credit = max(0, self.capacity.backlog - self._unread(session.account))
        message = m.Trees(
            session.id,
            echo=session.echo,
            held_s=max(0.0, now - session.read_at),
            step_s=self.capacity.step_s,
            prefill_s=self.capacity.prefill_s,
            room=room,
            credit=min(math.ceil(credit / len(self._accounts[session.account])), m.MAX_COUNT),
            limit=self.capacity.limit,
            key_s=self.capacity.key_s,
            rest_s=self.capacity.rest_s,
            lost=lost[: m.MAX_REQUESTS],
        )
        records, forest = self.reqs.report(session.open_entries())
        self._in_their_tokens(session, records, forest).write(records, message)
        return message

    def _in_their_tokens(self, session: Session, records: Array, forest: Forest) -> Forest:
        return forest

"""The target's side of its conversation with one drafter."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.guesses import Node

HEARTBEAT_S = 0.5
# A drafter is given up after this long, or this many of its own steps, without a word.
SILENCE_S, SILENCE_STEPS, MAX_SILENCE_S = 2.0, 50, 30.0
REFUSED_RETRY_S = 5.0
RENEW_S = 2.0
MAX_NEW_NODES = 4096  # that a drafter may add to a request's tree between two commits
# Every Ask repeats these tokens. Beyond so many, the request is better handed over afresh.
MAX_UNACKNOWLEDGED = 512


class Wish(NamedTuple):
    """What to draft. See `messages.Ask`."""

    depth: int = 0
    floor: float = 0.0
    branch: bool = False
    outcomes: int = 0


class Track:
    """A request as one drafter knows it. `text` is the target's, and only ever grows."""

    def __init__(self, link: "Link", req: int, text: list[int], sent: int) -> None:
        self.link, self.req, self.text = link, req, text
        self.root = Node()
        self.length = self.acknowledged = len(text)  # `length` is where the root stands
        self.skipped = len(text) - sent
        self.wish = Wish()
        self.asked_at, self.asked_length = 0.0, -1
        self.ready = False  # the drafter has read the prompt
        self.done = False  # and has nothing more to say about the latest Ask
        self.lost = False
        self._allowance = MAX_NEW_NODES

    def advance(self) -> None:
        """Moves the root down to the end of the text."""
        for token in self.text[self.length :]:
            self.root = self.root.child(token)
            self._allowance = MAX_NEW_NODES
        self.length = len(self.text)

    def learn(self, draft: m.Draft, vocab_size: int) -> None:
        if draft.length > self.length:
            return
        self.acknowledged = max(self.acknowledged, draft.length)
        self.ready = self.ready or bool(draft.guesses)
        if self.length - draft.length > m.MAX_PATH:
            return
        since = self.text[draft.length : self.length]
        for guess in draft.guesses:
            if guess.path[: len(since)] != since or self._allowance <= 0:
                continue
            self._allowance -= 1 + len(guess.path)
            node = self.root
            for token in guess.path[len(since) :]:
                node = node.child(token)
            node.candidates = _usable(guess, vocab_size)


def _usable(guess: m.Guess, vocab_size: int) -> list[tuple[int, float]]:
    """Real, distinct tokens whose confidences add up to 1 at most."""
    unique = dict(zip(guess.tokens, guess.confidences, strict=False))
    total = sum(unique.values())
    if total <= 1 and max(unique, default=0) < vocab_size:
        return list(unique.items())
    scale = 1 / max(1.0, total)
    return [(token, p * scale) for token, p in unique.items() if token < vocab_size]


class Link:
    def __init__(self, hello: m.Hello, sessions: Iterator[int], vocab_size: int) -> None:
        self._hello, self._sessions, self._vocab_size = hello, sessions, vocab_size
        self._ids = itertools.count()
        self.tracks: dict[int, Track] = {}
        self.model = ""
        self.round_trip_s = self.step_s = self.prefill_s = 0.0
        self.reset("no answer yet")

    def reset(self, reason: str) -> None:
        """Forgets the session. The drafter's leases free whatever it still holds."""
        for track in self.tracks.values():
            track.lost = True
        self.tracks = {}
        self.up, self.reason = False, reason
        self.max_context = self.room = self.credit = 0
        self._session = next(self._sessions)
        self._update = m.Update(self._session, 0, 0)
        self._speak_at = self._opened_at = self._sent_at = 0.0
        self._unanswered_since: float | None = None
        self._lease_s = math.inf  # the shortest that a request may be on

    @property
    def accepts_more(self) -> bool:
        fits = sum(len(o.tokens) for o in self._update.opens) < m.MAX_TOKENS // 8
        return self.up and len(self.tracks) < self.room and self.credit > 0 and fits

    def open(
        self, text: list[int], excerpt: list[int], sampling: m.Sampling | None, salt: int
    ) -> Track:
        track = Track(self, next(self._ids), text, len(excerpt))
        self.tracks[track.req] = track
        self.credit -= len(excerpt)
        self._update.opens.append(m.Open(track.req, len(text), excerpt, sampling, salt))
        return track

    def ask(
        self, track: Track, wish: Wish, pending: tuple[list[int], list[int]] = ([], [])
    ) -> None:
        """Everything since the last acknowledgement goes again, so a lost Ask mends itself."""
        start = track.acknowledged
        if track.lost or track.length - start > MAX_UNACKNOWLEDGED:
            self.close(track)
            return
        track.wish, track.done, track.asked_length = wish, wish.depth == 0, track.length
        tokens = track.text[start : track.length]
        self._update.asks.append(m.Ask(track.req, start, tokens, *wish, *pending))

    def close(self, track: Track) -> None:
        track.lost = True
        if self.tracks.pop(track.req, None) is not None:
            self._update.opens = [o for o in self._update.opens if o.req != track.req]
            self._update.closes.append(track.req)

    def outgoing(self, now: float, lease_s: float) -> m.ToDrafter | None:
        """Call after handing over everything that has arrived."""
        patience = min(MAX_SILENCE_S, max(SILENCE_S, SILENCE_STEPS * self.step_s))
        if self._unanswered_since is not None and now - self._unanswered_since > patience:
            self.reset("silent")
        update = self._update
        # A long step is coming, which the leases that the drafter has would not outlast.
        outgrown = self.up and lease_s > 1.5 * self._lease_s
        if outgrown or not update.asks:
            self._renew_leases(math.inf if outgrown else now - RENEW_S)
        if now < self._speak_at and not (outgrown or update.opens or update.asks or update.closes):
            return None
        self._speak_at = now + HEARTBEAT_S
        self._lease_s = lease_s if outgrown else min(lease_s, self._lease_s)
        if not self.up:
            return replace(self._hello, session=self._session)
        self._update = m.Update(self._session, 0, 0)
        update.sent_at = self._sent_at = now
        update.lease_s = lease_s
        for ask in update.asks:
            if ask.req in self.tracks:
                self.tracks[ask.req].asked_at = now
        if update.opens:
            self._opened_at = now
        if self._unanswered_since is None:
            self._unanswered_since = now
        return update

    def _renew_leases(self, asked_before: float) -> None:
        """During a long prefill no round mentions the requests, but they are still wanted."""
        named = {ask.req for ask in self._update.asks}
        for track in list(self.tracks.values()):
            if track.wish.depth and track.asked_at < asked_before and track.req not in named:
                self.ask(track, track.wish)

    def receive(self, message: m.ToTarget, now: float, *, promptly: bool) -> None:
        """`promptly` says that the target was listening, so that `now` is the time of arrival."""
        if message.session != self._session:
            return
        if isinstance(message, m.Refusal):
            self.reset(f"{message.reason}: {message.detail}")
            self._speak_at = now + (0 if message.reason == "session" else REFUSED_RETRY_S)
        elif isinstance(message, m.Welcome):
            self._welcome(message, now)
        elif message.echo > self._sent_at:
            # Such a drafter would take all our Asks for late ones, until the session ends.
            self.reset("nonsense: the drafter answered an update that we never sent")
            self._speak_at = now + HEARTBEAT_S
        elif self.up:
            self._unanswered_since = None
            self._note_load(message, now if promptly else None)
            self._note_drafts(message)

    def _welcome(self, welcome: m.Welcome, now: float) -> None:
        if welcome.version not in self._hello.versions:
            self.reset(f"version: the drafter chose {welcome.version}, which we did not offer")
            self._speak_at = now + REFUSED_RETRY_S
        elif not self.up:
            self.up, self.reason, self._speak_at = True, "", now
            self.model = welcome.model
            self.max_context = min(welcome.max_context, m.MAX_TOKENS // 2)

    def _note_load(self, message: m.Drafts, arrived_at: float | None) -> None:
        self.step_s, self.prefill_s = message.step_s, message.prefill_s
        self.room = min(message.room, m.MAX_REQUESTS // 4)
        if message.echo >= self._opened_at:
            self.credit = message.credit
        if arrived_at is not None:
            sample = max(0.0, arrived_at - message.echo - message.held_s)
            # Queueing only ever adds to a sample, so believe a low one sooner.
            weight = 0.5 if sample < self.round_trip_s or not self.round_trip_s else 0.1
            self.round_trip_s += weight * (min(sample, MAX_SILENCE_S) - self.round_trip_s)

    def _note_drafts(self, message: m.Drafts) -> None:
        for req in message.lost:
            if req in self.tracks:
                self.tracks.pop(req).lost = True
        for draft in message.drafts:
            if track := self.tracks.get(draft.req):
                track.learn(draft, self._vocab_size)
                if draft.length == track.length and message.echo >= track.asked_at:
                    track.done = draft.done

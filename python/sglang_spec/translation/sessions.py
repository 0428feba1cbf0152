"""The drafter's sessions, with translation at their edge. All behind it sees only its own tokens.

A request's `skipped` takes up the difference in length, so lengths on the wire stay the target's.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol import vocabulary
from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.sessions import Capacity, DraftSessions, P, Session
from sglang_spec.translation import chat
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.translation.pairs import Pair, Pairs
from sglang_spec.translation.texts import TranslatedTexts

T = TypeVar("T")
BYTES_PER_S = 2**20  # of text that is translated for one identity, and as many in a burst
_ASK_BYTES = 16  # an ask costs about as much as so many
_MOST_BYTES_PER_TOKEN = 8  # on average over a prompt. A longer one loses its middle.
_PROMPT_SHARE = 0.75  # of the context, so that the answer has room


class _Foreign(NamedTuple):
    pair: Pair
    template: m.TokenizerData


class TranslatingSessions(DraftSessions[P]):
    def __init__(
        self, model: str, fingerprint: list[int], capacity: Capacity, pairs: Pairs
    ) -> None:
        super().__init__(model, fingerprint, capacity)
        self._pairs, self._texts = pairs, TranslatedTexts(self.reqs, pairs.own)
        self._foreign: weakref.WeakKeyDictionary[Session, _Foreign] = weakref.WeakKeyDictionary()
        self._allowances: dict[str, tuple[float, float]] = {}  # by identity: bytes, and when

    def _greet(self, peer: P, hello: m.Hello, now: float, identity: str) -> m.ToTarget:
        known = self.sessions.get(peer)
        if known and known.id == hello.session:
            return super()._greet(peer, replace(hello, vocabulary=self._fingerprint), now, identity)
        is_kin = vocabulary.compatible(self._fingerprint, hello.vocabulary)
        if is_kin or not (hello.can_describe and m.VERSION in hello.versions):
            return super()._greet(peer, hello, now, identity)
        if hello.tokenizer is None:
            return m.Refusal(hello.session, "describe", "the drafter has another tokenizer")
        self.end(peer)
        in_use = {self._foreign[s].pair.number for s in self.sessions.values() if s.is_translated}
        try:
            pair = self._pairs.find(hello.tokenizer, in_use, now)
        except LookupError as error:
            return self._refuse(hello, "full", str(error))
        answer = super()._greet(peer, replace(hello, vocabulary=self._fingerprint), now, identity)
        if pair and isinstance(answer, m.Welcome):
            session = self.sessions[peer]  # which need not keep a copy of the vocabulary
            template = replace(hello.tokenizer, spellings=b"", lengths=b"")
            self._foreign[session] = _Foreign(pair, template)
            self.aliases, self.token_counts = self._pairs.maps
            answer.translated = session.is_translated = True
        return answer

    def _update(self, session: Session, update: m.TreeUpdate, now: float) -> None:
        if session.is_translated:
            left, since = self._allowances.get(session.identity, (BYTES_PER_S, now))
            left = min(BYTES_PER_S, left + (now - since) * BYTES_PER_S)
            self._allowances[session.identity] = left, now
        super()._update(session, update, now)

    def _spend(self, session: Session, size: int) -> float:
        """Returns what is left of the allowance."""
        left, since = self._allowances[session.identity]
        self._allowances[session.identity] = left - size, since
        return left - size

    def _shortage(self, session: Session, tokens: int) -> str | None:
        if session.is_translated and self._spend(session, 0) <= 0:
            return "pace"
        return super()._shortage(session, tokens)

    def _add(self, session: Session, opened: m.Open, expires_at: float) -> int:
        if not session.is_translated:
            return super()._add(session, opened, expires_at)
        pair, template = self._foreign[session]
        most = _MOST_BYTES_PER_TOKEN * len(opened.tokens) + m.MAX_TURN_BYTES
        text = bytes(_both_ends(pair.theirs.spell(opened.tokens), most))
        text = bytes(_both_ends(chat.rewrite(text, template, self._pairs.template), most))
        self._spend(session, len(text))
        most = int(_PROMPT_SHARE * self.capacity.max_context) + 1
        tokens = list(_both_ends(self._pairs.own.encode(text), most)) or [0]
        entry = super()._add(session, replace(opened, tokens=tokens), expires_at)
        self.reqs["vocabulary"][entry] = pair.number
        self._texts.tails.pop(entry, None)
        return entry

    def _follow(self, session: Session, entries: Array, update: m.TreeUpdate) -> None:
        """Commits the asks' tokens itself, and hands on asks that have none."""
        if not session.is_translated:
            return super()._follow(session, entries, update)
        reqs, pair = self.reqs, self._foreign[session].pair
        asks = np.frombuffer(update.asks, m.ASK).copy()
        ends = asks["start"] + asks["tokens"].astype(np.int64)
        new = ends - reqs["length"][entries] - reqs["skipped"][entries]
        grown = (
            (entries >= 0) & (new > 0) & (reqs["asked_at"][entries] <= update.sent_at)
        ).nonzero()[0]
        tokens, stops = np.frombuffer(update.tokens, m.TOKEN), asks["tokens"].cumsum()
        pending = np.frombuffer(update.pending, m.TOKEN)
        size = pair.size_of(tokens) + pair.size_of(pending) + _ASK_BYTES * len(asks)
        # One long prompt may overdraw the allowance, and must not cost the other requests.
        if self._spend(session, 0) - size < -BYTES_PER_S:
            return self.drop(entries[entries >= 0].tolist(), "pace")
        self._spend(session, size)
        if len(grown):
            spellings = pair.theirs.spell_each(tokens.tolist())
            spans = zip(stops[grown].tolist(), new[grown].tolist(), strict=True)
            additions = (b"".join(spellings[stop - count : stop]) for stop, count in spans)
            extend = functools.partial(self._texts.extend, max_context=self.capacity.max_context)
            fits = np.fromiter(map(extend, entries[grown].tolist(), additions), bool, len(grown))
            self.drop(entries[grown[~fits]].tolist(), "context")
            entries[grown[~fits]], grown = -1, grown[fits]
            self._texts.hold_tails(
                entries[grown], pair.theirs, self._pairs.maps.counts[pair.number]
            )
            reqs["skipped"][entries[grown]] = ends[grown] - reqs["length"][entries[grown]]
        tails = [self._texts.tails.get(entry, b"") for entry in entries.tolist()]
        sure = np.ones(len(pending), m.CONFIDENCE).tobytes()
        theirs = Forest.read(asks["pending"], update.pending_parents, update.pending, sure)
        ours = pair.inward(theirs, tails, m.MAX_PENDING)
        asks["start"], asks["tokens"], asks["pending"] = ends, 0, ours.counts
        # The token that covers a tail takes up a level of the draft.
        asks["depth"] += np.array(list(map(bool, tails))) & (asks["depth"] % m.MAX_DEPTH > 0)
        update = replace(update, asks=asks.tobytes(), tokens=b"", pending=ours.tokens.tobytes())
        update.pending_parents = ours.parents.tobytes()
        return super()._follow(session, entries, update)

    def _in_their_tokens(self, session: Session, records: Array, forest: Forest) -> Forest:
        if not (session.is_translated and len(forest.tokens)):
            return forest
        tails = [
            self._texts.tails.get(session.entries[req], b"") for req in records["req"].tolist()
        ]
        most = min(m.MAX_NODES, m.MAX_MESSAGE_NODES // len(records))
        return self._foreign[session].pair.outward(forest, tails, most)


def sessions_for(
    model: str, tokenizer: Any, vocab_size: int, capacity: Capacity
) -> DraftSessions[Any]:
    fingerprint, data = vocabulary.fingerprint_of(tokenizer), describe_tokenizer(tokenizer)
    if data is None:
        return DraftSessions(model, fingerprint, capacity)
    pairs = Pairs(data, vocab_size, tokenizer.eos_token_id)
    return TranslatingSessions(model, fingerprint, capacity, pairs)


def _both_ends(items: Sequence[T], size: int) -> Sequence[T]:
    head = size // 6
    return items if len(items) <= size else [*items[:head], *items[head - size :]]

"""The drafter's sessions, with translation at their edge. All behind it sees only its own tokens.

`DraftReqs.skipped` takes up the difference in length, so lengths on the wire stay the target's.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from sglang_spec.protocol import messages as m
from sglang_spec.protocol import vocabulary
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.sessions import Capacity, DraftSessions, P, Session
from sglang_spec.translation import chat
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.translation.pairs import DIRECT, Alignment, Pair, Pairs
from sglang_spec.translation.texts import TranslatedTexts
from sglang_spec.translation.trees import retokenize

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
        self._numbers = self.reqs.column(DIRECT)  # of the target's vocabulary
        self._allowances: dict[str, tuple[float, float]] = {}  # by identity: bytes, and when

    def _greet(self, peer: P, hello: m.Hello, now: float, identity: str) -> m.ToTarget:
        known = self.sessions.get(peer)
        if known and known.id == hello.session:
            return super()._greet(peer, replace(hello, vocabulary=self._fingerprint), now, identity)
        is_kin = vocabulary.compatible(self._fingerprint, hello.vocabulary)
        if is_kin or not (hello.can_describe and 2 in hello.versions):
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
        row = super()._add(session, replace(opened, tokens=tokens), expires_at)
        self._numbers[row] = pair.number
        self._texts.tails.pop(row, None)
        return row

    def _follow(self, session: Session, rows: Array, update: m.TreeUpdate) -> None:
        """Commits the asks' tokens itself, and hands on asks that have none."""
        if not session.is_translated:
            return super()._follow(session, rows, update)
        reqs, pair = self.reqs, self._foreign[session].pair
        asks = np.frombuffer(update.asks, m.ASK).copy()
        ends = asks["start"] + asks["tokens"].astype(np.int64)
        new = ends - reqs.length[rows] - reqs.skipped[rows]
        grown = ((rows >= 0) & (new > 0) & (reqs.asked_at[rows] <= update.sent_at)).nonzero()[0]
        tokens, stops = np.frombuffer(update.tokens, m.TOKEN), asks["tokens"].cumsum()
        pending = np.frombuffer(update.pending, m.TOKEN)
        size = pair.size_of(tokens) + pair.size_of(pending) + _ASK_BYTES * len(asks)
        # One long prompt may overdraw the allowance, and must not cost the other requests.
        if self._spend(session, 0) - size < -BYTES_PER_S:
            return self.drop(rows[rows >= 0].tolist(), "pace")
        self._spend(session, size)
        if len(grown):
            spellings = pair.theirs.spell_each(tokens.tolist())
            spans = zip(stops[grown].tolist(), new[grown].tolist(), strict=True)
            additions = [b"".join(spellings[stop - count : stop]) for stop, count in spans]
            overlong = self._texts.extend(rows[grown], additions, self.capacity.max_context)
            self.drop(rows[grown[overlong]].tolist(), "context")
            rows[grown[overlong]], grown = -1, grown[~overlong]
            self._texts.hold_tails(rows[grown], pair.theirs, self._pairs.maps.counts[pair.number])
            reqs.skipped[rows[grown]] = ends[grown] - reqs.length[rows[grown]]
        tails = [self._texts.tails.get(row, b"") for row in rows.tolist()]
        ours = self._pending(update, asks["pending"], tails, pair)
        asks["start"], asks["tokens"] = ends, 0
        asks["pending"], parents, pending_tokens, _ = ours.to_buffers(len(asks))
        # The token that covers a tail takes up a level of the draft.
        asks["depth"] += np.array(list(map(bool, tails))) & (asks["depth"] % m.MAX_DEPTH > 0)
        buffers = {"tokens": b"", "pending": pending_tokens, "pending_parents": parents}
        return super()._follow(session, rows, replace(update, asks=asks.tobytes(), **buffers))

    def _pending(
        self, update: m.TreeUpdate, counts: Array, tails: list[bytes], pair: Pair
    ) -> Forest:
        """The trees under verification in our tokens, each below a node for its request's tail."""
        if not (update.pending or any(tails)):
            return Forest.empty()
        trees = Forest.from_buffers(counts, update.pending_parents, update.pending)
        owners, none = np.arange(len(tails)), np.full(len(tails), -1)
        roots = Forest(owners, none, none, np.ones(len(tails)), none)
        trees.parent[:] = np.where(trees.parent < 0, trees.owner, trees.parent + len(tails))
        spellings = tails + pair.theirs.spell_each(trees.token.tolist())
        return retokenize(roots.extended(trees), spellings, self._pairs.own, m.MAX_PENDING)

    def _report(self, session: Session, room: int, now: float) -> m.ToTarget:
        message = super()._report(session, room, now)
        if not (session.is_translated and isinstance(message, m.Trees) and message.tokens):
            return message
        records, own = np.frombuffer(message.trees, m.TREE).copy(), self._pairs.own
        ours = Forest.from_buffers(
            records["nodes"], message.parents, message.tokens, message.confidences
        )
        spellings = own.spell_each(ours.token.tolist())
        rows, tops = look_up(session.rows, records["req"].tolist()), (ours.parent < 0).nonzero()[0]
        for node, row in zip(tops.tolist(), rows[ours.owner[tops]].tolist(), strict=True):
            spellings[node] = spellings[node].removeprefix(self._texts.tails.get(row, b""))
        most = min(m.MAX_NODES, m.MAX_MESSAGE_NODES // len(records))
        trees = retokenize(ours, spellings, self._foreign[session].pair.theirs, most)
        buffers = trees.to_buffers(len(records))
        records["nodes"], message.parents, message.tokens, message.confidences = buffers
        message.trees = records.tobytes()
        return message

    def align(self, rows: Array, nodes: Array) -> Alignment | None:
        """For a pass with these requests and first nodes. None if it has nothing translated."""
        if not self._foreign or not (numbers := self._numbers[rows]).any():
            return None
        reqs, forest, maps = self.reqs, self.reqs.forest, self._pairs.maps
        shifts = np.zeros(nodes.shape, np.int64)
        if reqs.sampling[rows, 0].any():
            tokens = forest.token.clip(max=maps.counts.shape[1] - 1)
            extra = maps.counts[self._numbers[forest.owner], tokens] - 1
            drafted = forest.position >= reqs.length[forest.owner]
            shifts = forest.along_paths(np.add, extra * drafted)[nodes]
            for place, row in enumerate(rows.tolist()):
                if numbers[place] and (tail := self._texts.tails.get(row)):
                    theirs = self._foreign[self.session_of[row]].pair.theirs
                    shifts[place] -= len(theirs.encode_word(tail))
        return Alignment(maps, numbers, shifts)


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

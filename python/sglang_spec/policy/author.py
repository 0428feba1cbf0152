"""PARSE: gets a whole answer from a drafter.

It needs nothing new of the protocol: each token that the drafter guesses is committed back to it.
"""

import dataclasses
from collections.abc import Callable

from sglang_spec.policy.dispatch import Dispatcher
from sglang_spec.policy.request import Request
from sglang_spec.protocol.link import Wish
from sglang_spec.protocol.messages import MAX_PATH

DEPTH = MAX_PATH // 2 - 1
# A drafter is given up once it lags the target's own pace by this many steps.
PATIENCE_STEPS = 40
# Given the draft and how much of it is checked: its length if it ends within the rest, or None.
Ending = Callable[[list[int], int], int | None]


class Author:
    def __init__(
        self, request: Request, dispatcher: Dispatcher, longest: int, model: str | None = None
    ) -> None:
        """With a `model`, no other may write the draft."""
        text = list(request.text)
        self._copy = dataclasses.replace(request, text=text, exclusion=None, draft_model=model)
        self._dispatcher, self._longest = dispatcher, longest
        self._patience, self._polled_at = float(PATIENCE_STEPS), 0.0
        self._shunned = False  # its drafter has been late again and again
        self.draft: list[int] = []
        self.is_complete = False
        self.failure: str | None = None

    def prepare(self, now: float) -> None:
        """Lets the drafter read the prompt while the target does."""
        self._place(now)
        self._dispatcher.ask(self._copy, Wish(1))

    def poll(self, first: int, ending: Ending, step_s: float, now: float) -> None:
        """`first` is the answer's first token, which the target's prefill has picked."""
        copy = self._copy
        if len(copy.text) == copy.prompt_length:
            copy.commit([first])
        self._place(now)
        new = self._guessed()
        checked = len(self.draft)
        self.draft += new
        copy.commit(new)
        # The time of a long round is not the drafter's: it had finished what it was asked for.
        waited = min(2.0, (now - (self._polled_at or now)) / step_s)
        self._patience = min(PATIENCE_STEPS, self._patience + len(new) - waited)
        self._polled_at, track = now, copy.track
        if (end := ending(self.draft, checked)) is not None:
            self.draft, self.is_complete = self.draft[:end], True
        elif track and track.root.candidates == []:  # it has no idea how to go on
            self.is_complete = True
        elif track and track.asked_length < track.length:
            track.link.ask(track, Wish(DEPTH))
        self.failure = self._failure()
        if self.is_complete or self.failure:
            self.close()

    def close(self) -> None:
        self._copy.release()

    def _place(self, now: float) -> None:
        if self._copy.track is None:
            self._dispatcher.place(self._copy, 1.0, 0.0, now)
            self._shunned = bool(self._copy.drafter and self._copy.drafter.whole_breaker.is_open)

    def _guessed(self) -> list[int]:
        node, tokens = self._copy.track and self._copy.track.root, []
        while node and node.candidates:
            tokens.append(node.candidates[0][0])
            node = node.children.get(tokens[-1])
        return tokens

    def _failure(self) -> str | None:
        track, drafter = self._copy.track, self._copy.drafter
        if len(self.draft) > self._longest or (track and track.skipped):
            return "overlong"
        if track is None or drafter is None:
            # One that has room is only reading other prompts, which it will soon have done.
            drafters = self._dispatcher.pool.drafters.values()
            links = (d.link for d in drafters if d.runs(self._copy.draft_model))
            soon = any(link.up and len(link.tracks) < link.room for link in links)
            return None if soon and self._patience > 0 else "no_drafter"
        if self.is_complete or self._patience <= 0:
            drafter.whole_breaker.note_wait(in_time=self.is_complete)
        if self.is_complete:
            return None
        if track.lost:
            return "drafter_lost"
        return "drafter_slow" if self._shunned or self._patience <= 0 else None

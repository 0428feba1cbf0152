"""PARSE: gets a whole answer from a drafter.

It needs nothing new of the protocol: each token that the drafter guesses is committed back to it.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from sglang_spec.policy.target.compression import TimeToRead
from sglang_spec.policy.target.drafters import Drafter, Drafters
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.protocol.messages import MAX_COUNT, MAX_DEPTH
from sglang_spec.protocol.remote_reqs import REMOTE

# A drafter is given up once it lags the target's own pace by this many steps.
PATIENCE_STEPS = 40
# Given the draft and how much of it is checked: its length if it ends within the rest, or None.
Ending = Callable[[list[int], int], int | None]


class AnswerDrafter:
    def __init__(
        self, request: TargetReq, drafters: Drafters, longest: int, model: str | None = None
    ) -> None:
        """With a `model`, no other may write the draft."""
        self._drafters, self._requests = drafters, drafters.requests
        self.longest = longest
        copy = dataclasses.replace(
            request, exclusion=None, is_whole_answer=True, draft_model=model, max_length=MAX_COUNT
        )
        self._entries, self._model = np.array([self._requests.admit(copy)]), model
        self._has_first = len(request.text) > request.prompt_length
        self._drafter: Drafter | None = None
        self._patience, self._polled_at = float(PATIENCE_STEPS), 0.0
        self._shunned = False  # its drafter has been late again and again
        self.draft: list[int] = []
        self.is_complete = False
        self.failure: str | None = None

    def prepare(self, now: float) -> None:
        """Lets the drafter read the prompt while the target does."""
        self._place(now)
        self._requests.ask(self._entries, 1)

    def poll(self, first: int, ending: Ending, step_s: float, now: float) -> None:
        """`first` is the answer's first token, which the target's prefill has picked."""
        if not self._has_first:
            self._has_first = True
            self._commit([first])
        self._place(now)
        chain, checked = self._requests.likeliest_chain(self._entries[0], REMOTE), len(self.draft)
        new = [token for token, _ in chain]
        self.draft += new
        self._commit(new)
        # The time of a long round is not the drafter's: it had finished what it was asked for.
        waited = min(2.0, (now - (self._polled_at or now)) / step_s)
        self._patience = min(PATIENCE_STEPS, self._patience + len(new) - waited)
        self._polled_at, entries = now, self._entries
        if (end := ending(self.draft, checked)) is not None:
            self.draft, self.is_complete = self.draft[:end], True
        elif self._requests["asked_length"][entries] < self._requests["length"][entries]:
            self._requests.ask(entries, MAX_DEPTH)
        self.failure = self._failure()
        if self.is_complete or self.failure:
            self.rest()

    def rest(self) -> None:
        """The drafter stops writing, and keeps its KV until `close`."""
        self._requests.ask(self._entries, 0)

    def close(self) -> None:
        for entry in self._entries.tolist():
            self._drafters.release(entry)
        self._entries = self._entries[:0]

    def _commit(self, tokens: list[int]) -> None:
        self._requests.append(self._entries[0], tokens)

    def _place(self, now: float) -> None:
        if self._drafter is None:
            self._drafters.place(self._entries, 1.0, TimeToRead(0.0, 0.0), now)
            self._drafter = self._drafters.by_number.get(self._requests["link"][self._entries[0]])
            self._shunned = bool(self._drafter and self._drafter.whole_breaker.is_open)

    def _failure(self) -> str | None:
        if len(self.draft) > self.longest or self._requests["skipped"][self._entries]:
            return "overlong"
        if self._drafter is None:
            # One that has room is only reading other prompts, which it will soon have done.
            links = (d.link for d in self._drafters if d.writes_answers(self._model))
            soon = any(link.up and len(link.entries) < link.room for link in links)
            return None if soon and self._patience > 0 else "no_drafter"
        if self.is_complete or self._patience <= 0:
            self._drafter.whole_breaker.note_wait(in_time=self.is_complete)
        if self.is_complete:
            return None
        if self._requests["is_lost"][self._entries]:
            return "drafter_lost"
        return "drafter_slow" if self._shunned or self._patience <= 0 else None

"""SGLang's grammars, as the policy that fits drafts to them sees them."""

import functools
from typing import Any

import numpy as np

from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.policy.target.round import Round
from sglang_spec.policy.target.spelling import Speller, Spellings
from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.target.results import Progress
from sglang_spec.srt.target.stops import stop_tokens


class RequestGrammar:
    def __init__(self, req: Any, speller: Speller) -> None:
        self._grammar, self.speller = req.grammar, speller
        self._ends = stop_tokens(req)
        # What follows an ignored end depends on the grammar's backend, so no draft goes past one.
        self._undrafted = self._ends if req.sampling_params.ignore_eos else frozenset()
        self._mask = req.grammar.allocate_vocab_mask(req.vocab_size, 1, "cpu")
        is_open = self._mask is None  # a reasoning parser's, with no grammar in it
        self._words = (
            np.empty(req.vocab_size // 32 + 1, np.int32) if is_open else self._mask.numpy()
        )

    def allowed(self) -> Array:
        self._words.fill(-1)  # while a model reasons, its grammar leaves the mask as it is
        if self._mask is not None:
            self._grammar.fill_vocab_mask(self._mask, 0)
        words = self._words.flatten()
        for token in self._undrafted:
            words.view(np.uint32)[token // 32 : token // 32 + 1] &= ~np.uint32(1 << token % 32)
        return words

    def accept(self, token: int) -> bool:
        if token in self._ends:
            return False
        self._grammar.accept_token(token)
        if ended := self._grammar.is_terminated():
            self.rollback()
        return not ended

    def rollback(self) -> None:
        self._grammar.rollback(1)


class GrammarDrafts:
    def __init__(self, tokenizer: Any, requests: RequestTable) -> None:
        self._tokenizer, self._requests = tokenizer, requests

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings(
            functools.partial(self._tokenizer.encode, add_special_tokens=False),
            lambda token: self._tokenizer.decode([token], skip_special_tokens=True),
        )

    def of(self, progress: Progress, round_: Round) -> dict[int, RequestGrammar]:
        """By place, for the requests that have room for drafts. Each is at its text's end."""
        progress.advance_grammars()
        (tokens, counts), grammars = progress.read(), {}
        for place in self._requests.room(round_.entries).nonzero()[0].tolist():
            req = progress.reqs[place]
            if req.grammar is None or req.grammar.finished or req.grammar.is_terminated():
                continue
            if "spectre_grammar" not in req.__dict__:
                req.spectre_grammar = RequestGrammar(req, Speller(self._spellings))
            speller = (own := req.spectre_grammar).speller
            latest = tokens[place, max(0, speller.length - len(req.output_ids)) : counts[place]]
            speller.read([*req.output_ids[speller.length :], *latest.tolist()])
            grammars[place] = own
        return grammars

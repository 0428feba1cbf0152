"""A step from its launch until SGLang has taken its tokens.

With the overlap scheduler, that is after the next launch. So the next step starts from what
SGLang knows of each request, plus the tokens of the one step that is still in flight.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType

from sglang_spec.policy.target.round import Block, Plan
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.srt.releases.current import hand_over
from sglang_spec.srt.target.stops import until_stop
from sglang_spec.verify.device import Stopwatch, send, upload


class _NoState(SpecInput):
    """What a batch carries from round to round: nothing, since drafts are kept by request."""

    # The scheduler reads these of an algorithm like NGRAM.
    accept_tokens = accept_lens = torch.zeros(0)
    draft_token_num = 1

    def filter_batch(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    merge_batch = filter_batch


NO_STATE = _NoState(SpecInputType.NGRAM_VERIFY)


class StepInFlight:
    def __init__(self, reqs: list[Any], result: Any, judged: dict[int, list[int]]) -> None:
        """`judged` has the requests that sat it out, by place, with the tokens that PARSE kept."""
        self.reqs, self.result, self.judged = list(reqs), result, judged
        self.places = dict(zip(reqs, range(len(reqs)), strict=True))
        self.is_prefill = result.accept_lens is None
        # Each request gets exactly one token, so the next step can be made without reading it.
        self.is_plain = len(result.next_token_ids) == len(reqs) and not judged
        self.device_tokens: torch.Tensor = result.next_token_ids
        self.device_counts: torch.Tensor | None = result.accept_lens
        self.plan: Plan | None = None
        self.started_at = self.ends_at = time.monotonic()  # the end is a guess until it is read
        self.gap_s = 0.0
        self.head_time: Stopwatch | None = None  # of the head's drafts behind it
        self.is_settled = self.is_prefill
        self._block: Block | None = None
        self._yielded: Block | None = None
        result.spectre_step, result.next_draft_input = self, NO_STATE

    @classmethod
    def without_rows(cls, reqs: list[Any], judged: dict[int, list[int]]) -> "StepInFlight":
        none = torch.zeros(len(reqs), dtype=torch.int64)
        output = LogitsProcessorOutput(None, next_token_logprobs=torch.zeros(len(reqs), 0))
        result = GenerationBatchResult(output, next_token_ids=none)
        result.accept_lens = result.cap_lens = none
        result.speculative_output_stride = result.speculative_num_draft_tokens = 1
        return cls(reqs, result, {place: judged.get(place, []) for place in range(len(reqs))})

    def has_ended(self) -> bool:
        """It waits for nothing."""
        return self.result.copy_done is None or bool(self.result.copy_done.query())

    def read(self) -> Block:
        """Waits for the copy that the scheduler has started. This is the round's one read."""
        if self._block is None:
            result, count = self.result, len(self.reqs)
            if result.copy_done is not None:
                result.copy_done.synchronize()
            tokens = result.next_token_ids.numpy().astype(np.int64).reshape(count, -1)
            counts = (
                np.ones(count, np.int64)
                if self.is_prefill
                else result.accept_lens.numpy().astype(np.int64)
            )
            self.ends_at = time.monotonic()
            for place, kept in self.judged.items():
                tokens = np.pad(tokens, ((0, 0), (0, max(0, len(kept) - tokens.shape[1]))))
                tokens[place, : len(kept)], counts[place] = kept, len(kept)
            self._block = Block(tokens, counts)
        return self._block

    def tokens_of(self, req: Any) -> list[int]:
        if (place := self.places.get(req)) is None:
            return []
        tokens, counts = self.read()
        return list(tokens[place, : counts[place]].tolist())

    def settle(self) -> Block:
        self.is_settled = True
        return self.cut()

    def cut(self) -> Block:
        """Cuts each request's tokens at its end, for SGLang, and advances its grammar over them.

        Returns what the verify yielded.
        """
        if self._yielded is not None:
            return self._yielded
        tokens, counts = self.read()
        blocks, verified = tokens.tolist(), counts.tolist()
        for place, req in enumerate(self.reqs):
            if place in self.judged or req.finished() or req.is_retracted:
                blocks[place], verified[place] = [], 0
            else:
                verified[place] = until_stop(req, blocks[place][: verified[place]])
                del blocks[place][verified[place] :]
        self.result.accept_lens = torch.tensor(verified)
        hand_over(self.result, blocks)
        self._yielded = Block(tokens, np.array(verified))
        return self._yielded


class Progress:
    """Where each request of a batch stands. It is made while the step in flight runs."""

    def __init__(
        self,
        batch: Any,
        in_flight: StepInFlight | None,
        grammar_barrier: Callable[[], None] | None,
    ) -> None:
        reqs = self.reqs = batch.reqs
        self.has_grammar, self._grammar_barrier = batch.has_grammar, grammar_barrier
        facts = [
            (
                len(req.origin_input_ids),
                len(req.output_ids),
                req.output_ids[-1] if req.output_ids else 0,
                req.sampling_params.max_new_tokens,
                req.kv.kv_allocated_len,
            )
            for req in reqs
        ]
        prompts, outputs, self._last_tokens, most, self.allocated = np.array(facts).T
        self.lengths, self._left = prompts + outputs, most - outputs  # as SGLang knows them
        self.in_flight = in_flight
        self._places = look_up(in_flight.places if in_flight else {}, reqs)
        self._block: Block | None = None

    def read(self) -> Block:
        """The tokens in flight, for each request of this batch."""
        if self._block is None:
            tokens, counts = self._last_tokens[:, None].copy(), np.zeros_like(self._places)
            if self.in_flight:
                tokens, counts = (part[self._places] for part in self.in_flight.read())
            self._block = Block(tokens, counts * (self._places >= 0))
        return self._block

    def advance_grammars(self) -> None:
        """Over the tokens in flight."""
        if self.in_flight and not self.in_flight.is_settled:
            self.in_flight.cut()
        if self._grammar_barrier and self.has_grammar:
            self._grammar_barrier()  # for a prefill's tokens

    @property
    def is_over(self) -> bool:
        """Every request is known to have reached its length."""
        return self._block is not None and bool((self._block.counts >= self._left).all())

    def contexts_ahead(self, device: str) -> tuple[torch.Tensor, Array]:
        """Each request's context, on the device and with no read, and the longest it could be."""
        step, flying = self.in_flight, self._places >= 0
        if step is None or self._block is not None:
            contexts = self.lengths + self.read().counts - 1
            return send(contexts, device), contexts
        most = len(step.device_tokens) // len(step.reqs)
        longest = self.lengths + flying * most - 1
        if step.device_counts is None:
            return send(self.lengths + flying - 1, device), longest
        places, known = upload((self._places, self.lengths - 1), device)
        return known + step.device_counts[places] * (places >= 0), longest

    def ends(self, device: str) -> tuple[Array, Array | torch.Tensor]:
        """Each request's context, and its last token. That is on the device until it is read."""
        flying = self._places >= 0
        if self._block is None and self.in_flight and self.in_flight.is_plain:
            places, known = upload((self._places, self._last_tokens), device)
            tokens = torch.where(places >= 0, self.in_flight.device_tokens[places], known)
            return self.lengths + flying - 1, tokens
        new, counts = self.read()
        last = np.where(counts > 0, new[np.arange(len(new)), counts - 1], self._last_tokens)
        return self.lengths + counts - 1, last

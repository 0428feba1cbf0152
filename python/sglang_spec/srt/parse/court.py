"""PARSE's part of a round, which comes before the verify. Every rank takes the same steps."""

import time
from typing import Any

import numpy as np

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.dispatch import Dispatcher
from sglang_spec.srt.parse.docket import Docket
from sglang_spec.srt.parse.judge import Judge
from sglang_spec.srt.parse.reading import Reader
from sglang_spec.srt.ranks import Ranks
from sglang_spec.srt.target.accept import accept
from sglang_spec.srt.target.drafters import Drafters
from sglang_spec.verify.judging import Suffix
from sglang_spec.verify.layout import Rows

CHEAP_STEPS = 4  # a first piece may cost as much as this many plain steps


class Court:
    drafters: Drafters  # the leader's

    def __init__(
        self, worker: Any, tokenizer: Any, options: Options, dispatcher: Dispatcher, cost: CostModel
    ) -> None:
        suffix = Suffix.of(tokenizer, options.judging)
        if (least := options.judging.gap + 2 + len(suffix.tokens)) > options.parse_rows:
            raise ConfigError(f"With this gap and question, --spectre-parse-rows must be {least}+.")
        self._judge = Judge(worker.model_runner, worker.step, worker.tap, suffix)
        reader = Reader(tokenizer, suffix, options.judging.gap)
        self.docket = Docket(dispatcher, reader, self._judge, len(suffix.tokens))
        self._cost, self._ranks = cost, Ranks()

    def sit(self, batch: Any, options: Options) -> dict[int, list[int]]:
        """Judges at most one piece. Returns the requests that sit out the verify, by their place,
        each with the tokens that it gains instead."""
        leads = self._ranks.is_leader
        if job := self._ranks.share(self._next_piece(batch, options) if leads else None):
            started_at = time.monotonic()
            scores = self._judge.run(batch, *job)
            if leads:
                self.drafters.receive(promptly=False)  # or their silence would count against them
                self.docket.note(batch.reqs[job[0]], scores, time.monotonic() - started_at)
        rulings = self._ranks.share(self.docket.rulings(batch.reqs) if leads else {})
        return {index: self._carry_out(batch, index, kept) for index, kept in rulings.items()}

    def _next_piece(self, batch: Any, options: Options) -> Any:
        if not any(req in self.docket for req in batch.reqs):
            return None
        times = self._cost.times([req.seqlen for req in batch.reqs], options.parse_rows)
        step_s = float(times[0])
        # With nothing to compute, wait here, but let the scheduler look for arrivals each step.
        deadline = time.monotonic() + step_s
        self.drafters.receive(promptly=False)
        while self.docket.poll(batch.reqs, options, step_s) and time.monotonic() < deadline:
            self.drafters.send()
            self.drafters.receive(max(0.0, deadline - time.monotonic()))
        cheap = int(np.searchsorted(times, CHEAP_STEPS * step_s))
        job = self.docket.next_piece(batch, options.parse_rows, cheap)
        self.drafters.send(self._cost.time([0], [options.parse_rows]) if job else None)
        return job

    def _carry_out(self, batch: Any, index: int, kept: list[int] | None) -> list[int]:
        if kept is None:
            return []
        if kept:
            req = batch.reqs[index]
            chain = Rows([req.output_ids[-1], *kept[:-1]], list(range(-1, len(kept) - 1)))
            _, kept = accept(req, chain, kept.__getitem__)
        self._judge.keep(batch, index, len(kept))
        return kept

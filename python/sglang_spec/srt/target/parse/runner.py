"""PARSE's part of a round, which comes before the verify. Every rank takes the same steps."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import Options
from sglang_spec.policy.target.planner import Network, Planner
from sglang_spec.srt.guard import survived
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.target.parse.judge import Judge
from sglang_spec.srt.target.parse.queue import ParseQueue
from sglang_spec.srt.target.parse.reading import Reader
from sglang_spec.srt.target.results import StepInFlight
from sglang_spec.verify.judging import Suffix

CHEAP_STEPS = 4  # a first piece may cost as much as this many plain steps


class ParseRunner:
    def __init__(
        self,
        worker: Any,
        tokenizer: Any,
        planner: Planner,
        network: Network,
        forget: Callable[[], None],
    ) -> None:
        """`forget` drops all that the target knows of its requests, after an error."""
        self._stats, self._guard = planner.stats, functools.partial(survived, planner.stats, forget)
        options = planner.options
        suffix = Suffix.of(tokenizer, options.judging)
        if (least := options.judging.gap + 2 + len(suffix.tokens)) > options.parse_rows:
            raise ConfigError(f"With this gap and question, --spectre-parse-rows must be {least}+.")
        self._judge = Judge(worker.model_runner, worker.runner, worker.hidden_states, suffix)
        reader = Reader(tokenizer, suffix, options.judging.gap)
        self.queue = ParseQueue(planner, reader, self._judge)
        self._cost, self._network, self._ranks = planner.cost, network, Ranks()

    def run(
        self, batch: Any, in_flight: StepInFlight | None, options: Options
    ) -> dict[int, list[int]]:
        """Judges at most one piece. Returns the requests that sit out the verify, by their place,
        each with the tokens that it gains instead."""
        job, results, leads = None, {}, self._ranks.is_leader
        with self._guard():
            if leads:
                self.queue.begin_round(batch.reqs, in_flight)
                job = self._next_piece(batch, options)
        if job := self._ranks.share(job):
            started_at, req = time.monotonic(), batch.reqs[job[0]]
            with survived(self._stats, lambda: self.queue.give_up(req)):
                scores = self._judge.run(batch, *job)
                if leads:
                    self._network.receive(promptly=False)  # or their silence would count
                    self.queue.note(req, scores, time.monotonic() - started_at)
        with self._guard():
            results = self.queue.results(batch.reqs) if leads else {}
        results = self._ranks.share(results)
        for index, passed in results.items():
            if passed.context is not None:
                self._judge.keep(batch, index, passed.context)
        return {index: passed.tokens for index, passed in results.items()}

    def _next_piece(self, batch: Any, options: Options) -> Any:
        if not any(req in self.queue for req in batch.reqs):
            return None
        times = self._cost.times([req.seqlen for req in batch.reqs], options.parse_rows)
        step_s = float(times[0])
        # With nothing to compute, wait here, but let the scheduler look for arrivals each step.
        deadline = time.monotonic() + step_s
        self._network.receive(promptly=False)
        while self.queue.poll(batch.reqs, options, step_s) and time.monotonic() < deadline:
            self._network.send()
            self._network.receive(max(0.0, deadline - time.monotonic()))
        cheap = int(np.searchsorted(times, CHEAP_STEPS * step_s))
        job = self.queue.next_piece(batch, options.parse_rows, cheap)
        self._network.send(self._cost.time([0], [options.parse_rows]) if job else None)
        return job

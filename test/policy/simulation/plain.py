"""A simulated server under load, which decodes plainly."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator

import numpy as np
from policy.simulation.language import Script
from policy.simulation.scenario import Scenario

from sglang_spec.policy.cost import CostModel
from sglang_spec.protocol.arrays import Array

MIN_TOKENS_PER_USER = 64


@dataclasses.dataclass
class Totals:
    """Of decoding: like `bench`, these leave out prefills and first tokens."""

    tokens: int = 0
    seconds: float = 0.0
    drafted_rounds: int = 0  # those that verified a draft

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class PlainTarget:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.totals = scenario, Totals()
        self.ends_at = 0.0  # of the last step that was launched
        self.scripts: list[Script] = []  # of all requests so far
        self.running: list[Script] = []
        self._plain_cost = CostModel(scenario.target)
        self._lengths = self._all_lengths()

    @property
    def contexts(self) -> Array:
        return np.array([script.length for script in self.running], np.int64)

    def run(self) -> Totals:
        goal = max(self.scenario.tokens, MIN_TOKENS_PER_USER * self.scenario.workload.users)
        while self.totals.tokens < goal:
            self.turn()
        return self.totals

    def turn(self) -> None:
        """Admits what has arrived, and then decodes one round."""
        if new := self._arrivals():
            warm = self.scenario.workload.warm_cache
            tokens = sum(1 if warm else script.length for script in new)
            self.prefill(new, self._plain_cost.time([0], [tokens - 1]))
            for script in new:
                script.length += 1
            self.running += new
        started_at = self.ends_at
        self.decode()
        self.totals.seconds += self.ends_at - started_at
        self.running = [script for script in self.running if script.length < len(script.text)]

    def prefill(self, new: list[Script], seconds: float) -> None:
        self.ends_at += seconds

    def decode(self) -> None:
        self.ends_at += self._plain_cost.time(self.contexts, [0] * len(self.running))
        for script in self.running:
            self.verify(script, [])

    def verify(self, script: Script, draft: Iterable[tuple[int, int]]) -> None:
        """Adds the accepted drafts and the bonus token. A node is its parent and its token."""
        rows = {node: row for row, node in enumerate(draft, start=1)}
        text, row, end = script.text, 0, script.length
        while end + 1 < len(text) and (row, text[end]) in rows:
            row, end = rows[row, text[end]], end + 1
        self.totals.tokens += end + 1 - script.length
        self.totals.drafted_rounds += bool(rows)
        script.length = end + 1

    def _arrivals(self) -> list[Script]:
        scenario, workload, first = self.scenario, self.scenario.workload, len(self.scripts)
        for prompt, answer in itertools.islice(self._lengths, workload.users - len(self.running)):
            # A seed of its own gives a request the same text in every run that is compared.
            rng = random.Random(f"0/{len(self.scripts)}")
            self.scripts.append(Script(scenario.language, prompt, max(2, answer), rng))
        return self.scripts[first:]

    def _all_lengths(self) -> Iterator[tuple[int, int]]:
        workload = self.scenario.workload
        lengths = itertools.cycle(workload.lengths)
        # In a steady state the users are not in step, so the first answers are partly written.
        for user in range(workload.users):
            prompt, answer = next(lengths)
            written = answer * user // workload.users
            yield prompt + written, answer - written
        yield from lengths

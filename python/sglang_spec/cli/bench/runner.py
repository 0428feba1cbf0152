"""Runs every arm under every load, interleaved, and checks each answer against the baseline's."""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.arms import Arm
from sglang_spec.cli.bench.metrics import Timing
from sglang_spec.cli.bench.results import Mismatch, Results, Run, ServerRun, TenantRun, shareable
from sglang_spec.cli.bench.stage import Stage
from sglang_spec.cli.bench.table import cell
from sglang_spec.cli.bench.tenants import Tenants
from sglang_spec.cli.client import Status
from sglang_spec.cli.generate import Answer, Request, generate, open_session
from sglang_spec.cli.load import SATURATED, Load, offer, together
from sglang_spec.cli.terminal import progress, say


@dataclasses.dataclass
class Benchmark:
    arms: Sequence[Arm]  # the first is the baseline, whose outputs are the reference
    loads: Sequence[Load]
    requests: Sequence[Request]
    repeats: int = 3
    warm_cache: bool = False
    low_memory: bool = False  # keep alive only the servers of the arm that is running
    tenants: Tenants | None = None  # for loads with a tenants' share
    seed: int = 0  # of arrival times
    idle_s: float = 2.0  # for how long idle CPU use is watched
    output: Path | None = None  # written after every run
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # added to `settings`

    def __post_init__(self) -> None:
        if not self.arms or self.arms[0].kind != "baseline":
            raise ValueError("the first arm must be the baseline")
        for named in (self.arms, self.requests):
            if not named or len({item.name for item in named}) < len(named):
                raise ValueError("arms and requests must be there, and have distinct names")
        if self.tenants is None and any(load.tenants for load in self.loads):
            raise ValueError("a load with a tenants' share needs `tenants`")
        self._stage = Stage(self.arms, low_memory=self.low_memory, idle_s=self.idle_s)
        self._references: dict[tuple[Load, str], Answer] = {}

    def run(self) -> Results:
        settings = {**self.notes, "repeats": self.repeats, "warm_cache": self.warm_cache}
        results = Results(settings=shareable(settings), servers=self._stage.servers)
        schedule = list(self._schedule())
        with self._stage.open():
            for number, (repeat, load, arm) in enumerate(schedule, 1):
                label = f"[{number}/{len(schedule)}] {arm.name}, {load}"
                results.runs.append(self._run_one(repeat, load, arm, label))
                self._stage.after_run(arm)
                if self.output:
                    results.write(self.output)
        results.complete = True
        if self.output:
            results.write(self.output)
        return results

    def _schedule(self) -> Iterator[tuple[int, Load, Arm]]:
        """Every second repeat goes backwards, so that a drifting machine favours no arm."""
        for repeat in range(self.repeats):
            arms = list(self.arms)[:: -1 if repeat % 2 else 1]
            pairs = [(load, arm) for load in self.loads for arm in arms]
            if self.low_memory:  # one launch of each server in a repeat
                order = [arm.endpoint for arm in arms]
                pairs.sort(key=lambda pair: order.index(pair[1].endpoint))
            for load, arm in pairs:
                # With the drafter's cores given away, its users would have no server.
                if not (load.tenants and arm.kind == "total-baseline"):
                    yield repeat, load, arm

    def _run_one(self, repeat: int, load: Load, arm: Arm, label: str) -> Run:
        requests = self.requests[: load.requests]
        used = [arm.endpoint, *(arm.drafters if arm.kind == "variant" else ())]
        self._stage.prepare(arm, requests[0])
        if self.tenants and load.tenants:
            if load.tenants < SATURATED:
                self.tenants.calibrate()
            for drafter in arm.drafters:  # or only the first run would prefill for its users
                self._stage.up[drafter].flush()
        if self.warm_cache:  # drafts do not use a drafter's prefix cache, so that stays cold
            self._stage.up[arm.endpoint].cache(requests)
        else:
            for endpoint in used:
                self._stage.up[endpoint].flush()
        before = {endpoint: endpoint.client.status() for endpoint in used}
        answers, tenant_answers = asyncio.run(self._offer(load, arm, requests, label))
        target, *drafters = (_change(old, e.client.status()) for e, old in before.items())
        began = min(answer.sent for answer in answers)
        figures = metrics.measure(answers, warm_cache=self.warm_cache)
        timings = [Timing.of(answer, began) for answer in answers]
        mismatches = self._compare(load, arm, answers)
        run = Run(arm.name, arm.kind, load, repeat, figures, timings, mismatches, target)
        run.drafters = list(filter(None, drafters))
        if load.tenants:
            ended = began + figures.seconds
            # A request that outlasted the load had the drafter to itself for a while.
            timed = [answer for answer in tenant_answers if answer.last <= ended]
            run.tenants = TenantRun(
                metrics.busy_share(tenant_answers, began, ended),
                metrics.measure(timed).itl_s if timed else None,
                [Timing.of(answer, began) for answer in timed],
                self._compare(load, arm, tenant_answers),
            )
        say(f"{label}: {_outcome(run)}", stderr=True)
        return run

    async def _offer(
        self, load: Load, arm: Arm, requests: Sequence[Request], label: str
    ) -> list[list[Answer]]:
        """The answers of the arm's server, and those of the drafter to its own users."""
        done = 0
        total = sum(turn.samples for request in requests for turn in request.turns)

        async def send(request: Request) -> Answer:
            nonlocal done
            answer = await generate(session, arm.endpoint.client, request)
            done += 1
            return answer

        with progress(label, lambda: f"{done} of {total} answered"):
            async with open_session() as session:
                main = asyncio.create_task(offer(load, requests, send, self.seed))
                if not (self.tenants and load.tenants):
                    return [await main, []]
                return await together([main, self.tenants.offer(load.tenants, session, main)])

    def _compare(self, load: Load, arm: Arm, answers: Sequence[Answer]) -> list[Mismatch]:
        mismatches = []
        for answer in answers:
            key = (load, answer.request.name)
            if arm is self.arms[0]:
                self._references.setdefault(key, answer)
            # A run that outlasts the baseline's gets to tenant requests that have no reference.
            if (position := answer.differs_at(self._references.get(key, answer))) is not None:
                mismatches.append(Mismatch(answer.request.name, position))
        return mismatches


def _change(before: Status | None, after: Status | None) -> ServerRun | None:
    if before is None or after is None:
        return None
    counters = after.counted_since(before)
    drafters_up = sum(link.up for link in after.drafters)
    return ServerRun(shareable(after.settings), counters, after.estimates, drafters_up)


def _outcome(run: Run) -> str:
    parts = [f"{cell(run.metrics.user_tokens_per_s, '.2f')} tok/s per user"]
    if run.metrics.accept_length:
        parts.append(f"accept length {run.metrics.accept_length:.2f}")
    if run.mismatches:
        parts.append("outputs DIFFER")
    return ", ".join(parts)

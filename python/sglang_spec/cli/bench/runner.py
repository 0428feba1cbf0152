"""Runs every arm under every load, interleaved, and checks each answer against the baseline's."""

import asyncio
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.metrics import Timing
from sglang_spec.cli.bench.results import Mismatch, Results, Run, ServerRun, TenantRun, shareable
from sglang_spec.cli.bench.stage import Stage
from sglang_spec.cli.bench.table import cell
from sglang_spec.cli.bench.tenants import Tenants
from sglang_spec.cli.client import Status
from sglang_spec.cli.generate import Answer, Request, generate, open_session
from sglang_spec.cli.load import SATURATED, Load, offer, together
from sglang_spec.cli.terminal import progress, say


@dataclasses.dataclass(frozen=True)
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

    def run(self) -> Results:
        return _Runner(self).run()

    def schedule(self) -> Iterator[tuple[int, Load, Arm]]:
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


class _Runner:
    def __init__(self, plan: Benchmark) -> None:
        self._plan = plan
        self._stage = Stage(plan.arms, low_memory=plan.low_memory, idle_s=plan.idle_s)
        settings = {**plan.notes, "repeats": plan.repeats, "warm_cache": plan.warm_cache}
        self._results = Results(settings=shareable(settings), servers=self._stage.servers)
        self._references: dict[tuple[Load, str], Answer] = {}
        self._done = 0

    def run(self) -> Results:
        schedule = list(self._plan.schedule())
        with self._stage.open():
            for number, (repeat, load, arm) in enumerate(schedule, 1):
                run = self._run_one(repeat, load, arm, f"[{number}/{len(schedule)}]")
                self._results.runs.append(run)
                self._stage.after_run(arm)
                self._save()
        self._results.complete = True
        self._save()
        return self._results

    def _run_one(self, repeat: int, load: Load, arm: Arm, place: str) -> Run:
        requests = self._plan.requests[: load.requests]
        drafters = arm.drafters if arm.kind == "variant" else ()
        self._prepare(load, arm, drafters, requests)
        watched = [arm.endpoint.client, *(drafter.client for drafter in drafters)]
        before = [client.status() for client in watched]
        label, self._done = f"{place} {arm.name}, {load}", 0
        with progress(label, lambda: f"{self._done} of {len(requests)} answered"):
            answers, tenant_answers = asyncio.run(self._offer(load, arm, requests))
        reports = [_change(old, new.status()) for old, new in zip(before, watched, strict=True)]
        began = min(answer.sent for answer in answers)
        run = Run(
            arm.name,
            arm.kind,
            load,
            repeat,
            metrics.measure(answers, warm_cache=self._plan.warm_cache),
            [Timing.of(answer, began) for answer in answers],
            self._compare(load, arm, answers),
            target=reports[0],
            drafters=[report for report in reports[1:] if report],
        )
        if load.tenants:
            ended = began + run.metrics.seconds
            run.tenants = self._tenant_run(load, arm, tenant_answers, began, ended)
        say(f"{label}: {_outcome(run)}", stderr=True)
        return run

    def _prepare(
        self, load: Load, arm: Arm, drafters: Sequence[Endpoint], requests: Sequence[Request]
    ) -> None:
        plan, stage = self._plan, self._stage
        stage.prepare(arm, requests[0])
        if plan.tenants and load.tenants:
            if load.tenants < SATURATED:
                plan.tenants.calibrate()
            for drafter in arm.drafters:  # or only the first run would prefill for its users
                stage.flush(drafter)
        # A drafter reads a prompt while the target does, so a warm target needs a warm drafter.
        for endpoint in (arm.endpoint, *drafters):
            if plan.warm_cache:
                stage.cache(endpoint, requests)
            else:
                stage.flush(endpoint)

    async def _offer(
        self, load: Load, arm: Arm, requests: Sequence[Request]
    ) -> tuple[list[Answer], list[Answer]]:
        """The answers of the arm's server, and those of the drafter to its own users."""
        tenants, finished = self._plan.tenants, asyncio.Event()

        async def send(request: Request) -> Answer:
            answer = await generate(session, arm.endpoint.client, request)
            self._done += 1
            return answer

        async def main_load() -> list[Answer]:
            answers = await offer(load, requests, send, self._plan.seed)
            finished.set()
            return answers

        async with open_session() as session:
            if not (tenants and load.tenants):
                return await main_load(), []
            send_own = functools.partial(generate, session, tenants.drafter)
            both = await together([main_load(), tenants.offer(load.tenants, send_own, finished)])
            return both[0], both[1]

    def _compare(self, load: Load, arm: Arm, answers: Sequence[Answer]) -> list[Mismatch]:
        mismatches = []
        for answer in answers:
            key = (load, answer.request.name)
            if arm is self._plan.arms[0]:
                self._references.setdefault(key, answer)
            # A run that outlasts the baseline's gets to tenant requests that have no reference.
            if (position := answer.differs_at(self._references.get(key, answer))) is not None:
                mismatches.append(Mismatch(answer.request.name, position))
        return mismatches

    def _tenant_run(
        self, load: Load, arm: Arm, answers: Sequence[Answer], began: float, ended: float
    ) -> TenantRun:
        # A request that outlasted the load had the drafter to itself for a while.
        timed = [answer for answer in answers if answer.last <= ended]
        return TenantRun(
            metrics.busy_share(answers, began, ended),
            metrics.measure(timed).itl_s if timed else None,
            [Timing.of(answer, began) for answer in timed],
            self._compare(load, arm, answers),
        )

    def _save(self) -> None:
        if self._plan.output:
            self._results.write(self._plan.output)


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

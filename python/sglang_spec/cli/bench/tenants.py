"""Traffic from the drafter's own users, the same in every run so that runs can be compared."""

import asyncio
import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence

import aiohttp

from sglang_spec.cli import samples
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request, generate
from sglang_spec.cli.load import SATURATED, ask, warm_up
from sglang_spec.cli.models import Messages

_POOL = 512


def built_in_requests(encode: Callable[[Messages], list[int]], tokens: int) -> list[Request]:
    """Numbered, so that the prefix cache does not spare the drafter their prefill."""
    return [
        Request(
            f"tenant:{number}",
            encode([{"role": "user", "content": f"Question {number}: {text}"}]),
            tokens,
            ignore_eos=True,
        )
        for number, text in zip(range(_POOL), itertools.cycle(samples.PROMPTS))
    ]


@dataclasses.dataclass
class Tenants:
    drafter: Client
    requests: Sequence[Request]  # used in order, and over again if need be
    burst: int = 2  # requests that arrive together; under saturation, users
    seed: int = 0
    burst_s: float | None = None  # how long a burst takes an idle drafter

    def calibrate(self) -> None:
        """Once only: bursts must come at the same times in every run."""
        if self.burst_s is None:
            warm_up(self.drafter, self.requests[0])
            answers = ask(self.drafter, self.requests[-self.burst :], self.burst)
            self.burst_s = max(a.last for a in answers) - min(a.sent for a in answers)

    def burst_times(self, share: float) -> Iterator[float]:
        """One burst at a random place in each period, so that even a short run has the share."""
        assert self.burst_s is not None, "calibrate first"
        rng, period = random.Random(self.seed), self.burst_s / share
        for index in itertools.count():
            yield index * period + rng.uniform(0, period - self.burst_s)

    async def offer(
        self, share: float, session: aiohttp.ClientSession, beside: asyncio.Task[list[Answer]]
    ) -> list[Answer]:
        """Sends until the load `beside` it ends, then lets the requests in flight finish."""
        started, answers = time.monotonic(), []
        numbered = (
            dataclasses.replace(request, name=f"tenant:{number}")
            for number, request in enumerate(itertools.cycle(self.requests))
        )

        async def user() -> None:
            """One request in a burst. Under saturation, one after the other."""
            while True:
                answers.append(await generate(session, self.drafter, next(numbered)))
                if share < SATURATED or beside.done():
                    return

        try:
            async with asyncio.TaskGroup() as users:
                for offset in self.burst_times(share) if share < SATURATED else [0]:
                    await asyncio.wait([beside], timeout=started + offset - time.monotonic())
                    if beside.done():
                        break
                    for _ in range(self.burst):
                        users.create_task(user())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return answers

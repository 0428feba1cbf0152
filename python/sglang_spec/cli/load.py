"""How requests are offered to a server."""

import asyncio
import dataclasses
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request, generate, open_session

T = TypeVar("T")
Send = Callable[[Request], Coroutine[Any, Any, Answer]]
SATURATED = 1.0
_WARM_UP_TOKENS = 8


class Load(msgspec.Struct, frozen=True):
    """A closed loop of `concurrency` users, or else arrivals at `rate` a second."""

    concurrency: int = 1
    rate: float | None = None
    requests: int | None = None  # the first so many of the sample; None for all
    tenants: float = 0.0  # share of the time that the drafter's own users keep it busy

    def __str__(self) -> str:
        text = f"{self.rate:g} requests/s" if self.rate else f"{self.concurrency} at a time"
        if self.tenants >= SATURATED:
            return f"{text}, drafter saturated"
        return f"{text}, drafter {self.tenants:.0%} busy" if self.tenants else text


async def offer(load: Load, requests: Sequence[Request], send: Send, seed: int = 0) -> list[Answer]:
    """The answers, in the order of `requests`."""
    if load.rate:
        delays = arrival_times(len(requests), load.rate, seed)
        return await together(map(_after, delays, [send] * len(requests), requests))
    users = asyncio.Semaphore(load.concurrency)  # wakes waiters in order

    async def in_turn(request: Request) -> Answer:
        async with users:
            return await send(request)

    return await together(map(in_turn, requests))


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrivals, given their number, so that a short run has the rate that was asked for."""
    rng = random.Random(seed)
    times = sorted(rng.uniform(0, count / rate) for _ in range(count))
    return [time - times[0] for time in times]


async def _after(delay: float, send: Send, request: Request) -> Answer:
    await asyncio.sleep(delay)
    return await send(request)


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure ends the other jobs before it is raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Sequence[asyncio.Future[T]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def ask(client: Client, requests: Sequence[Request], concurrency: int = 1) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        async with open_session() as session:
            return await offer(Load(concurrency), requests, lambda r: generate(session, client, r))

    return asyncio.run(ask_all())


def warm_up(client: Client, like: Request) -> None:
    """Keeps first-use costs out of the timings, and a real prompt's head out of the cache."""
    ids = like.input_ids[-_WARM_UP_TOKENS:]
    request = dataclasses.replace(
        like, name="the warm-up", input_ids=ids, max_new_tokens=_WARM_UP_TOKENS, ignore_eos=True
    )
    ask(client, [request])


def prefill(client: Client, requests: Sequence[Request]) -> None:
    """Puts the prompts in the server's prefix cache."""
    ask(client, [dataclasses.replace(request, max_new_tokens=1) for request in requests], 4)

"""How requests are offered to a server."""

import asyncio
import dataclasses
import itertools
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request, generate, open_session

T = TypeVar("T")
Send = Callable[[Request], Coroutine[Any, Any, Answer]]
SATURATED = 1.0
_WARM_UP = Request("the warm-up", range(10, 18), 8, ignore_eos=True)


class Load(msgspec.Struct, frozen=True):
    """A closed loop of `concurrency` users, or else arrivals at `rate` a second."""

    concurrency: int = 1
    rate: float | None = None
    requests: int | None = None  # the first so many of the sample; None for all
    tenants: float = 0.0  # share of the time that the drafter's own users keep it busy
    log_speed: float | None = None  # for arrivals at their log's times, whose mean `rate` is

    def __str__(self) -> str:
        text = f"{self.rate:g} requests/s" if self.rate else f"{self.concurrency} at a time"
        if self.log_speed:
            text = f"the log's times at {self.log_speed:g}x, {self.rate:.3g} requests/s"
        if self.tenants >= SATURATED:
            return f"{text}, drafter saturated"
        return f"{text}, drafter {self.tenants:.0%} busy" if self.tenants else text


async def offer(load: Load, requests: Sequence[Request], send: Send, seed: int = 0) -> list[Answer]:
    """The answers to every turn, in order. A user finishes one conversation before the next."""
    count = len(requests)
    if load.log_speed:
        times = [request.arrived or 0.0 for request in requests]
        delays = [(time - times[0]) / load.log_speed for time in times]
    else:
        delays = arrival_times(count, load.rate, seed) if load.rate else [0.0] * count
    users = asyncio.Semaphore(count if load.rate else load.concurrency)  # wakes waiters in order

    async def converse(first: Request, delay: float) -> list[Answer]:
        answers: list[list[Answer]] = []
        await asyncio.sleep(delay)
        async with users:
            for turn in first.turns:
                if turn.with_replies:
                    turn = turn.with_replies([samples[0].text for samples in answers])
                answers.append(await together(map(send, turn.each_sample())))
        return list(itertools.chain(*answers))

    return list(itertools.chain(*await together(map(converse, requests, delays))))


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrivals, given their number, so that a short run has the rate that was asked for."""
    rng = random.Random(seed)
    times = sorted(rng.uniform(0, count / rate) for _ in range(count))
    return [time - times[0] for time in times]


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure ends the other jobs before it is raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def ask(
    client: Client,
    requests: Sequence[Request],
    concurrency: int = 1,
    change: Callable[[Request], Request] = lambda request: request,
    on_chunk: Callable[[Answer], None] | None = None,
) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        async with open_session() as session:
            return await offer(
                Load(concurrency),
                requests,
                lambda turn: generate(session, client, change(turn), on_chunk),
            )

    return asyncio.run(ask_all())


def warm_up(client: Client, like: Request) -> None:
    """Keeps first-use costs out of the timings, with a prompt that is nobody's."""
    ask(client, [dataclasses.replace(_WARM_UP, temperature=like.temperature, seed=like.seed)])


def prefill(client: Client, requests: Sequence[Request]) -> None:
    """Puts the prompts in the server's prefix cache, and nothing in a target's memory."""
    quoted = {
        turn.name for first in requests for turn in first.turns[:-1] if first.turns[-1].with_replies
    }

    def shorten(turn: Request) -> Request:
        sampling = {**turn.native.get("sampling_params", {}), "min_new_tokens": 0}
        return dataclasses.replace(
            turn,
            native={**turn.native, "sampling_params": sampling},
            max_new_tokens=turn.max_new_tokens if turn.name in quoted else 1,
            custom_params={"spectre": False},
            chat={**turn.chat, "min_tokens": 0} if turn.chat else None,
        )

    ask(client, requests, 4, shorten)

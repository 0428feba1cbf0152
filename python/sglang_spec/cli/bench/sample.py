"""Draws the requests of a benchmark from a set of prompts."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.models import Messages
from sglang_spec.cli.prompts import Prompt


@dataclasses.dataclass(frozen=True)
class SampleSettings:
    seed: int = 0
    max_new_tokens: int = 64
    temperature: float = 0.0
    ignore_eos: bool = False
    min_prompt_tokens: int = 1
    max_prompt_tokens: int | None = None


def only_tasks(prompts: Sequence[Prompt], tasks: Sequence[str]) -> list[Prompt]:
    known = sorted({prompt.task for prompt in prompts})
    if unknown := [task for task in tasks if task not in known]:
        raise CommandError(f"No prompt has the task {unknown[0]!r}. There are: {', '.join(known)}.")
    return [prompt for prompt in prompts if prompt.task in tasks]


def sample(
    prompts: Sequence[Prompt],
    count: int,
    encode: Callable[[Messages], list[int]],
    sampling: SampleSettings,
) -> list[Request]:
    """Up to `count` requests, from each task in turn, so that every prefix is stratified too."""
    by_task: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_task.setdefault(prompt.task, []).append(prompt)
    streams = [_requests(task, by_task[task], encode, sampling) for task in sorted(by_task)]
    return list(itertools.islice(_distinct(_in_turn(streams)), count))


def _requests(
    task: str,
    prompts: list[Prompt],
    encode: Callable[[Messages], list[int]],
    sampling: SampleSettings,
) -> Iterator[Request]:
    """Lazy, so that only as much of a large file is tokenized as is needed."""
    rng = random.Random(f"{sampling.seed}/{task}")
    rng.shuffle(prompts)
    for prompt in prompts:
        seed = rng.getrandbits(31)
        try:
            ids = encode(prompt.messages)
        except ValueError as error:
            raise CommandError(f"{prompt.name}: {error}") from None
        if sampling.min_prompt_tokens <= len(ids) <= (sampling.max_prompt_tokens or len(ids)):
            yield Request(
                prompt.name,
                ids,
                sampling.max_new_tokens,
                task,
                sampling.temperature,
                seed,
                sampling.ignore_eos,
            )


def _in_turn(streams: list[Iterator[Request]]) -> Iterator[Request]:
    for turn in itertools.zip_longest(*streams):
        yield from filter(None, turn)


def _distinct(requests: Iterable[Request]) -> Iterator[Request]:
    """A repeated prompt would be answered from the prefix cache."""
    seen = set()
    for request in requests:
        if (ids := tuple(request.input_ids)) not in seen:
            seen.add(ids)
            yield request

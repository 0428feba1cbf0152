"""Draws the requests of a benchmark from a set of prompts."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence

from sglang_spec.cli.generate import Request
from sglang_spec.cli.models import Messages
from sglang_spec.cli.prompts import OWN_REPLY, Encode, Prompt, with_replies
from sglang_spec.cli.terminal import say

DEFAULT_NEW_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class SampleSettings:
    seed: int = 0
    max_new_tokens: int | None = None  # these two: None for each request's own
    temperature: float | None = None
    ignore_eos: bool = False
    min_prompt_tokens: int = 1
    max_prompt_tokens: int | None = None
    raw: bool = False
    in_order: bool = False
    max_turns: int | None = 1  # None for all
    context: int | None = None  # a conversation ends before a later turn that would not fit


def sample(
    prompts: Sequence[Prompt], count: int, encode: Encode, settings: SampleSettings
) -> list[Request]:
    """Up to `count` conversations. Only as much of a large file is tokenized as is needed."""
    asked: set[tuple[int, ...]] = set()  # the last turn of each record so far

    def wanted_turns(prompt: Prompt, seed: int) -> Iterator[Request]:
        """A log may have a record for each turn of a conversation, with all the turns before."""
        last = sum(1 for _ in prompt.turns())
        # The server's own replies can be quoted only if every turn before has been asked.
        quotes = OWN_REPLY in prompt.conversation
        for number, turn in enumerate(_turns(prompt, seed, encode, settings), 1):
            ids = tuple(turn.input_ids)
            if number == last:
                asked.add(ids)
            if len(ids) < settings.min_prompt_tokens:
                if quotes:
                    return
            elif quotes or number == last or ids not in asked:
                yield turn

    def conversations(task: str, own: list[Prompt]) -> Iterator[Request]:
        rng = random.Random(f"{settings.seed}/{task}")
        if not settings.in_order:
            rng.shuffle(own)
        for prompt in own:
            if wanted := list(wanted_turns(prompt, rng.getrandbits(31))):
                yield dataclasses.replace(wanted[0], later_turns=tuple(wanted[1:]))

    by_task: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_task.setdefault("" if settings.in_order else prompt.task, []).append(prompt)
    # From each task in turn, so that every head of the sample is stratified too.
    rounds = itertools.zip_longest(*itertools.starmap(conversations, sorted(by_task.items())))
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), count))


def _turns(
    prompt: Prompt, seed: int, encode: Encode, settings: SampleSettings
) -> Iterator[Request]:
    for number, messages in enumerate(itertools.islice(prompt.turns(), settings.max_turns), 1):
        name = prompt.name if number == 1 else f"{prompt.name}, turn {number}"
        build = functools.partial(_request, name, prompt, messages, seed, encode, settings)
        turn = build([""] * number)
        length = len(turn.input_ids)
        if length > (settings.max_prompt_tokens or length):
            return
        answers = 1 + messages.count(OWN_REPLY)
        if number > 1 and length + answers * turn.max_new_tokens >= (settings.context or math.inf):
            say(f"{name} would not fit the model, so its conversation ends early.", stderr=True)
            return
        yield dataclasses.replace(turn, with_replies=build) if answers > 1 else turn


def _request(
    name: str,
    prompt: Prompt,
    messages: Messages,
    seed: int,
    encode: Encode,
    settings: SampleSettings,
    replies: Sequence[str],
) -> Request:
    """`replies` are the server's to the turns before."""
    messages, options = with_replies(messages, replies), dict(prompt.options)
    raw = settings.raw or prompt.raw
    ids = dataclasses.replace(prompt, raw=raw).tokens(encode, messages)
    word = {} if prompt.spectre is None else {"spectre": prompt.spectre}
    limits = [options.pop("max_tokens", None), settings.max_new_tokens]
    temperature = options.pop("temperature", 0.0)
    request = Request(
        name,
        ids,
        min(filter(None, limits), default=DEFAULT_NEW_TOKENS),
        prompt.task,
        temperature if settings.temperature is None else settings.temperature,
        options.pop("seed", seed),
        options.pop("ignore_eos", False) or settings.ignore_eos,
        custom_params=options.pop("custom_params", {}) | word or None,
        samples=options.pop("n", 1),
        arrived=prompt.arrived,
    )
    if "sampling_params" in options:
        return dataclasses.replace(request, native=options)
    if not options and all(message.keys() == {"role", "content"} for message in messages):
        return request
    chat = {"messages": messages, **options, "input_ids": ids if raw else None}
    return dataclasses.replace(request, chat=chat)

"""One request to /generate or to the chat route, and when each of its tokens came."""

import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import aiohttp
import msgspec

from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError


@dataclasses.dataclass(frozen=True)
class Request:
    name: str  # where the prompt came from; never its text, since errors and results show it
    input_ids: Sequence[int] = dataclasses.field(repr=False)
    max_new_tokens: int
    task: str = "all"
    temperature: float = 0.0
    seed: int = 0
    ignore_eos: bool = False
    rid: str | None = None
    custom_params: Mapping[str, object] | None = None
    # Messages and options for the chat route. The server then applies its own template, and
    # `input_ids` tell only about how long the prompt is.
    chat: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    # Or else more fields for /generate, such as a salt and further `sampling_params`.
    native: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    samples: int = 1  # OpenAI's `n`
    arrived: float | None = None  # by its log, in seconds
    later_turns: "Sequence[Request]" = ()  # of the conversation that it opens
    # For a turn that quotes the server's own replies: makes the real request from them.
    with_replies: "Callable[[Sequence[str]], Request] | None" = None

    @property
    def turns(self) -> "list[Request]":
        return [self, *self.later_turns]

    def each_sample(self) -> "list[Request]":
        """SGLang too answers each as a request of its own."""
        others = (
            dataclasses.replace(self, name=f"{self.name}, sample {n + 1}", seed=self.seed + n)
            for n in range(1, self.samples)
        )
        return [self, *others]


@dataclasses.dataclass
class Answer:
    """Times are in seconds on `time.perf_counter`."""

    request: Request
    sent: float
    arrivals: list[tuple[float, int]] = dataclasses.field(default_factory=list)  # time, new tokens
    output_ids: list[int] = dataclasses.field(default_factory=list, repr=False)
    text: str = dataclasses.field(default="", repr=False)
    meta_info: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def first(self) -> float:
        return self.arrivals[0][0]

    @property
    def last(self) -> float:
        return self.arrivals[-1][0]

    @property
    def decode_tokens(self) -> int:
        """Tokens after the first chunk, which may hold several that we cannot time."""
        return sum(tokens for _, tokens in self.arrivals[1:])

    def differs_at(self, other: "Answer") -> int | None:
        """The number of leading tokens that agree, or None if tokens and text are the same."""
        # What the chat route's parsers leave of the text depends on how it came in chunks.
        if self.output_ids == other.output_ids and (self.request.chat or self.text == other.text):
            return None
        pairs = list(zip(self.output_ids, other.output_ids, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


class _Chunk(msgspec.Struct):
    text: str | None = None
    output_ids: list[int] = []
    meta_info: dict[str, Any] = {}
    error: Any = None


class _ChatChunk(msgspec.Struct):
    choices: list[dict[str, Any]] = []
    usage: dict[str, Any] | None = None
    sglext: dict[str, Any] | None = None
    error: Any = None


def open_session() -> aiohttp.ClientSession:
    """No limit on connections or on time: a queue on a CPU can take an hour."""
    return aiohttp.ClientSession(
        # A kept connection may be closed by the server just as we use it again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
    )


async def generate(
    session: aiohttp.ClientSession,
    client: Client,
    request: Request,
    on_chunk: Callable[[Answer], None] | None = None,
    *,
    stream: bool = True,
) -> Answer:
    """Without `stream` the tokens have no times of their own, and both sides save work."""
    if request.chat:
        route, body, take = "/v1/chat/completions", _chat_body(request), _take_chat
    else:
        route, body, take = "/generate", _body(request, stream), _take
    answer = Answer(request, sent=time.perf_counter())
    try:
        async with session.post(
            client.url + route, data=body, headers=client.headers(), allow_redirects=False
        ) as response:
            if response.status != 200:
                client.check(route, response.status, await response.read())
            if stream or request.chat:
                async for now, event in _events(response.content):
                    take(answer, now, event)
                    if on_chunk:
                        on_chunk(answer)
            else:
                whole = await response.read()
                take(answer, time.perf_counter(), whole)
        if not (answer.meta_info.get("finish_reason") and answer.output_ids):
            raise CommandError("the stream ended before the answer did")
    except (aiohttp.ClientError, msgspec.DecodeError, CommandError) as error:
        raise CommandError(f"The request for {request.name} failed: {error}") from None
    return answer


def _body(request: Request, stream: bool) -> bytes:
    sampling: dict[str, object] = {
        **request.native.get("sampling_params", {}),
        "max_new_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "ignore_eos": request.ignore_eos,
    }
    if request.temperature > 0:
        sampling["sampling_seed"] = request.seed
    if request.custom_params:
        sampling["custom_params"] = request.custom_params
    body = {"input_ids": list(request.input_ids), "sampling_params": sampling, "stream": stream}
    rid = {"rid": request.rid} if request.rid else {}
    return msgspec.json.encode({**request.native, **body, **rid})


def _chat_body(request: Request) -> bytes:
    """The last fields have SGLang tell what /generate tells."""
    body = {
        **(request.chat or {}),
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "seed": request.seed if request.temperature > 0 else None,
        "ignore_eos": request.ignore_eos,
        "custom_params": request.custom_params,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "return_output_ids_in_sglext": True,
        "return_spec_tokens_details": True,
        "return_cached_tokens_details": True,
    }
    return msgspec.json.encode({key: value for key, value in body.items() if value is not None})


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[tuple[float, bytes]]:
    """Splits lines here, because an event repeats the whole answer and outgrows `readline`."""
    rest = b""
    async for data in content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                yield now, event


def _take(answer: Answer, now: float, event: bytes) -> None:
    chunk = msgspec.json.decode(event, type=_Chunk)
    finish = chunk.meta_info.get("finish_reason") or {}
    _check(chunk.error or (finish if finish.get("type") == "abort" else None))
    before = len(answer.output_ids)
    # A server with --incremental-streaming-output sends only what is new.
    if before + len(chunk.output_ids) == chunk.meta_info.get("completion_tokens"):
        answer.output_ids += chunk.output_ids
        answer.text += chunk.text or ""
    else:
        answer.output_ids, answer.text = chunk.output_ids, chunk.text or ""
    answer.meta_info = chunk.meta_info
    _arrived(answer, now, len(answer.output_ids) - before)


def _take_chat(answer: Answer, now: float, event: bytes) -> None:
    """Tokens that a parser of tool calls holds back count as having come when it lets them go."""
    chunk, meta = msgspec.json.decode(event, type=_ChatChunk), answer.meta_info
    _check(chunk.error)
    for choice in chunk.choices:
        answer.text += choice.get("delta", {}).get("content") or ""
        meta["finish_reason"] = choice.get("finish_reason")
        _check("the server aborted it" if meta["finish_reason"] == "abort" else None)
    if extra := chunk.sglext:
        answer.output_ids = extra.get("output_ids", [[]])[0]
        meta |= extra.get("spec_tokens_details", {})
        cached = extra.get("cached_tokens_details", {})
        meta["cached_tokens"] = sum(cached.get(tier, 0) for tier in ("device", "host", "storage"))
    # The first event has no count, and is sent when the first token is there.
    before, usage = meta.get("completion_tokens", 0), chunk.usage or {}
    meta |= usage | {"completion_tokens": usage.get("completion_tokens", max(1, before))}
    _arrived(answer, now, meta["completion_tokens"] - before)


def _check(error: Any) -> None:
    if error:
        raise CommandError(error.get("message", error) if isinstance(error, dict) else error)


def _arrived(answer: Answer, now: float, new: int) -> None:
    if new > 0:
        if answer.arrivals and answer.last == now:  # read together, so they came together
            new += answer.arrivals.pop()[1]
        answer.arrivals.append((now, new))

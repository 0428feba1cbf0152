"""From the arrival times of tokens to speeds and latencies."""

import bisect
import itertools
from collections.abc import Sequence

import msgspec
import numpy as np

from sglang_spec.cli.generate import Answer

# With fewer, the clean steps are mostly the run's tail, where the batch is small.
_LEAST_DECODE_COVERAGE = 0.5


class Percentiles(msgspec.Struct):
    median: float
    p99: float


class Metrics(msgspec.Struct):
    output_tokens: int
    seconds: float
    tokens_per_s: float | None  # end to end; None with a warm cache
    decode_tokens_per_s: float | None  # of the server, while no prefill holds decoding up
    decode_coverage: float | None  # share of the decoded tokens that this figure rests on
    user_tokens_per_s: float | None  # of a request after its first token, hold-ups and all
    ttft_s: Percentiles | None  # None with a warm cache
    tpot_s: Percentiles | None  # over requests, of each one's mean
    itl_s: Percentiles | None  # over tokens; those of one chunk share its wait
    accept_length: float | None
    cached_share: float | None  # of the prompts' tokens


class Timing(msgspec.Struct):
    """What is kept of one request."""

    name: str
    task: str
    prompt_tokens: int
    output_tokens: int
    sent_s: float  # since the run began
    ttft_s: float
    decode_s: float
    decode_tokens: int
    verify_ct: int | None

    @classmethod
    def of(cls, answer: Answer, began: float) -> "Timing":
        return cls(
            answer.request.name,
            answer.request.task,
            answer.meta_info.get("prompt_tokens") or len(answer.request.input_ids),
            len(answer.output_ids),
            answer.sent - began,
            answer.first - answer.sent,
            answer.last - answer.first,
            answer.decode_tokens,
            answer.meta_info.get("spec_verify_ct"),
        )


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, [50, 99]).tolist()) if values else None


def user_speed(timings: Sequence[Timing]) -> float | None:
    return ratio(sum(t.decode_tokens for t in timings), sum(t.decode_s for t in timings))


def ttft(timings: Sequence[Timing]) -> Percentiles | None:
    return percentiles([timing.ttft_s for timing in timings])


def tpot(timings: Sequence[Timing]) -> Percentiles | None:
    return percentiles([t.decode_s / t.decode_tokens for t in timings if t.decode_tokens])


def measure(answers: Sequence[Answer], *, warm_cache: bool = False) -> Metrics:
    began = min(answer.sent for answer in answers)
    seconds = max(answer.last for answer in answers) - began
    timings = [Timing.of(answer, began) for answer in answers]
    tokens = sum(timing.output_tokens for timing in timings)
    speed, coverage = _decode_speed(answers, prefills=() if warm_cache else answers)
    cached = sum(answer.meta_info.get("cached_tokens", 0) for answer in answers)
    gaps = (gap for answer in answers for gap in itertools.pairwise(answer.arrivals))
    waits = [(end - start) / n for (start, _), (end, n) in gaps for _ in range(n)]
    return Metrics(
        output_tokens=tokens,
        seconds=seconds,
        tokens_per_s=None if warm_cache else ratio(tokens, seconds),
        decode_tokens_per_s=speed if (coverage or 0) >= _LEAST_DECODE_COVERAGE else None,
        decode_coverage=coverage,
        user_tokens_per_s=user_speed(timings),
        ttft_s=None if warm_cache else ttft(timings),
        tpot_s=tpot(timings),
        itl_s=percentiles(waits),
        accept_length=_accept_length(timings),
        cached_share=ratio(cached, sum(timing.prompt_tokens for timing in timings)),
    )


def busy_share(answers: Sequence[Answer], start: float, end: float) -> float:
    """How much of the time from `start` to `end` had a request in flight."""
    busy, counted = 0.0, start
    for sent, last in sorted((answer.sent, min(answer.last, end)) for answer in answers):
        busy += max(0, last - max(sent, counted))
        counted = max(counted, last)
    return busy / (end - start)


def _accept_length(timings: Sequence[Timing]) -> float | None:
    """Tokens per step, without the prefill's. A request with no verify took a step for each."""
    if not any(timing.verify_ct for timing in timings):
        return None
    steps = sum(timing.verify_ct or timing.output_tokens - 1 for timing in timings)
    return ratio(sum(timing.output_tokens - 1 for timing in timings), steps)


def _decode_speed(
    answers: Sequence[Answer], prefills: Sequence[Answer]
) -> tuple[float | None, float | None]:
    """The speed while no prefill held decoding up, and the share of the tokens that came then.

    A prefill lies in the wait in which its first token came or, since SGLang's overlap scheduler
    reports a step late, in the one before. A newcomer's earlier time in the queue holds nobody up.
    """
    # The run is cut at every arrival, into slices that each have a rate of tokens.
    edges = np.unique([time for answer in answers for time, _ in answer.arrivals])
    seconds, rates = np.diff(edges), np.zeros(len(edges) - 1)
    newcomers = sorted((answer.first, answer.sent) for answer in prefills)
    for answer in answers:
        times, tokens = np.array(answer.arrivals).T
        at = np.searchsorted(edges, list(times))
        rates[at[0] : at[-1]] += np.repeat(tokens[1:] / np.diff(times), np.diff(at))
        low, high = (bisect.bisect(newcomers, (time, np.inf)) for time in (times[0], times[-1]))
        for first, sent in newcomers[low:high]:
            end = np.searchsorted(times, first)
            start = end - 2 if end >= 2 and sent < times[end - 1] else end - 1
            seconds[at[start] : at[end]] = 0
    kept, decoded = float(rates @ seconds), sum(answer.decode_tokens for answer in answers)
    return ratio(kept, float(seconds[rates > 0].sum())), ratio(kept, decoded)

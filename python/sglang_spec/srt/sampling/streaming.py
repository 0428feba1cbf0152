"""Keeps an answer's text the same, however its tokens are grouped."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.environ import envs

from sglang_spec.srt.releases.current import stream_states

INCOMPLETE = "\ufffd"
_MOST_CHARACTER_BYTES = 4
_UNSTREAMED_INTERVAL = envs.SGLANG_FORCE_STREAM_INTERVAL.get()


def never_resend(
    original: Callable[..., list[str]], manager: Any, output: Any, *rest: Any
) -> list[str]:
    """While a character is incomplete, SGLang sends the text that it judges printable.

    It may judge less of it so a token later, and then forgets how much it has sent.
    """
    states = stream_states(manager, output, *rest)
    sent = [(state, state.sent_offset) for state in states if state]
    texts = original(manager, output, *rest)
    for state, offset in sent:
        state.sent_offset = max(state.sent_offset, offset)
    return texts


def may_begin_stop(text: str, stops: Sequence[str]) -> bool:
    """An incomplete character at the end may be the next one of a stop."""
    return any(
        text.endswith(INCOMPLETE) or stop.startswith(text[-length:])
        for stop in stops
        for length in range(1, min(len(text), len(stop)) + 1)
    )


def look_back(original: Callable[..., int], req: Any, *args: Any) -> int:
    """The last tokens in which stops are sought. At worst each byte of a stop is a token."""
    params = req.sampling_params
    sizes = (len(stop.encode(errors="surrogatepass")) for stop in params.stop_strs)
    longest = max([_MOST_CHARACTER_BYTES * params.stop_regex_max_len, *sizes])
    return min(original(req, *args) + longest, len(req.output_ids))


def hold_back_stops(_original: Callable[[Any], bool], req: Any) -> bool:
    """SGLang also cuts an answer at a `stop_regex`, if the answer spells that pattern out."""
    stops = [*req.sampling_params.stop_strs, *req.sampling_params.stop_regex_strs]
    return bool(stops) and may_begin_stop(req.tail_str(), stops)


def hold_back_unstreamed(
    original: Callable[..., None], streamer: Any, reqs: list[Any], *args: Any, **kwargs: Any
) -> None:
    """An answer that is not streamed leaves the scheduler in parts too, and none is taken back."""
    ready = [
        req
        for req in reqs
        if req.stream
        or len(req.output_ids) % _UNSTREAMED_INTERVAL
        or req.finished()
        or not req.check_match_stop_str_prefix()
    ]
    original(streamer, ready, *args, **kwargs)

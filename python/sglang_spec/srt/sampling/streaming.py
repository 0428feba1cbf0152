"""Keeps a stream's text the same, however its tokens are grouped."""

from collections.abc import Callable
from typing import Any

from sglang_spec.srt.releases.current import stream_states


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


def hold_back_stops(original: Callable[[Any], bool], req: Any) -> bool:
    """An incomplete character at the end may be the next one of a stop string."""
    incomplete = req.sampling_params.stop_strs and req.tail_str().endswith("\ufffd")
    return bool(incomplete) or original(req)

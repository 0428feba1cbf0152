"""In a target's scheduler: text that a session's turn kept from drafters stays kept from them."""

from collections.abc import Callable
from typing import Any

from sglang_spec.config.parse import FIELD


def inherit_opt_out(
    original: Callable[..., Any], session: Any, turn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Here, because a turn that ends with its prefill is never seen by a round."""
    custom = (turn.sampling_params.custom_params or {}) | getattr(session, "spectre_terms", {})
    if custom.get("spectre") is False:
        turn.sampling_params.custom_params = custom
        # A turn that asks for PARSE has let a drafter read its own text, and no other turn's.
        session.spectre_terms = {"spectre": False} | ({} if custom.get(FIELD) else {FIELD: False})
    return original(session, turn, *args, **kwargs)

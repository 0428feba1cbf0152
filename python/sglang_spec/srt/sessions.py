"""In a target's scheduler: text that a session's turn kept from drafters stays kept from them."""

from collections.abc import Callable
from typing import Any

from sglang_spec.config.consent import strictest
from sglang_spec.config.parse import FIELD


def inherit_opt_out(
    original: Callable[..., Any], session: Any, turn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Here, because a turn that ends with its prefill is never seen by a round."""
    custom = turn.sampling_params.custom_params or {}
    own, earlier = custom.get("spectre"), getattr(session, "spectre_terms", {"spectre": True})
    terms = earlier | {"spectre": strictest((own, earlier["spectre"]))}
    # A turn that asks for PARSE has let a drafter read its own text, and no other turn's.
    if own == "local" or (terms["spectre"] is False and not custom.get(FIELD)):
        terms[FIELD] = False
    turn.sampling_params.custom_params, session.spectre_terms = custom | terms, terms
    return original(session, turn, *args, **kwargs)

"""Makes a request for no tokens, which scores its prompt, answer alike in every batch."""

from collections.abc import Callable
from typing import Any


def drop_unused_token(
    original: Callable[..., None], manager: Any, meta: Any, state: Any, *args: Any, **kwargs: Any
) -> None:
    """The top logprobs and those of given ids stay: `/v1/score` reads them."""
    original(manager, meta, state, *args, **kwargs)
    if state.obj.sampling_params.get("max_new_tokens") == 0:
        meta["output_token_logprobs"], meta["output_token_logprobs_length"] = [], 0

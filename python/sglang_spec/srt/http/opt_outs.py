"""Finds what a request says about drafters outside its sampling parameters: in a proxy's header, in
a stray key, or in the earlier turns of its conversation."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang_spec.config.consent import SALT_HEADERS, WORD_HEADERS, Word
from sglang_spec.config.options import Options
from sglang_spec.srt.http import custom_params
from sglang_spec.srt.http.bodies import body_of, headers_of
from sglang_spec.srt.options import options_of

logger = logging.getLogger(__name__)

Original = Callable[..., Any]

# With "local" beside it, a false keeps the text from PARSE too.
_KEPT_BACK: set[Word] = {False, "local"}
_MEANINGS: dict[str, set[Word]] = {
    **{text: {True} for text in ("true", "on", "1")},
    **dict.fromkeys(("false", "off", "0"), _KEPT_BACK),
    "local": {"local"},
    "": set(),
}
_INHERITED = "spectre_earlier_words"
# Like SGLang's store of responses, it belongs to one worker, and forgets nothing.
_of_responses: dict[str, Word] = {}


def words_around(request: Any, body: dict[str, Any]) -> set[Word]:
    """A proxy may add its header to a client's, so every value counts."""
    words = custom_params.refusals_in(body)
    for text in ",".join(headers_of(request, WORD_HEADERS)).lower().split(","):
        if text.strip() not in _MEANINGS:
            raise ValueError("X-Spectre: it must be true, local or false.")
        words |= _MEANINGS[text.strip()]
    if hasattr(request, "scope"):  # it came over HTTP
        strays = {n: v for n, v in request.headers.items() if n not in WORD_HEADERS + SALT_HEADERS}
        words |= custom_params.refusals_in(dict(request.query_params), strays)
        words |= request.scope.get(_INHERITED, set())
    return words


def doubts_about(request: Any, options: Options) -> set[Word]:
    """SGLang's router drops X-Spectre, and its older releases drop `custom_params` too. So what has
    come through one may have been kept back, unless the operator has ruled that out.

    It drops a client's other headers as well, and leaves the one that its HTTP library adds.
    """
    may_send = options.role == "target" and (options.drafters or options.has_admin)
    if options.trusts_routers or not (may_send and hasattr(request, "scope")):
        return set()
    if headers_of(request, ("accept", "accept-encoding", "user-agent")) != ["*/*"]:
        return set()
    _warn_of_router()
    return {"local"}


@functools.cache
def _warn_of_router() -> None:
    logger.warning(
        "sglang-spec: requests seem to come through SGLang's router, which can drop an opt-out, so "
        "they are kept from drafters. To let them go, launch with --spectre-remote always, use smg "
        "1.13 or later, and have a proxy before it name its header X-Request-Id-Spectre."
    )


async def follow_responses(original: Original, serving: Any, body: Any, request: Any = None) -> Any:
    """Noted before the work, since a response that fails can be stored too, and be continued."""
    if request is not None and serving.enable_response_store:
        if body.previous_response_id:
            earlier = _of_responses.get(body.previous_response_id)
            request.scope[_INHERITED] = {earlier} - {True}  # an earlier yes is none to new text
        defaults = serving.tokenizer_manager.preferred_sampling_params or {}
        doubts = doubts_about(request, options_of(serving.tokenizer_manager.server_args))
        if body.store and (word := _word_of(request, defaults, doubts)) is not None:
            _of_responses[body.request_id] = word
    return await original(serving, body, request)


def _word_of(request: Any, defaults: dict[str, Any], doubts: set[Word]) -> Word:
    params: dict[str, Any] = {}
    body = body_of(request)
    try:
        custom_params.normalize(params, body, defaults, words_around(request, body) | doubts)
    except ValueError:
        return False
    word: Word = params.get("custom_params", {}).get("spectre")
    return word

"""Ends a block of accepted tokens where plain decoding would have stopped."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from sglang_spec.srt.releases.current import GRAMMAR_GOES_FIRST


def stop_tokens(req: Any) -> frozenset[int]:
    if "stop_tokens" not in req.__dict__:
        tokenizer = req.tokenizer
        groups = req.sampling_params.stop_token_ids, req.eos_token_ids, [tokenizer.eos_token_id]
        tokens = (
            t for group in (*groups, tokenizer.additional_stop_token_ids) for t in group or ()
        )
        req.stop_tokens = frozenset(tokens) - {None}
    found: frozenset[int] = req.stop_tokens
    return found


def until_stop(req: Any, tokens: list[int]) -> int:
    """How many of `tokens` count. Advances the grammar over those.

    `req.output_ids` stays as it is, for SGLang to extend in its usual way.
    """
    params, before = req.sampling_params, len(req.output_ids)
    may_end = params.stop_strs or params.stop_regex_strs or req.to_finish
    may_end = may_end or before + len(tokens) > params.max_new_tokens
    if req.grammar is None and not may_end and stop_tokens(req).isdisjoint(tokens):
        return len(tokens)
    for token in tokens:
        req.output_ids.append(token)
        if req.grammar is not None and GRAMMAR_GOES_FIRST:
            _advance_grammar(req, token)
        req.update_finish_state(1)
        if req.grammar is not None:
            if not GRAMMAR_GOES_FIRST:
                _advance_grammar(req, token)
            req.grammar.finished = req.finished()
        if req.finished() or req.to_finish:
            break
    count = len(req.output_ids) - before
    del req.output_ids[before:]
    req.spectre_verdict = (req.finished_reason, req.finished_len)
    req.finished_reason = req.finished_len = None
    return count


def _advance_grammar(req: Any, token: int) -> None:
    try:
        req.grammar.accept_token(token)
    except ValueError:
        message = "The grammar refused a token that its own mask allowed."
        req.to_finish = FINISH_ABORT(
            message, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError"
        )


def update_finish_state(original: Callable[..., None], req: Any, *args: Any, **kwargs: Any) -> None:
    verdict = req.__dict__.pop("spectre_verdict", None)
    if verdict is None:
        original(req, *args, **kwargs)
    else:
        req.finished_reason, req.finished_len = verdict

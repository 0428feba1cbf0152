"""PARSE's patches of the scheduler. `srt/patches.py` gives the reason for each."""

from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]


def settle_tokens(original: Original, processor: Any, result: Any, batch: Any) -> Any:
    judged: dict[int, list[int]] = result.__dict__.get("spectre_judged", {})
    # SGLang keeps no accounts of a round for a request that it takes for retracted.
    for index in judged:
        batch.reqs[index].is_retracted = True
    tokens = original(processor, result, batch)
    for index, kept in judged.items():
        req, tokens[index] = batch.reqs[index], kept
        req.is_retracted = False
        req.kv.kv_committed_len += len(kept)
    count = sum(map(len, judged.values()))
    result.num_correct_drafts += count
    # The reporter is about to add the whole batch to these.
    reporter = processor.metrics_reporter
    reporter.spec_num_accept_tokens -= count
    reporter.spec_num_correct_drafts -= count - len(judged)
    reporter.spec_num_forward_ct -= len(judged)
    return tokens


def skip_empty_chunks(original: Original, accumulator: Any, *, req: Any) -> None:
    if req.finished() or not 0 < req.send_token_offset == len(req.output_ids):
        original(accumulator, req=req)

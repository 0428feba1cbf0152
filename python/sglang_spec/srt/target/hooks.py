"""The target's smaller patches. `srt/patches/` gives the reason for each."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from sglang_spec.srt.releases.current import commit_verify
from sglang_spec.srt.target.stops import until_stop

Original = Callable[..., Any]


def resolve_tokens(original: Original, processor: Any, result: Any, batch: Any, *rest: Any) -> Any:
    step = result.__dict__.pop("spectre_step")
    processor.model_worker.settle(step)
    absent = [place for place, count in enumerate(result.accept_lens.tolist()) if not count]
    result.cap_lens = result.cap_lens * (result.accept_lens > 0)
    tokens, count = commit_verify(original, processor, result, batch, absent, *rest), 0
    for place, kept in step.judged.items():
        if not ((req := batch.reqs[place]).finished() or req.is_retracted):
            # Only now is every earlier token in the request, and no earlier step still to end it.
            tokens[place] = kept[: until_stop(req, kept)] if kept else []
            count += len(tokens[place])
            req.kv.kv_committed_len += len(tokens[place])
    result.num_correct_drafts += count
    # The reporter is about to add the whole batch to these.
    reporter = processor.metrics_reporter
    reporter.spec_num_accept_tokens -= count
    reporter.spec_num_correct_drafts -= count - len(absent)
    reporter.spec_num_forward_ct -= len(absent)
    return tokens


def forget_answers(original: Original, wrapper: Any, *, flush_cache: Any, **others: Any) -> None:
    def flush() -> bool:
        if is_flushed := bool(flush_cache()):
            flush_cache.__self__.spectre.forget_answers()
        return is_flushed

    original(wrapper, flush_cache=flush, **others)


def skip_empty_chunks(original: Original, accumulator: Any, *, req: Any) -> None:
    if req.finished() or not 0 < req.send_token_offset == len(req.output_ids):
        original(accumulator, req=req)


def keep_those_that_sit_out(original: Original, scheduler: Any, batch: Any) -> list[Any]:
    step = scheduler.spectre.in_flight()
    idle = [step.reqs[place] for place, kept in step.judged.items() if not kept] if step else []
    return [req for req in original(scheduler, batch) if req not in idle]


def correct_meta_info(original: Original, manager: Any, meta: Any, output: Any, index: int) -> None:
    original(manager, meta, output, index)
    if "spec_verify_ct" in meta:
        rounds, correct = meta["spec_verify_ct"], meta["spec_num_correct_drafts"]
        proposed = output.spec_num_cap_tokens[index] - rounds
        meta["spec_num_proposed_drafts"] = proposed
        meta["spec_accept_rate"] = correct / proposed if proposed else 0.0
        # The first token comes from the prefill, not from a round.
        meta["spec_accept_length"] = (correct + rounds) / rounds


def report_decode_stats(original: Original, reporter: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang divides by rounds times a fixed length; lend it the true mean length."""
    if not (rounds := reporter.spec_num_forward_ct):
        return  # all requests were PARSE's, and SGLang would divide by zero
    with get_spec().override(speculative_num_draft_tokens=reporter.spec_num_cap_tokens / rounds):
        original(reporter, *args, **kwargs)

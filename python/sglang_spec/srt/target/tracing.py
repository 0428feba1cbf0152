"""Fills the stages that SGLang's tracing has for speculation."""

from sglang.srt.observability.req_time_stats import RequestStage, RequestStageConfig
from sglang.srt.observability.trace import get_global_tracing_enabled

from sglang_spec.srt.target.results import StepInFlight

_VERIFY = RequestStageConfig("spec_verify", level=RequestStage.SPEC_DRAFT.level)


def record(step: StepInFlight) -> None:
    """Once the step is settled. Drafting is the wait for drafts and the choice among them."""
    if not (get_global_tracing_enabled() and step.plan):
        return
    began_at = step.started_at - step.gap_s - (step.plan.waited_s or 0.0)
    sizes = iter(step.plan.verified.tolist())
    for place, (req, count) in enumerate(zip(step.reqs, step.cut().counts.tolist(), strict=True)):
        if place not in step.judged and (size := next(sizes)) and count:
            req.time_stats.trace_slice(RequestStage.SPEC_DRAFT, began_at, step.started_at)
            counts = {"num_proposed_drafts": size, "num_correct_drafts": count - 1}
            req.time_stats.trace_slice(_VERIFY, step.started_at, step.ends_at, counts)

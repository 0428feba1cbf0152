"""The target's smaller patches. `srt/patches.py` gives the reason for each."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.utils.common import require_mlp_sync

from sglang_spec.srt.cpu import platform

Original = Callable[..., Any]


def reserve_per_decode(_original: Original) -> int:
    ragged = platform.is_active() and not require_mlp_sync()
    return 1 if ragged else int(get_spec().speculative_num_draft_tokens)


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

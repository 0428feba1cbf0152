"""Keeps the state of recurrent layers in step with the tokens that a verify accepts.

A verify leaves a request's state alone, and saves one after each row. A plain step advances it.
Either may pass a multiple of `--mamba-track-interval`, whose state goes to the prefix cache.
"""

from typing import Any

from sglang.srt.runtime_context import mamba_track_grid
from sglang.srt.speculative.spec_utils import (
    commit_mamba_states_after_verify,
    prepare_mamba_track_for_verify,
)

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.target.round import Block
from sglang_spec.srt.releases.current import FUSED_ACCEPT, tracks_decode_state
from sglang_spec.srt.target.results import StepInFlight
from sglang_spec.srt.target.runner import Loaded, VerifyRunner
from sglang_spec.verify.accept import Accepted


class RecurrentState:
    def __init__(self, target_worker: Any, runner: VerifyRunner) -> None:
        self._worker, self._runner = target_worker, runner
        linear = getattr(runner.model_runner.attn_backend, "linear_attn_backend", None)
        if getattr(linear, FUSED_ACCEPT, None) is not None:
            raise ConfigError(
                "With --disable-radix-cache, FlashInfer's verify keeps this model's state where a "
                "step without drafts cannot read it: add --linear-attn-verify-backend triton."
            )

    def track(self, batch: Any) -> None:
        """Call on a loaded batch, before its forward pass."""
        prepare_mamba_track_for_verify(batch)
        if batch.forward_mode.is_decode() and tracks_decode_state(batch):
            due = batch.seq_lens % mamba_track_grid(batch.tree_cache.page_size) == 0
            batch.mamba_track_mask = due & (batch.mamba_track_indices >= 0)

    def commit(self, batch: Any, loaded: Loaded, accepted: Accepted) -> None:
        if batch.forward_mode.is_target_verify():
            with self._runner.graphs(loaded.width):
                commit_mamba_states_after_verify(
                    self._worker, batch, accepted.counts, accepted.rows, loaded.width
                )

    def settle(self, step: StepInFlight, kept: Block) -> None:
        for place in (kept.counts < step.read().counts).nonzero()[0]:
            _keep_out_of_cache(step.reqs[place])

    def release(self, req: Any) -> None:
        if req.kv.kv_committed_len < req.seqlen - 1:  # SGLang leaves a last, mixed step uncounted
            _keep_out_of_cache(req)


def _keep_out_of_cache(req: Any) -> None:
    """With no tracked state, the cache would take the live one, which has read past the text."""
    if req.kv.mamba_ping_pong_track_buffer is None and not req.is_retracted:
        req.skip_radix_cache_insert = True

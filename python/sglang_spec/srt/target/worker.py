"""The speculative worker. `_round` is one whole round of the target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker

from sglang_spec.protocol.arrays import Array
from sglang_spec.srt.memory import set_aside
from sglang_spec.srt.models import is_recurrent, require_plain_kv
from sglang_spec.srt.options import options_of
from sglang_spec.srt.releases import current as release
from sglang_spec.srt.step.batches import part_of
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.target.head import HeadServer
from sglang_spec.srt.target.hidden_states import HiddenStateCapture
from sglang_spec.srt.target.mixed import MixedStep
from sglang_spec.srt.target.recorder import Recorder
from sglang_spec.srt.target.recurrent import RecurrentState
from sglang_spec.srt.target.results import NO_STATE, Progress, StepInFlight
from sglang_spec.srt.target.runner import VerifyRunner
from sglang_spec.srt.target.sampler import VerifySampler
from sglang_spec.srt.target.service import Drafts, TargetService
from sglang_spec.srt.target.staging import StagedStep
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import upload
from sglang_spec.verify.layout import Layout


class SpectreWorker(BaseSpecWorker):
    service: TargetService  # attached once the scheduler is complete
    runner: VerifyRunner

    def __init__(self, target_worker: Any, server_args: Any, **_launch: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = target_worker.model_runner
        self._sampler = VerifySampler(self.model_runner)
        self._options = options_of(server_args)
        self._leads, path = Ranks().is_leader, self._options.dspark_path
        self.head = HeadServer(self.model_runner, path, leader=self._leads) if path else None
        layers = self.head.layers if self.head else self._options.record_layers
        self.hidden_states = HiddenStateCapture(self.model_runner, layers)
        self._recorder: Recorder | None = None
        self._recurrent: RecurrentState | None = None
        row_bytes = len(layers) * self.model_runner.model_config.hidden_size * 2
        self._room = set_aside(
            self.model_runner, row_bytes, self.head.graph_bytes if self.head else 0
        )

    def init_attention_backends(self) -> None:
        del self._room  # the KV pool has its size
        require_plain_kv(self.model_runner)
        self.runner = VerifyRunner(self.model_runner)
        if is_recurrent(self.model_runner.model_config):
            self._recurrent = RecurrentState(self.target_worker, self.runner)
        if self.head and self._leads:
            self.head.reserve()
            self.hidden_states.sinks.append(self.head)
        if (folder := self._options.record_path) and self._leads:
            self._recorder = Recorder(self.model_runner, folder, len(self._options.record_layers))
            self.hidden_states.sinks.append(self._recorder)

    def init_cuda_graphs(self) -> None:
        self.runner.capture()

    def forward_batch_generation(self, batch: Any, **extras: Any) -> GenerationBatchResult:
        if batch.forward_mode.is_decode():
            return self._round(batch, release.grammar_barrier(self.target_worker, extras)).result
        if batch.forward_mode.is_idle():
            idle = self.runner.idle(batch)
            result = self.target_worker.forward_batch_generation(None, idle, is_verify=True)
            result.next_token_ids, result.next_draft_input = torch.zeros(0), NO_STATE
            return result
        prefill_s = self.service.before_prefill(batch)
        if batch.forward_mode.is_mixed():
            result = self._mixed_step(batch, release.grammar_barrier(self.target_worker, extras))
        else:
            result = self.target_worker.forward_batch_generation(batch)
        self.hidden_states.after_prefill(batch, result.logits_output)
        StepInFlight(batch.reqs, result, {}).ends_at += prefill_s
        return result

    def _mixed_step(self, batch: Any, grammar_barrier: Callable[[], None] | None) -> Any:
        """SGLang's sampler lacks the running requests' penalties, so ours picks every token."""
        step = MixedStep(batch, last := self.service.in_flight(), grammar_barrier)
        result = self.target_worker.forward_batch_generation(batch, is_verify=True)
        self.settle(last)
        step.progress.advance_grammars()
        logits = result.logits_output.next_token_logits
        picked = self._sampler.sample(batch, step.loaded, logits, step.unseen())
        result.next_token_ids = picked.tokens[:, 0]
        return result

    def _round(self, whole: Any, grammar_barrier: Callable[[], None] | None) -> StepInFlight:
        service, last = self.service, self.service.in_flight()
        judged = service.judge(whole)
        active = [place for place in range(len(whole.reqs)) if place not in judged]
        if not active:
            return StepInFlight.without_rows(whole.reqs, judged)
        batch = part_of(whole, active) if judged else whole

        # While the device works on the last step: price this one, set it up at its likely width,
        # and take in the drafters' trees.
        progress = Progress(batch, last, grammar_barrier)
        width = service.begin(progress)
        staged = StagedStep(self.runner, batch, progress, width) if width else None
        has_gap = service.listen(last)

        # The gap: read the last step's tokens, choose the drafts that follow them, and launch.
        # A round that expects no drafts has no gap, for it can launch without those tokens.
        drafts = service.choose(progress, has_gap=True) if has_gap else None
        contexts, roots = progress.ends(batch.device)
        if progress.is_over and self.runner.may_differ:
            return StepInFlight.without_rows(whole.reqs, judged)
        layout, on_device = _layout(contexts, roots, drafts)
        if drafts and self.runner.can_stage:
            if not (staged and staged.width == drafts.width):
                staged = StagedStep(self.runner, batch, progress, drafts.width)
            staged = staged.for_layout(layout)
            loaded, inputs = staged.fill(layout), (None, staged.forward)
            self.target_worker.set_hicache_consumer(batch.hicache_consumer_index)
        else:
            loaded = self.runner.load(batch, layout, progress.allocated, roots=on_device)
            inputs = batch, None
        if self._recurrent:
            self._recurrent.track(batch)
        with service.launching(), self.runner.graphs(loaded.width):
            result = self.target_worker.forward_batch_generation(*inputs, is_verify=True)

        # While the device works on this step: settle the last one, and queue this one's accepting.
        if not has_gap:  # the drafters work on, and show when a gap would pay again
            service.choose(progress, has_gap=False)
        self.settle(last)
        progress.advance_grammars()
        logits = result.logits_output.next_token_logits[: len(loaded.owners)]
        accepted = self._sampler.sample(batch, loaded, logits, progress.read())
        self.runner.keep(batch, layout, accepted)
        if self._recurrent:
            self._recurrent.commit(batch, loaded, accepted)
        self.hidden_states.after_verify(batch, loaded, accepted, result.logits_output)
        _report(result, whole, active, layout, accepted)
        return service.launched(StepInFlight(whole.reqs, result, judged), batch, accepted)

    def settle(self, step: StepInFlight | None) -> None:
        """Call before the next step's tokens are picked, and before SGLang takes this one's."""
        if step and not step.is_settled:
            self.service.account(step, kept := step.settle())
            if self._recurrent:
                self._recurrent.settle(step, kept)

    def prepare_for_kv_cache_release(self, req: Any) -> None:
        if self._recorder:
            self._recorder.save(req)
        if self._recurrent:
            self._recurrent.release(req)

    def insert_prompt_tails(self, batch: Any) -> None:
        """A decode server calls this of NGRAM's worker. We meet a request in its first round."""

    def _refuse_corpus(self, *_args: Any) -> None:
        raise ValueError("External corpora are for --speculative-algorithm NGRAM.")

    add_external_corpus = remove_external_corpus = list_external_corpora = _refuse_corpus


def _layout(
    contexts: Array, roots: Array | torch.Tensor, drafts: Drafts | None
) -> tuple[Layout, torch.Tensor | None]:
    """Also returns the roots, if the host lacks them."""
    if drafts is None:
        (tokens, parents), counts = (
            np.zeros((2, len(contexts), 1), np.int64),
            np.ones_like(contexts),
        )
    else:
        tokens, parents = drafts.rows["token"].copy(), drafts.rows["parent"]
        counts = 1 + drafts.counts
    if isinstance(roots, torch.Tensor):
        return Layout(tokens, parents, counts, contexts), roots
    tokens[:, 0] = roots
    return Layout(tokens, parents, counts, contexts), None


def _report(result: Any, batch: Any, active: list[int], layout: Layout, accepted: Accepted) -> None:
    """SGLang reads each request's tokens, logprobs and hidden states, padded to one stride."""
    sizes, tokens, counts, rows = layout.counts, accepted.tokens, accepted.counts, accepted.rows
    if len(active) < len(batch.reqs):  # what the others get here is not read
        places = np.zeros(len(batch.reqs), np.int64)
        places[active] = np.arange(len(active))
        (index,) = upload((places,), batch.device)
        sizes, tokens, counts, rows = sizes[places], tokens[index], counts[index], rows[index]
    result.next_token_ids, result.accept_lens = tokens.flatten(), counts
    result.cap_lens = torch.from_numpy(sizes)
    result.speculative_output_stride = result.speculative_num_draft_tokens = tokens.shape[1]
    output = result.logits_output
    if batch.return_hidden_states:
        output.hidden_states = output.hidden_states[rows.flatten()]
    if batch.return_logprob:
        output.next_token_logits = output.next_token_logits[rows.flatten()]
        release.compute_logprobs(batch, output, tokens)

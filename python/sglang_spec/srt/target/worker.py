"""The speculative worker: one round on the target."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker

from sglang_spec.srt.batches import part_of, require_plain_kv
from sglang_spec.srt.launch import options_of
from sglang_spec.srt.ranks import Ranks
from sglang_spec.srt.target.accept import accept
from sglang_spec.srt.target.head import HeadServer
from sglang_spec.srt.target.picker import Picker
from sglang_spec.srt.target.recorder import Recorder
from sglang_spec.srt.target.step import Step
from sglang_spec.srt.target.tap import Tap

if TYPE_CHECKING:
    from sglang_spec.srt.target.exchange import Exchange


class _Verified(NamedTuple):
    """One request's part of a verify step."""

    start: int
    size: int
    path: list[int]
    tokens: list[int]


_SAT_OUT = _Verified(0, 0, [0], [])


class SpectreWorker(BaseSpecWorker):
    exchange: "Exchange"  # attached once the scheduler is complete
    step: Step

    def __init__(self, target_worker: Any, server_args: Any, **_launch: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = target_worker.model_runner
        self.picker = Picker(self.model_runner)
        self._options = options_of(server_args)
        self._leads, path = Ranks().is_leader, self._options.dspark_path
        self.head = HeadServer(self.model_runner, path, leader=self._leads) if path else None
        layers = self.head.layers if self.head else self._options.record_layers
        self.tap = Tap(self.model_runner, layers)
        self._recorder: Recorder | None = None

    def init_attention_backends(self) -> None:
        require_plain_kv(self.model_runner)
        self.step = Step(self.model_runner)
        if self.head and self._leads:
            self.head.reserve()
            self.tap.sinks.append(self.head)
        if (folder := self._options.record_path) and self._leads:
            self._recorder = Recorder(self.model_runner, folder, len(self._options.record_layers))
            self.tap.sinks.append(self._recorder)

    def forward_batch_generation(self, batch: Any, **_pipeline: Any) -> GenerationBatchResult:
        if batch.forward_mode.is_idle():
            idle = self.step.idle(batch)
            return self.target_worker.forward_batch_generation(None, idle, is_verify=True)
        if not batch.forward_mode.is_decode():
            self.exchange.announce(batch)
            result = self.target_worker.forward_batch_generation(batch)
            self.tap.after_prefill(batch, result.logits_output)
            return result

        judged = self.exchange.judge(batch)
        active = [index for index in range(len(batch.reqs)) if index not in judged]
        rounds: list[_Verified]
        if not active:
            result, rounds = GenerationBatchResult(LogitsProcessorOutput(None)), []
        elif judged:
            result, rounds = self._verify(part := part_of(batch, active))
            batch.seq_lens[active], batch.seq_lens_cpu[active] = part.seq_lens, part.seq_lens_cpu
        else:
            result, rounds = self._verify(batch)
        by_place = dict(zip(active, rounds, strict=True))
        _report(result, batch, [by_place.get(i, _SAT_OUT) for i in range(len(batch.reqs))])
        result.spectre_judged = judged
        return result

    def _verify(self, batch: Any) -> tuple[GenerationBatchResult, list[_Verified]]:
        layout = self.exchange.collect(batch, self.step.spare_slots(batch))
        self.step.allocate(batch, layout)
        self.step.load(batch, layout)
        result = self.target_worker.forward_batch_generation(batch, is_verify=True)
        self.step.unpad(batch, layout, result.logits_output)
        picks = self.picker.picks(batch, layout, result.logits_output.next_token_logits)
        paths, tokens = map(
            list, zip(*map(accept, batch.reqs, layout.requests, picks), strict=True)
        )
        self.exchange.commit(tokens)
        self.step.keep(batch, layout, paths)
        self.tap.after_verify(batch, layout, paths, result.logits_output)
        if self._recorder:
            self._recorder.save_finished(batch.reqs, tokens)
        return result, list(map(_Verified, layout.starts, layout.counts, paths, tokens))

    def _refuse_corpus(self, *_args: Any) -> None:
        raise ValueError("External corpora are for --speculative-algorithm NGRAM.")

    add_external_corpus = remove_external_corpus = list_external_corpora = _refuse_corpus


def _report(result: Any, batch: Any, rounds: list[_Verified]) -> None:
    """SGLang reads tokens and logprobs padded to one stride."""
    tokens = [own.tokens for own in rounds]
    stride = max(1, *map(len, tokens))
    padded = torch.tensor([new + [0] * (stride - len(new)) for new in tokens])
    result.next_token_ids = padded.flatten()
    result.accept_lens = torch.tensor(list(map(len, tokens)))
    result.cap_lens = torch.tensor([own.size for own in rounds])
    result.speculative_output_stride = result.speculative_num_draft_tokens = stride
    result.grammar_advanced, result.grammar_retained_tokens = True, tokens
    if batch.return_logprob:
        rows = [
            own.start + own.path[min(place, len(own.path) - 1)]
            for own in rounds
            for place in range(stride)
        ]
        output = result.logits_output
        output.next_token_logits = output.next_token_logits[rows]
        compute_spec_logprobs(batch, output, padded.flatten().to(batch.device), chain_stride=stride)

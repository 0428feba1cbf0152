"""Runs draft work on the server's own model runner, alone or inside its users' decode steps."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor
from torch.nn.functional import pad

from sglang_spec.cpu.native import library
from sglang_spec.policy.drafter.passes import DraftPass
from sglang_spec.policy.drafter.scheduler import MAX_WIDTH, Device, Prefill
from sglang_spec.policy.drafter.worth import MAX_STEPS
from sglang_spec.protocol.arrays import Array, ragged
from sglang_spec.protocol.draft_reqs import NO_SLOT, DraftReqs
from sglang_spec.srt.cpu import platform
from sglang_spec.srt.cpu.layers import keep_coarse_copies
from sglang_spec.srt.models import require_plain_kv
from sglang_spec.srt.step.batches import bare_batch, to_forward
from sglang_spec.srt.step.buffers import step_graphs
from sglang_spec.srt.step.inputs import VerifyInput
from sglang_spec.translation.pairs import Alignment
from sglang_spec.verify import candidates
from sglang_spec.verify.beam import Beam, BeamStep
from sglang_spec.verify.device import is_asynchronous, upload
from sglang_spec.verify.layout import Layout

# Whatever the users' backend, trees run on FlashInfer, the one that masks cached tokens too.
_TREE_BACKEND, _TREE_WIDTHS = "flashinfer", (1, 2, 4, 8, MAX_WIDTH)
MOST_ROWS = 512  # of a step. Each has a vocabulary of logits.
Forward = Callable[[Any], Any]


class DraftRunner:
    def __init__(self, runner: Any, *, coarse: bool) -> None:
        require_plain_kv(runner)
        self.model_runner, self._table = runner, runner.req_to_token_pool.req_to_token
        self._first_row = runner.req_to_token_pool.size + 1  # see `hooks.add_draft_rows`
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        self._graphs = step_graphs(runner)
        self.width, self.widths = MAX_WIDTH, _TREE_WIDTHS * _has_tree_backend(runner)
        self._graphs.add_masked(self.widths, _TREE_BACKEND, MOST_ROWS)
        trees = bool(self.widths) or backends == {platform.ATTENTION_BACKEND}
        steps = MAX_STEPS if is_asynchronous(runner.device) else 1
        self.device = Device(steps, runner.max_running_requests, MOST_ROWS, trees)
        self.precision: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )
        if coarse and platform.is_active():
            keep_coarse_copies(runner.model)
            self.precision = library().coarse
        extras = runner.lora_manager or runner.model_config.model_is_mrope
        # Whether a decode step is nothing more than tokens, lengths and slots.
        self.can_join = not (extras or runner.ngram_embedding_manager.enabled)
        self._rows = torch.empty(0)  # of the table, for the pass under way
        candidates.warm_up(runner.device)

    def prefill(self, reqs: DraftReqs, task: Prefill) -> None:
        """Returns once it has run."""
        self._write_table(reqs, task.rows, reqs.cached[task.rows])
        # A target may have added tokens that this model lacks.
        tokens = task.tokens * (task.tokens < self.model_runner.model_config.vocab_size)
        inputs = upload((tokens, task.slots), self.model_runner.device)
        self._extend(self._rows, task.contexts, task.counts, *inputs)[0, 0].item()

    def start(self, reqs: DraftReqs, task: DraftPass, alignment: Alignment | None = None) -> Beam:
        window = task.slots
        if not self.device.trees:  # with no mask, the places that hold no node must go last
            window = np.take_along_axis(window, (window == NO_SLOT).argsort(1, kind="stable"), 1)
        reqs.slots[task.rows[:, None], task.contexts[:, None] + np.arange(window.shape[1])] = window
        self._write_table(reqs, task.rows, task.contexts + window.shape[1])
        runner = self.model_runner
        return Beam(task, runner.device, runner.model_config.vocab_size, alignment)

    def _write_table(self, reqs: DraftReqs, rows: Array, ends: Array) -> None:
        """A request keeps its row, so only the slots after those of its known text are sent."""
        owners, places = ragged(ends - reqs.uploaded[rows])
        columns = reqs.uploaded[rows][owners] + places
        parts = rows + self._first_row, owners, columns, reqs.slots[rows[owners], columns]
        self._rows, whose, where, slots = upload(parts, self.model_runner.device)
        self._table[self._rows[whose], where] = slots.int()
        reqs.uploaded[rows] = reqs.cached[rows]

    def step(self, beam: Beam, users: Any = None, forward: Forward | None = None) -> Any:
        """Launches the beam's next step, inside the `users`' if there is one. Returns theirs."""
        step, plan = beam.next_step(), beam.plan
        contexts = plan.contexts + step.earlier
        if not self.device.trees:
            contexts = contexts - (plan.slots[:, : step.earlier] == NO_SLOT).sum(1)
        if users is None:
            output = self._masked(self.model_runner.forward, self._rows, contexts, step)
            beam.advance(output.logits_output.next_token_logits)
            return output
        own, stride = users.batch_size, step.seen.shape[1] if self.widths else 1
        rows = torch.cat((users.req_pool_indices, self._rows))
        contexts = np.concatenate((users.seq_lens_cpu.numpy() - 1, contexts))
        step = _with_users(step, users, stride, masked=bool(self.widths))
        output = self._masked(forward or self.model_runner.forward, rows, contexts, step)
        logits = output.logits_output.next_token_logits
        output.logits_output.next_token_logits = logits[: own * stride : stride].contiguous()
        beam.advance(logits[own * stride :])
        return output

    def _masked(self, forward: Forward, rows: Tensor, contexts: Array, step: BeamStep) -> Any:
        runner, inputs = self.model_runner, {"input_ids": step.tokens, "out_cache_loc": step.slots}
        if not self.device.trees:
            batch = bare_batch(runner, ForwardMode.DECODE, rows, contexts + 1, **inputs)
            return forward(to_forward(batch, runner))
        info = VerifyInput(
            step.tokens, step.positions, contexts, step.counts, step.seen, masked=bool(self.widths)
        )
        with self._graphs.use(info.draft_token_num):
            mode = ForwardMode.TARGET_VERIFY
            batch = bare_batch(runner, mode, rows, contexts, spec_info=info, **inputs)
            return forward(to_forward(batch, runner))

    def _extend(
        self, rows: Tensor, contexts: Array, counts: Array, tokens: Tensor, slots: Tensor
    ) -> Tensor:
        runner, lengths = self.model_runner, contexts + counts
        sizes = {"extend_lens": counts.tolist(), "prefix_lens": contexts.tolist()}
        inputs = {"input_ids": tokens, "out_cache_loc": slots, "extend_num_tokens": len(tokens)}
        batch = bare_batch(runner, ForwardMode.EXTEND, rows, lengths, **sizes, **inputs)
        logits: Tensor = runner.forward(to_forward(batch, runner)).logits_output.next_token_logits
        return logits

    def trial(self, layout: Layout, rows: Tensor) -> Tensor:
        """The logits of a step of chains, for the cost profile."""
        runner = self.model_runner
        if self.widths:
            width = next(width for width in self.widths if width >= layout.width)
            layout = dataclasses.replace(layout.padded(width), counts=np.full(len(rows), width))
        owners, places = ragged(layout.counts)
        parts = layout.tokens[layout.real], layout.contexts[owners] + places, owners
        tokens, positions, whose = upload(parts, runner.device)
        slots = self._table[rows[whose], positions].long()
        with self.precision():
            if layout.width > 1 and not self.device.trees:
                return self._extend(rows, layout.contexts, layout.counts, tokens, slots)
            seen = torch.from_numpy(layout.seen).to(runner.device)
            step = BeamStep(tokens, positions, slots, layout.counts, 0, seen)
            output = self._masked(runner.forward, rows, layout.contexts, step)
        logits: Tensor = output.logits_output.next_token_logits
        return logits


def _has_tree_backend(runner: Any) -> bool:
    """Latent attention ignores a mask, and a sliding window would count a tree's nodes as text."""
    usual = runner.device == "cuda" and not (runner.use_mla_backend or runner.sliding_window_size)
    return usual and not torch.version.hip and importlib.util.find_spec(_TREE_BACKEND) is not None


def _with_users(step: BeamStep, users: Any, stride: int, *, masked: bool) -> BeamStep:
    """The users' rows go first. Their spare rows write KV to slot 0, and see no other new row."""
    theirs = [users.input_ids, users.positions, users.out_cache_loc]
    if stride > 1:
        theirs = [pad(part[:, None], (0, stride - 1)).flatten() for part in theirs]
    tokens, positions, slots = map(torch.cat, zip(theirs, step[:3], strict=True))
    count, seen = users.batch_size, step.seen
    if masked:
        seen = pad(seen, (0, 0, 0, 0, count, 0))
        seen[:count, :, : step.earlier] = True
        seen.diagonal(step.earlier, 1, 2).fill_(True)
    counts = np.concatenate((np.full(count, stride), step.counts))
    return BeamStep(tokens, positions, slots, counts, step.earlier, seen)

"""Runs draft work on the server's own model runner, alone or inside its users' decode steps."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_schedule
from torch import Tensor

from sglang_spec.cpu.native import library
from sglang_spec.policy.drafter.rows import MAX_CHUNK, MIN_CHUNK
from sglang_spec.policy.drafter.steps import Prefill, Step
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.sessions import DraftSessions
from sglang_spec.srt.cpu import platform
from sglang_spec.srt.cpu.layers import keep_coarse_copies
from sglang_spec.srt.drafter.adapters import DraftAdapters
from sglang_spec.srt.drafter.masks import MaskedSteps
from sglang_spec.srt.drafter.slots import BorrowedSlots
from sglang_spec.srt.models import has_extra_inputs, require_plain_kv
from sglang_spec.srt.releases.current import async_d2h
from sglang_spec.srt.step.batches import bare_batch, to_forward
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.verify import candidates
from sglang_spec.verify.device import is_asynchronous, send, upload
from sglang_spec.verify.layout import Layout

Forward = Callable[[Any], Any]
_PARTS = 9  # that are uploaded for a step
_TIMED_CHUNKS, _REPEATS = (MIN_CHUNK, 128, 256, 512, 1024, MAX_CHUNK), 4


class DraftRunner:
    """The `Device` of the drafter's scheduler."""

    width = usual_width = 1  # for the cost profile
    widths: tuple[int, ...] = ()

    def __init__(
        self, scheduler: Any, sessions: DraftSessions[Any], slots: BorrowedSlots, *, coarse: bool
    ) -> None:
        runner = self.model_runner = scheduler.tp_worker.model_runner
        require_plain_kv(runner)
        self._scheduler, self._sessions, self._ranks = scheduler, sessions, Ranks()
        self.adapters = DraftAdapters(runner.lora_manager, sessions)
        self.free_slots, self.borrow = slots.available, slots.borrow
        self._table = runner.req_to_token_pool.req_to_token
        self._first_lane = runner.req_to_token_pool.size + 1  # see `hooks.add_lanes`
        self._lanes = self._table[self._first_lane :]
        self._has_streams = not get_schedule().disable_overlap_schedule
        self.lag = int(self._has_streams and is_asynchronous(runner.device))
        # Without a graph, launching a small model's step takes several times as long as running it.
        graphs, config = runner.decode_cuda_graph_runner, runner.model_config
        self.most_rows: int = graphs.max_bs if graphs else runner.req_to_token_pool.size
        self.vocab_size: int = config.vocab_size
        self._has_extras, self._masked = has_extra_inputs(runner), MaskedSteps(runner)
        self.masked_widths = self._masked.widths
        self._precision: Callable[[], Any] = contextlib.nullcontext
        if coarse and platform.is_active():
            keep_coarse_copies(runner.model)
            self._precision = library().coarse
        self.launch_s = 0.0  # of the last joined step: the time that SGLang itself took
        self._steps: list[Step] = []  # of the latest pass
        self._uploaded: list[Tensor] = []  # for those of its steps that have yet to run
        self._ranked: list[tuple[Tensor, Tensor]] = []  # the others' scores and tokens
        self._last_tokens = torch.empty(0)
        self._unread: collections.deque[tuple[Tensor, Tensor, Any]] = collections.deque()
        self._aliases: tuple[Array | None, Tensor] = None, torch.empty(0)
        candidates.warm_up(runner.device)
        # With masks too, so that their first use, which compiles kernels, stalls no request.
        kinds = itertools.product(self.masked_widths, (0, 1))
        self.queued_step_s = min(itertools.starmap(self._time_steps, kinds), default=0.0)

    def now(self) -> float:
        return self._ranks.share(time.monotonic())

    def can_join(self, users: Any) -> bool:
        """Whether rows can be added to this batch's decode step."""
        has_room = self.adapters.have_room_beside(users.reqs)
        return has_room and not self._has_extras and users.beam_tail is None

    def load(self, steps: list[Step]) -> None:
        self._steps = steps

    def launch(self, step: Step) -> None:
        with self._alone():
            adapters, inputs = self.adapters.ids_of(step.entries), self._inputs(step)
            if step.width:
                return self._rank(step, self._masked.forward(step, inputs, adapters))
            batch = self._decode(step.lengths, *inputs, adapters=adapters)
            self._rank(step, self.model_runner.forward(batch).logits_output.next_token_logits)

    def join(self, step: Step, users: Any, forward: Forward) -> Any:
        """Launches the `users`' forward batch with these rows after theirs. Returns their part."""
        theirs = users.req_pool_indices, users.seq_lens, users.input_ids, users.out_cache_loc
        lengths = np.concatenate((users.seq_lens_cpu.numpy(), step.lengths))
        parts = [part for pair in zip(theirs, self._inputs(step), strict=True) for part in pair]
        inputs = torch.cat(parts).split_with_sizes([len(lengths)] * len(theirs))
        adapters = [*users.lora_ids, *self.adapters.ids_of(step.entries)]
        batch = self._decode(lengths, *inputs, adapters=adapters)
        batch.capture_hidden_mode, own = users.capture_hidden_mode, users.batch_size
        started_at, logits = time.monotonic(), (output := forward(batch)).logits_output
        self.launch_s = time.monotonic() - started_at
        logits.next_token_logits, ours = logits.next_token_logits.tensor_split([own])
        self._rank(step, ours)
        if logits.hidden_states is not None:
            logits.hidden_states = logits.hidden_states[:own]
        return output

    def prefill(self, task: Prefill) -> None:
        runner = self.model_runner
        with self._alone():
            parts = task.lanes + self._first_lane, task.tokens, task.slots, *task.cells
            rows, tokens, slots, *cells = upload(parts, runner.device)
            self._write(*cells)
            sizes = {"extend_lens": task.counts.tolist(), "prefix_lens": task.contexts.tolist()}
            inputs = {"input_ids": tokens, "out_cache_loc": slots, "extend_num_tokens": len(tokens)}
            lengths, adapters = task.contexts + task.counts, self.adapters.ids_of(task.entries)
            batch = bare_batch(
                runner, ForwardMode.EXTEND, rows, lengths, adapters, **sizes, **inputs
            )
            runner.forward(to_forward(batch, runner)).logits_output.next_token_logits[0, 0].item()

    def read(self) -> tuple[Array, Array]:
        if not self._unread:
            with self._alone():
                self._copy_out()
        scores, tokens, copied = self._unread.popleft()
        copied.synchronize()
        return np.ascontiguousarray(scores.numpy()), np.ascontiguousarray(tokens.numpy())

    def forget(self) -> None:
        self._unread.clear()
        self._uploaded, self._ranked = [], []

    def trial(self, layout: Layout, rows: Tensor) -> Tensor:
        """The logits of a step, for the cost profile."""
        parts = layout.contexts + 1, layout.tokens[:, 0], layout.contexts
        lengths, tokens, positions = upload(parts, rows.device)
        slots = self._table[rows, positions].long()
        with self._precision():
            batch = self._decode(parts[0], rows, lengths, tokens, slots)
            logits: Tensor = self.model_runner.forward(batch).logits_output.next_token_logits
        return logits

    def time_prefills(self) -> dict[int, float]:
        """By their tokens. On a GPU even the smallest takes the host as long as several steps.

        Call before any request, for it writes to slots that it has not borrowed.
        """
        times: dict[int, float] = {}
        most = min(self._scheduler.max_total_num_tokens, self._scheduler.model_config.context_len)
        for size in (size for size in _TIMED_CHUNKS if size <= most):
            zero, places = np.zeros(1, np.int64), np.arange(size)
            slots = places + self._scheduler.page_size
            cells = np.array([places * 0, places, slots])
            task = Prefill(zero, zero, zero, zero + size, places % self.vocab_size, slots, cells)
            times[size] = self._least_time(functools.partial(self.prefill, task))
        return times

    def _time_steps(self, rows: int, masks: int) -> float:
        """One of several in a row, which takes as long as the slower of the host and the device."""
        zeros, places = np.zeros(rows, np.int64), np.arange(rows)
        slots, seen = places + self._scheduler.page_size, np.tri(masks * rows, dtype=bool)[None]
        inputs = zeros, zeros, zeros - 1, places, slots, zeros, places + 1
        step = Step(*inputs, np.array([zeros, places, slots]), zeros[:masks], seen, 0)

        def run() -> None:
            for _ in range(_REPEATS):
                self.load([step])
                self.launch(step)
            for _ in range(_REPEATS):
                self.read()

        return self._least_time(run) / _REPEATS

    def _least_time(self, work: Callable[[], None]) -> float:
        times = [self.now()]
        for _ in range(_REPEATS):
            work()
            times.append(self.now())
        return float(np.diff(times).min())

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """On the stream of the users' steps, with which ours share buffers."""
        scheduler = self._scheduler
        with scheduler.forward_stream_ctx if self._has_streams else contextlib.nullcontext():
            if self._has_streams:
                scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
            with self._precision():
                yield
        # SGLang would take this for the end of its users' next step, and write too early.
        self.model_runner.shared_read_done_event = None

    def _write(self, lanes: Tensor, columns: Tensor, slots: Tensor) -> None:
        self._lanes.index_put_((lanes, columns), slots.int())

    def _inputs(self, step: Step) -> list[Tensor]:
        """Fills in the step's cells. Returns the lanes, their lengths, the tokens and the slots."""
        if step is self._steps[0]:
            parts = [part for own in self._steps for part in self._parts(own)]
            self._uploaded = upload(parts, self.model_runner.device)
        *inputs, places, sources, lanes, columns, slots = self._uploaded[:_PARTS]
        del self._uploaded[:_PARTS]
        self._write(lanes, columns, slots)
        if len(places):
            inputs[2].index_put_((places,), self._last_tokens.take(sources))
        return inputs

    def _parts(self, step: Step) -> tuple[Array, ...]:
        rows, unknown = step.lanes + self._first_lane, (step.sources >= 0).nonzero()[0]
        lanes = (rows[:: step.width], step.contexts) if step.width else (rows, step.lengths)
        return *lanes, step.tokens, step.slots, unknown, step.sources[unknown], *step.cells

    def _decode(
        self, lengths: Array, rows: Tensor, *inputs: Tensor, adapters: Sequence[str | None] = ()
    ) -> Any:
        """`inputs` are the rows' lengths, tokens and slots."""
        fields = dict(zip(("seq_lens", "input_ids", "out_cache_loc"), inputs, strict=True))
        batch = bare_batch(self.model_runner, ForwardMode.DECODE, rows, lengths, adapters, **fields)
        return to_forward(batch, self.model_runner)

    def _rank(self, step: Step, logits: Tensor) -> None:
        reqs, entries, device = self._sessions.reqs, step.entries, logits.device
        settings, vocabularies = reqs["sampling"][entries], reqs["vocabulary"][entries]
        draws = aliases = None
        if np.count_nonzero(vocabularies):
            if self._aliases[0] is not self._sessions.aliases:
                self._aliases = self._sessions.aliases, send(self._sessions.aliases, device)
            aliases = candidates.Aliases(self._aliases[1], send(vocabularies[:, None], device))
        if aliases or np.count_nonzero(settings):
            draws = candidates.Draws.of(
                reqs["seed"][entries], step.their_positions + 1, settings, device
            )
        scores, self._last_tokens = candidates.rank(logits, draws, aliases=aliases)
        self._ranked.append((scores, self._last_tokens))
        if step is self._steps[-1]:
            self._copy_out()

    def _copy_out(self) -> None:
        """Begins to copy what has been ranked to the host."""
        ranked, self._ranked = self._ranked, []
        scores, tokens = map(torch.cat, zip(*ranked, strict=True)) if ranked[1:] else ranked[0]
        copied = self._scheduler.device_module.Event()
        self._unread.append((async_d2h(scores), async_d2h(tokens), copied))
        copied.record()

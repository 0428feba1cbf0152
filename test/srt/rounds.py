"""In the rig's process: whole rounds and draft passes, and what in them would wait for a GPU.

The model is a rule here, so what SGLang's attention backends do to plan a step is not counted.
"""

import contextlib
import functools
from array import array
from unittest import mock

import numpy as np
import torch
from srt import drafts, rig

VOCABULARY = 49152
_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__index__", "__float__"}
_READS |= {"nonzero", "unique", "masked_select", "__array__"}


class OnDevice(torch.Tensor):
    """Whatever is computed from such a tensor is one too."""

    is_cpu = False


def _is_on_host(index):
    return isinstance(index, list | np.ndarray) or type(index) is torch.Tensor


class Waits(torch.overrides.TorchFunctionMode):
    """Puts what is sent to the device `OnDevice`, and notes each call that would wait for it."""

    def __init__(self):
        super().__init__()
        self.noted = []

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_there = bool(args) and isinstance(args[0], OnDevice)
        moves = name == "to" and any(isinstance(arg, str | torch.device) for arg in args[1:])
        is_sent = (moves and not is_there) or kwargs.get("device") is not None
        if is_there and name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            tensors = [part for part in index if torch.is_tensor(part)]
            waits = any(map(_is_on_host, index)) or any(t.dtype == torch.bool for t in tensors)
            # A number that is put at listed places is first sent as a tensor of its own.
            waits |= bool(tensors) and len(args) > 2 and not torch.is_tensor(args[2])
        elif is_sent:
            waits = name in ("to", "tensor", "as_tensor") and not kwargs.get("non_blocking")
        else:
            waits = is_there and name in _READS
        if waits:
            self.noted.append(name)
        result = func(*args, **kwargs)
        return result.as_subclass(OnDevice) if is_sent else result


def _count_on(batch, *_args, **_kwargs):
    """The model says that each token is followed by the next number."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunnerOutput

    tokens = batch.input_ids
    if batch.forward_mode.is_extend_without_speculative():
        tokens = tokens[batch.extend_seq_lens.cumsum(0) - 1]
    logits = 100.0 * (tokens[:, None] + 1 == torch.arange(VOCABULARY))
    output = LogitsProcessorOutput(next_token_logits=logits.as_subclass(OnDevice))
    return ModelRunnerOutput(logits_output=output, can_run_graph=False)


def submit(prompt, tokens, **params):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    params = SamplingParams(max_new_tokens=tokens, ignore_eos=True, **params)
    params.normalize(rig.scheduler.tokenizer)
    req = Req(str(prompt), "", array("q", prompt), params, vocab_size=VOCABULARY)
    req.tokenizer = rig.scheduler.tokenizer
    rig.scheduler.waiting_queue.append(req)
    return req


def serve(reqs):
    """SGLang's own overlap loop, until these requests have ended."""
    scheduler = rig.scheduler

    def ingest():
        is_over = all(req.finished() for req in reqs) and not scheduler.result_queue
        scheduler.gracefully_exit = is_over

    with mock.patch.object(scheduler, "ingest_requests", ingest):
        scheduler.run_event_loop()
    scheduler.gracefully_exit = False
    assert scheduler.flush_cache()


class _Rounds:
    """Notes, for each round, its waits and whether they came before its launch."""

    def __init__(self, speculates):
        self.speculates, self.rounds, self.moves, self.right_moves = speculates, [], [], []
        self._waits, self._events = Waits(), []

    def begin(self, original, reqs, progress):
        original(reqs, progress)
        return self.speculates

    def choose(self, original, reqs, progress):
        """Trees whose second branch is right, for two tokens."""
        original(reqs, progress)
        contexts, roots = progress.ends("cpu")
        self._starts = [(req.kv.req_pool_idx, c) for req, c in zip(reqs, contexts, strict=True)]
        tokens = np.stack((0 * roots + 1, roots + 1, 0 * roots + 2, roots + 2), 1)
        counts = np.minimum(4, progress.allocated - contexts - 2)
        return tokens, np.tile([0, 0, 2, 2], (len(reqs), 1)), counts

    def run_batch(self, original, batch):
        if not batch.forward_mode.is_decode():
            return original(batch)
        self.rounds.append(noted := [])
        self._waits.noted = noted
        batch.req_pool_indices = batch.req_pool_indices.as_subclass(OnDevice)
        with self._waits:
            return original(batch)

    def forward(self, batch, **_options):
        self._waits.noted.append("launch")
        return _count_on(batch)

    def synchronize(self, event):
        if event not in self._events:  # it has passed by the second time
            self._events.append(event)
            self._waits.noted.append("result")

    def move(self, to, source):
        assert all(slots.is_contiguous() for slots in (to, source))
        with torch._C.DisableTorchFunction():
            table = rig.runner.req_to_token_pool.req_to_token.tolist()
            pairs = zip(source.tolist(), to.tolist(), strict=True)
        self.moves.append([(a, b) for a, b in pairs if a != b])
        new = [table[row][context:] for row, context in self._starts]
        self.right_moves.append([(row[a], row[b]) for row in new for a, b in ((2, 1), (4, 2))])


@contextlib.contextmanager
def _on_device(owner, name):
    with mock.patch.object(owner, name, getattr(owner, name).as_subclass(OnDevice)):
        yield


def _copy_to_host(tensor):
    return tensor.as_subclass(torch.Tensor)


def watch(name, params, *, speculates=True, **options):
    from sglang.srt.managers import utils

    scheduler, runner, seen = rig.scheduler, rig.runner, _Rounds(speculates)
    worker, coordinator = scheduler.draft_worker, scheduler.spectre
    reqs = [submit(range(100, 105 + number), 10, **params) for number in range(3)]
    with contextlib.ExitStack() as stack:

        def patch(owner, attribute, value):
            stack.enter_context(mock.patch.object(owner, attribute, value))

        patch(worker, "runner", stack.enter_context(rig.target(name, **options)))
        patch(worker, "head", None)
        patch(worker.hidden_states, "sinks", [])
        for owner, step in (
            (coordinator, "begin"),
            (coordinator, "choose"),
            (scheduler, "run_batch"),
        ):
            patch(owner, step, functools.partial(getattr(seen, step), getattr(owner, step)))
        patch(runner, "forward", seen.forward)
        patch(runner.token_to_kv_pool, "move_kv_cache", seen.move)
        patch(scheduler.device_module.Event, "synchronize", lambda event: seen.synchronize(event))
        patch(utils, "_async_d2h", _copy_to_host)
        stack.enter_context(_on_device(runner.req_to_token_pool, "req_to_token"))
        serve(reqs)
    tokens = [[token - req.origin_input_ids[-1] for token in req.output_ids] for req in reqs]
    moves = {"moves": seen.moves, "right_moves": seen.right_moves}
    return {"tokens": tokens, "waits": seen.rounds, **moves}


def waits_of_a_pass(*, sampled):
    with rig.drafter("fa3") as runner, mock.patch.object(rig.runner, "forward", _count_on):
        work = drafts.Drafts(runner, unread=np.array([1, 3, 1]))
        work.reqs.sampling[work.rows] = (0.7 * sampled, 0, 0.9, 0)
        task = work.prepare(4, 4)
        with _on_device(runner, "_table"), Waits() as waits:
            beam = runner.start(work.reqs, task)
            while not beam.is_finished:
                runner.step(beam)
            beam.packed().cpu()
    return waits.noted

"""In the rig's process: a drafter's pass, on the fake device."""

import itertools

import numpy as np
import torch
from srt import on_cuda, rig

from sglang_spec.policy.drafter import passes
from sglang_spec.protocol.draft_reqs import DraftReqs
from sglang_spec.protocol.messages import MAX_NODES, Open, Sampling

STEPS, WIDTH = 4, 4


def _users_step(count, context):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from sglang_spec.srt.step.batches import bare_batch, to_forward

    rows = torch.arange(count, device="cuda")
    inputs = {"input_ids": rows, "out_cache_loc": rows}
    batch = bare_batch(rig.runner, ForwardMode.DECODE, rows, np.full(count, context), **inputs)
    return to_forward(batch, rig.runner)


def _one_pass(runner, reqs, rows, users, take):
    """As `DraftService` runs it."""
    from sglang_spec.srt.releases.current import async_d2h

    shape = passes.BeamShape(STEPS, WIDTH, 12, WIDTH, True, runner.widths)
    task = passes.prepare(reqs, rows, np.zeros(len(reqs.forest)), shape, take)
    beam = runner.start(reqs, task)
    while not beam.is_finished:
        runner.step(beam, users)
    if users:
        packed = async_d2h(beam.packed())
        torch.cpu.Event().synchronize()
    else:
        packed = beam.packed().cpu()
    passes.merge(reqs, task, beam.unpack(packed))
    return task


def count(requests, *, sampled, users=0, context=1000):
    """The counts of a pass for requests that the drafter has served before, and its rows."""
    with rig.drafter("fa3") as runner, on_cuda.scheduler(real_size=True) as (device, patch):
        shape = runner._first_row + requests, context + 2 + MAX_NODES
        patch(runner, "_table", torch.zeros(shape, dtype=torch.int32, device="cuda"))
        reqs, slots = DraftReqs(requests, context + 2), itertools.count(1)
        sampling = Sampling(1, 0.7, 20, 0.9, 0.0) if sampled else None
        opens = [Open(n, context, [7] * context, sampling=sampling) for n in range(requests)]
        rows = np.array([reqs.open(opened, 0, 0.0) for opened in opens])
        reqs.cached[rows], reqs.branch[rows] = context - 1, True
        step = _users_step(users, context) if users else None
        for _ in range(2):
            device.take_counts()
            task = _one_pass(runner, reqs, rows, step, lambda n: np.fromiter(slots, np.int64, n))
            reqs.append(rows, np.ones_like(rows), np.full_like(rows, 9))
            reqs.commit()
        assert task.steps == STEPS
        return device.counts, int(task.computed.sum())

"""In the rig's process: verify steps on a GPU's backends, beside the same steps on ours."""

import contextlib
import random
from unittest import mock

import numpy as np
import torch
from srt import rig
from srt.shapes import WIDTH, random_layout


def _verify(verify, layout, seed):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from sglang_spec.srt.step.batches import bare_batch, to_forward

    rig.scatter_kv(seed)
    rig.replays.clear()
    rows = torch.tensor(random.Random(seed).sample(range(1, rig.REQUESTS + 1), len(layout.counts)))
    batch = bare_batch(rig.runner, ForwardMode.DECODE, rows, layout.contexts)
    table = rig.runner.req_to_token_pool.req_to_token
    slots, keys = table[rows].long(), rig.runner.token_to_kv_pool.k_buffer[0]
    before = keys.clone()
    loaded = verify.load(batch, layout, layout.contexts + layout.counts)
    with verify.graphs(loaded.width):
        output = rig.runner.forward(to_forward(batch, rig.runner)).logits_output
    owners, own = layout.real.nonzero()
    written = set((keys != before).flatten(1).any(1).nonzero()[:, 0].tolist())
    assert written - {0} == set(slots[owners, layout.contexts[owners] + own].tolist())
    real = torch.from_numpy(loaded.rows[layout.real])
    values = torch.cat((output.next_token_logits[real], output.hidden_states[real]), 1)
    return values, {
        "mode": batch.forward_mode.name,
        "rows": len(batch.input_ids),
        "graph": rig.replays[0] if rig.replays else None,
    }


def compare(name, kind, batches, **options):
    """`batches` has each request's rows. For each: the largest error, and how the step ran."""
    layouts = [random_layout(kind, random.Random(seed), b) for seed, b in enumerate(batches)]
    on_cpu = rig.scheduler.draft_worker.runner
    ours = [_verify(on_cpu, layout, seed)[0] for seed, layout in enumerate(layouts)]
    with rig.target(name, **options) as verify:
        theirs = [_verify(verify, layout, seed) for seed, layout in enumerate(layouts)]
    return [
        facts | {"error": float((a - b).abs().max())}
        for a, (b, facts) in zip(ours, theirs, strict=True)
    ]


def crowded(name, most_rows):
    """With that limit on a step: for each batch size, the widest step that the budget allows."""
    from sglang_spec.policy.cost import CostModel
    from sglang_spec.policy.target.budget import Budget
    from sglang_spec.srt.step import graphs

    profile, steps = rig.scheduler.spectre._planner.cost.profile, {}
    with (
        mock.patch.object(graphs, "VERIFY_ROWS", most_rows),
        rig.target(name, graphs=[1, 2, 4, 8, 16]) as verify,
    ):
        cost = CostModel(profile, verify.widths, verify.most_rows)
        for size in (4, 5, 9, 16):
            budget = Budget(cost, np.ones(size, int), 1e-9, WIDTH - 1)
            counts = budget.choose(np.ones((size, budget.size))).counts + 1
            layout = random_layout("chains", random.Random(size), counts)
            steps[size] = layout.width, _verify(verify, layout, size)[1]["graph"]
        buffers, _ = rig.runner.eager_runner._autotune_buffers()
        return steps, rig.runner.graph_shared_output.max_rows, len(buffers.input_ids)


def refusal(name, window=None, **options):
    from sglang_spec.config.declare import ConfigError

    try:
        with (
            mock.patch.object(rig.runner, "sliding_window_size", window),
            rig.target(name, **options),
        ):
            return None
    except ConfigError as error:
        return str(error)


def takes_cascades(owner=None, **values):
    """With those values in place of the runner's, or of its backend's."""
    from sglang_spec.srt.target.backends import abilities_of

    with rig.target("fa3", cascades_from=6), contextlib.ExitStack() as stack:
        for name, value in values.items():
            rig.patcher(stack)(getattr(rig.runner, owner) if owner else rig.runner, name, value)
        return abilities_of(rig.runner).trees

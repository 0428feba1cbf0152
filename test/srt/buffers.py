"""In a rig of its own: SGLang's GPU code for adapters and recurrent layers, beside our CPU's."""

import contextlib
import copy
import functools
import os
import random
import types
from unittest import mock

import torch
from srt import drafts, rig, steps
from srt.shapes import random_layout

TRACK_EVERY = 64
ADAPTER_SLOTS = 8  # the default, under another name in each release


def start(model, adapter, profile, link, requests):
    flags = ["--spectre-role", "target", "--spectre-drafters", link, "--lora-paths", adapter]
    flags += ["--spectre-cost-profile", profile, "--mamba-track-interval", str(TRACK_EVERY)]
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    rig.launch(model, "SPECTRE", *flags, "--max-running-requests", str(requests), cache=True)


class _Graphs(rig._Graphs):
    """It also keeps the metadata of the adapters and of both attention backends."""

    def capture_one(self, key, forward, **_options):
        lora = rig.runner.lora_manager.lora_backend
        held = [(lora, name) for name in ("batch_info", "sgemm_batch_info") if hasattr(lora, name)]
        held += [
            (backend, "forward_metadata") for backend in rig.runner.attn_backend.attn_backend_list
        ]
        pool = rig.runner.req_to_token_pool.mamba_pool
        held = [(owner, name, copy.copy(getattr(owner, name))) for owner, name in held]
        self._captured[key] = forward, [*held, (pool, "mamba_cache", pool.mamba_cache)]

    def replay(self, key, _batch):
        forward, held = self._captured[key]
        with contextlib.ExitStack() as stack:
            for owner, name, value in held:
                stack.enter_context(mock.patch.object(owner, name, value))
            output = forward()
        rig.replays.append(len(output.next_token_logits))
        return output


@contextlib.contextmanager
def _triton_delta_rule():
    from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent as delta_rule
    from sglang.kernels.ops.mamba import causal_conv1d_triton

    from sglang_spec.srt.cpu import hooks

    with contextlib.ExitStack() as stack:
        patch = functools.partial(rig._patch, stack)
        for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
            patch(torch.ops.sgl_kernel, name, None)
        from sglang.srt.layers.attention.linear import gdn_backend
        from sglang.srt.layers.attention.linear.kernels import gdn_triton

        patch(gdn_backend, "causal_conv1d_update", causal_conv1d_triton.causal_conv1d_update)
        update = "fused_sigmoid_gating_delta_rule_update"
        patch(gdn_triton, update, getattr(delta_rule, update))
        patch(hooks, "hybrid_gdn_config", lambda _config: None)
        patch(rig, "_Graphs", _Graphs)
        yield


@contextlib.contextmanager
def _lora_backend(name):
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.lora.backend.lora_registry import get_backend_from_name

    from sglang_spec.srt.cpu import lora

    manager, args = rig.runner.lora_manager, rig.runner.server_args
    backend = get_backend_from_name(name)(ADAPTER_SLOTS, "cpu", server_args=args)
    with contextlib.ExitStack() as stack, lora._Unpinned(), mock.patch.dict(vars(manager)):
        for module in rig.runner.model.modules():
            if hasattr(module, "lora_backend"):
                rig._patch(stack, module, "lora_backend", backend)
        rig._patch(stack, lora_tuning_config, "get_device_name", lambda: "none")
        manager.lora_backend = backend
        yield backend


def _step(verify, layout, seed):
    """The logits of a step, and every recurrent state once some of its rows are accepted."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from sglang_spec.srt.step.batches import bare_batch, to_forward
    from sglang_spec.srt.target.recurrent import RecurrentState
    from sglang_spec.verify.accept import Accepted

    runner, noise = rig.runner, torch.Generator().manual_seed(seed)
    pool, rows = runner.req_to_token_pool, torch.arange(1, len(layout.counts) + 1)
    states = pool.mamba_pool.mamba_cache.temporal, *pool.mamba_pool.mamba_cache.conv
    for state in states:
        state.normal_(generator=noise)
    with mock.patch.object(runner, "token_to_kv_pool", runner.token_to_kv_pool.full_kv_pool):
        rig.scatter_kv(seed)
    pool.req_index_to_mamba_index_mapping[rows] = rows.flip(0).int()
    pool.req_index_to_mamba_ping_pong_track_buffer_mapping[rows, 0] = rows + 10
    batch = bare_batch(runner, ForwardMode.DECODE, rows, layout.contexts)
    (adapter,), kv = runner.lora_manager.loras, types.SimpleNamespace(mamba_next_track_idx=0)
    batch.reqs = [
        types.SimpleNamespace(**vars(req) | {"lora_id": adapter if place % 2 else None, "kv": kv})
        for place, req in enumerate(batch.reqs)
    ]
    batch.tree_cache, recurrent = (
        rig.scheduler.tree_cache,
        RecurrentState(rig.scheduler.tp_worker, verify),
    )
    batch.token_to_kv_pool_allocator = rig.scheduler.token_to_kv_pool_allocator
    rig.replays.clear()
    loaded = verify.load(batch, layout, layout.contexts + layout.counts)
    recurrent.track(batch)
    with verify.graphs(loaded.width):
        logits = runner.forward(to_forward(batch, runner)).logits_output.next_token_logits
        assert pool.mamba_pool.mamba_cache.intermediate_ssm.shape[2] == loaded.width
    counts, own = torch.from_numpy((layout.counts + 1) // 2), torch.from_numpy(loaded.rows)
    is_cuda = runner.prefill_attention_backend_str == "fa3"
    with mock.patch.object(torch.Tensor, "is_cuda", is_cuda):  # for Triton's kernels
        recurrent.commit(batch, loaded, Accepted(None, counts, own, own))
    parts = logits[own[layout.real]], *(state[:, 1:] for state in states)
    return torch.cat([part.flatten().float() for part in parts]), list(rig.replays)


def compare(lora_backend, batches, **options):
    """`batches` has each request's rows. For each: the largest error, and its graph's rows."""
    layouts = [random_layout("chains", random.Random(seed), b) for seed, b in enumerate(batches)]
    for layout in layouts:
        layout.contexts[0] = TRACK_EVERY - 1
    on_cpu = rig.scheduler.draft_worker.runner
    ours = [_step(on_cpu, layout, seed)[0] for seed, layout in enumerate(layouts)]
    with _triton_delta_rule(), _lora_backend(lora_backend), rig.target("fa3", **options) as verify:
        theirs = [_step(verify, layout, seed) for seed, layout in enumerate(layouts)]
    return [(float((a - b).abs().max()), rows) for a, (b, rows) in zip(ours, theirs, strict=True)]


def draft(lora_backend):
    """A drafter's steps, inside those of users with and without an adapter."""
    with _lora_backend(lora_backend):
        return drafts.compare("fa3", [1, 2], joined=True, graphs=[16])


def masked_draft(lora_backend):
    """The second request's drafts are to come from the adapter."""
    from sglang_spec.srt.drafter.adapters import DraftAdapters

    def ids_of(_adapters, entries):
        return [adapter if entry == 1 else None for entry in entries]

    (adapter,) = rig.runner.lora_manager.loras
    with _lora_backend(lora_backend), mock.patch.object(DraftAdapters, "ids_of", ids_of):
        options = {"joined": False, "graphs": [1, 4, 16]}
        return [drafts.compare("flashinfer", [1, 2], masked=w, **options) for w in (0, 4)]


def draft_syncs(lora_backend, users):
    """Of such a step on the fake device, with SGLang's own preparing of the adapters."""
    from sglang.srt.lora.backend.lora_registry import get_backend_from_name

    manager, args = rig.runner.lora_manager, rig.runner.server_args

    def on_device(patch):
        backend = get_backend_from_name(lora_backend)
        patch(manager, "lora_backend", backend(ADAPTER_SLOTS, "cuda", server_args=args))
        manager.init_decode_cuda_graph_batch_info(max_bs_in_cuda_graph=16, num_tokens_per_req=1)

    options = {"users": users, "adapters": [*manager.loras], "more": on_device}
    with mock.patch.dict(vars(manager)):
        return steps.count(2, sampled=False, **options)[0].syncs

"""In the rig's process: a target's graphs, how many they are and the memory that they take."""

import contextlib
import functools
import itertools
import random
import types
from unittest import mock

import torch
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from srt import fake_cuda, references, rig, verifies
from srt.shapes import random_layout

from sglang_spec.config.options import MAX_DRAFT_TOKENS
from sglang_spec.policy.cost import padded_widths
from sglang_spec.srt import memory
from sglang_spec.srt.step import graphs, plans

MIB = 2**20
# Heads, KV heads, context, vocabulary, and the MiB of SGLang's workspace. A head has 128 values.
MODELS = {
    "Llama-3.1-8B": (32, 8, 131072, 128256, 384),
    "Llama-2-7B": (32, 32, 4096, 32000, 384),
    "Qwen3-32B": (64, 8, 40960, 151936, 512),
    "Qwen3-30B-A3B": (32, 4, 40960, 151936, 384),
}
GPUS = {"H100": 256, "L40S": 32, "B200": 512}  # the largest batch that SGLang captures on each
# Layers, and GB of weights. The times are assumed: see docs/gpu.md.
SIZES = {
    "Llama-3.1-8B": (32, 16),
    "Llama-2-7B": (32, 13),
    "Qwen3-32B": (64, 66),
    "Qwen3-30B-A3B": (48, 61),
}
START_S, GB_S, LAYER_CAPTURE_S = 30, 0.5, 0.006
# SGLang's EAGLE-3 runs 48 requests, and has two steps of its draft model in one graph.
EAGLE_REQUESTS, EAGLE_WIDTH, EAGLE_STEPS = 48, 4, 3


def _offered(most):
    """SGLang's batch sizes for speculation."""
    from sglang.srt.arg_groups.cuda_graph_hook import generate_decode_cuda_graph_batch_sizes

    return generate_decode_cuda_graph_batch_sizes(rig.runner.server_args, most)


@contextlib.contextmanager
def _launch(model, gpu):
    """Yields a runner of that shape on the fake device, with FlashInfer and the default width."""
    heads, kv_heads, length, _, workspace = MODELS[model]
    config = types.SimpleNamespace(
        head_dim=128,
        context_len=length,
        get_num_attention_heads=lambda _ranks: heads,
        get_num_kv_heads=lambda _ranks: kv_heads,
    )
    with contextlib.ExitStack() as stack:
        patch = functools.partial(rig._patch, stack)
        decode = context.get_exec().graph.cuda_graph_config.decode
        for name, value in {
            "bs": _offered(GPUS[gpu]),
            "max_bs": GPUS[gpu],
            "backend": "full",
        }.items():
            patch(decode, name, value)
        patch(context, "attention_backends", lambda: ("flashinfer",) * 2)
        stack.enter_context(mock.patch.dict(context.get_resources().buffers, clear=True))
        stack.enter_context(envs.SGLANG_FLASHINFER_WORKSPACE_SIZE.override(workspace * MIB))
        stack.enter_context(
            context.get_spec().override(speculative_num_draft_tokens=MAX_DRAFT_TOKENS)
        )
        stack.enter_context(fake_cuda.device(0))
        yield types.SimpleNamespace(device="cuda", model_config=config)


def _plan(model, gpu):
    """Memory is that of graphs, plans, tables, logits and the workspace, in MiB."""
    heads, kv_heads, length, vocabulary, workspace = MODELS[model]
    with _launch(model, gpu) as runner:
        aside = len(memory.set_aside(runner))
        given = context.get_buffer("flashinfer_workspace", lambda: range(workspace * MIB))
        sizes = {w: graphs.graph_sizes(runner, w) for w in padded_widths(MAX_DRAFT_TOKENS)}
    full = sizes[MAX_DRAFT_TOKENS]
    row_bytes = 5 * length + 4 * vocabulary  # a slot and a mask for each token, and the logits
    first = len(full) * 2 * memory.GRAPH_BYTES + full[-1] * MAX_DRAFT_TOKENS * row_bytes
    eagle = _offered(min(EAGLE_REQUESTS, GPUS[gpu]))
    backends, rows = EAGLE_STEPS + 1, eagle[-1] * EAGLE_WIDTH  # verify, extend, and later steps
    theirs = len(eagle) * (3 + backends) * memory.GRAPH_BYTES + backends * memory.BACKEND_BYTES
    theirs += rows * (row_bytes + 5 * length) + eagle[-1] * EAGLE_STEPS * 4 * length
    shapes = [(size, width) for width in sizes for size in sizes[width]]
    needed = [references.workspace(b, b * w, heads, kv_heads, 128) for b, w in shapes if w > 1]
    layers, weights = SIZES[model]
    # Each of EAGLE-3's sizes has the whole model, two steps of a one-layer model, and one more.
    captured = len(shapes) * layers, len(eagle) * (layers + EAGLE_STEPS)
    return {
        "launch": [round(START_S + GB_S * weights + LAYER_CAPTURE_S * n) for n in captured],
        "graphs": (len(shapes), 3 * len(eagle)),
        "memory": (
            (aside + first + memory.BACKEND_BYTES + len(given)) // MIB,
            theirs // MIB + workspace,
        ),
        "workspace": (max(needed) // MIB, len(given) // MIB),
        "set aside": aside // MIB,
        "sizes": sizes,
    }


def table():
    """For each model and GPU, ours beside EAGLE-3's, whose weights and KV are left out."""
    return {case: _plan(*case) for case in itertools.product(MODELS, GPUS)}


def workspace_for(kv_heads):
    """Needed and given, for Llama-2-7B on an H100 if it had so many heads."""
    with mock.patch.dict(MODELS, {"Llama-2-7B": (kv_heads, kv_heads, *MODELS["Llama-2-7B"][2:])}):
        return _plan("Llama-2-7B", "H100")["workspace"]


def held_by_a_worker():
    """The bytes that a target holds while its KV pool is sized, without and with its head, and
    whether it still does once it captures."""
    from sglang_spec.srt.target import worker as module

    scheduler, held = rig.scheduler, []
    head = types.SimpleNamespace(layers=[0] * 5, graph_bytes=0, reserve=int)
    for own in (None, head):
        with _launch("Llama-3.1-8B", "H100") as runner:
            runner.model_config.hidden_size = 4096
            parts = dict.fromkeys(
                ("VerifySampler", "HiddenStateCapture", "VerifyRunner", "require_plain_kv"),
                mock.DEFAULT,
            )
            with mock.patch.multiple(
                module,
                **parts,
                HeadServer=lambda *_, own=own, **__: own,
                is_recurrent=lambda _: False,
            ):
                target = types.SimpleNamespace(model_runner=runner)
                worker = module.SpectreWorker(target, scheduler.server_args)
                held.append(len(worker._room))
                worker.init_attention_backends()
    return held, hasattr(worker, "_room")


def table_bytes(name):
    """Of all tensors that grow with the context: in the full width's backend, and in all."""

    def storages(owner):
        if isinstance(owner, dict | list):
            parts = owner.values() if isinstance(owner, dict) else owner
            return {key: size for part in parts for key, size in storages(part).items()}
        if not torch.is_tensor(owner) or owner.numel() < 4 * rig.runner.model_config.context_len:
            return {}
        return {owner.untyped_storage().data_ptr(): owner.untyped_storage().nbytes()}

    with rig.target(name, graphs=[4]) as verify:
        others = [own["attn_backend"] for own in verify._graphs._by_width.values()]
        backends = [
            {
                key: part
                for key, part in vars(backend).items()
                if "cuda_graph" in key or "metadata" in key
            }
            for backend in (rig.runner.attn_backend, *others)
        ]
        return sum(storages(backends[0]).values()), sum(storages(backends).values())


def after_an_update(name):
    """The graphs of steps at each width, once a weight has moved. An old one would raise."""
    weight = rig.runner.model.model.norm.weight
    with (
        rig.target(name, graphs=[1]) as verify,
        mock.patch.object(rig.runner, "init_decode_cuda_graph") as capture,
    ):
        old = [own["decode_cuda_graph_runner"] for own in verify._graphs._by_width.values()]
        stock = type(rig.runner.decode_cuda_graph_runner)
        capture.side_effect = lambda: setattr(
            rig.runner, "decode_cuda_graph_runner", stock(rig.runner)
        )
        _before, weight.data = weight.data, weight.data.clone()
        rig.runner.recapture_decode_cuda_graph()
        layouts = [random_layout("chains", random.Random(0), [width]) for width in verify.widths]
        ran = [verifies._verify(verify, layout, 0)[1]["graph"] for layout in layouts]
        weight.data = _before
    return ran, sum(len(runner.backend._captured) for runner in old)


def told_of(requests, width, heads):
    """What FlashInfer's planner is given for such a graph, with 8 KV heads and 10 keys each."""
    starts = torch.arange(requests + 1, dtype=torch.int32)
    lists = starts * width, starts * 10, torch.full((requests,), 10, dtype=torch.int32)
    kernel = plans._with_fitted_tiles(types.SimpleNamespace(plan=lambda *args: args))
    told = kernel.plan(*"abc", *lists, requests * width, requests, heads, 8, "rest")
    assert {own.dtype for own in told[3:6]} == {torch.int32}
    return [*told[:3], *(own.tolist() for own in told[3:6]), *told[6:]]

"""In the rig's process: a drafter's steps on the fake device.

SGLang's FlashInfer backend and FlashInfer's own `plan` run for each, down to the compiled part.
"""

import contextlib
import types
from unittest import mock

import flashinfer
import numpy as np
import torch
from sglang.srt.layers.attention.flashinfer_backend import fast_prefill_plan
from srt import drafts, fake_cuda, on_cuda, rig

from sglang_spec.protocol.messages import MAX_PATH, Sampling
from sglang_spec.srt.step import plans

STEPS, WIDTH = 4, 4


def _plan_with_flashinfer(device, patch):
    """Each size of step gets a graph's wrapper when it first comes, which is not counted."""
    from sglang.srt.layers.attention import flashinfer_backend as module

    patch(
        module, "BatchDecodeWithPagedKVCacheWrapper", flashinfer.BatchDecodeWithPagedKVCacheWrapper
    )
    patch(module, "fast_decode_plan", flashinfer.fast_decode_plan)
    patch(module, "should_use_tensor_core", lambda **_: True)
    patch(flashinfer.decode, "get_batch_prefill_module", mock.Mock())
    patch(torch.cuda, "device", contextlib.nullcontext)
    patch(module, "get_buffer", lambda *_: torch.empty(0, dtype=torch.uint8, device="cuda"))
    patch(rig.runner.req_to_token_pool, "size", 512)
    translator = on_cuda.translator_of(rig.runner)
    patch(type(translator), "pack_read_stream", lambda *_, **__: None)  # a Triton kernel
    backend, model = module.FlashInferAttnBackend(rig.runner), rig.runner.forward
    backend.init_cuda_graph_state(1, 1)

    def forward(batch):
        counts = device.take_counts()
        if batch.batch_size not in backend.decode_cuda_graph_metadata:
            backend.init_forward_metadata_out_graph(batch, in_capture=True)
            assert "a read" in device.take_counts().syncs  # so the device does see into `plan`
        backend.init_forward_metadata_out_graph(batch)
        counts.syncs += device.counts.syncs
        device.counts, rig.runner.shared_read_done_event = counts, "set by a graph"
        return model(batch)

    patch(rig.runner, "forward", forward)
    patch(rig.runner, "attn_backend", backend)


def _mask_with_flashinfer(device, patch, width):
    """As above, for one graph of masked steps. Returns the compiled part of its plan."""
    from sglang.srt.layers.attention import flashinfer_backend as module

    wrapper = plans._with_verify_plans(flashinfer.BatchPrefillWithPagedKVCacheWrapper)
    patch(module, "BatchPrefillWithPagedKVCacheWrapper", wrapper)
    patch(module, "fast_prefill_plan", fast_prefill_plan)
    kernel = types.SimpleNamespace(plan=mock.Mock())
    patch(flashinfer.prefill, "get_batch_prefill_module", lambda *_, **__: kernel)
    patch(flashinfer.prefill, "segment_packbits", lambda mask, ends, **_: (mask[:0].byte(), ends))
    patch(rig.runner.model_config, "context_len", 1200)
    backend = module.FlashInferAttnBackend(rig.runner)
    backend.init_cuda_graph_state(8, 8 * width)

    def load_batch(batch):
        counts = device.take_counts()
        if not backend.prefill_cuda_graph_metadata:
            with mock.patch.object(plans._VerifyPlans, "unfinished", None):
                backend.init_forward_metadata_out_graph(batch, in_capture=True)
            assert "a read" in device.take_counts().syncs
        device.counts = counts
        backend.init_forward_metadata_out_graph(batch)

    graphs = types.SimpleNamespace(
        load_batch=load_batch, attn_backend=backend, seq_len_fill_value=1
    )
    patch(rig.runner, "decode_cuda_graph_runner", graphs)
    patch(rig.runner, "forward", on_cuda.count_on)
    return kernel.plan


@contextlib.contextmanager
def _drafting(requests, context, sampling=None, backend="flashinfer", more=None):
    """Yields the device, the service, and its requests, of which all but a token is read."""
    with (
        rig.drafter(backend, lanes=512, context=context + MAX_PATH) as service,
        on_cuda.scheduler(real_size=True) as (device, patch),
    ):
        shape = 512, context + MAX_PATH
        patch(service._runner, "_lanes", torch.zeros(shape, dtype=torch.int32, device="cuda"))
        _plan_with_flashinfer(device, patch)
        if more:
            more(patch)
        own = drafts.Requests(service, [[7] * context] * requests, np.arange(1, 4096), sampling)
        own.reqs["cached"][own.entries] = context - 1
        yield device, service, own


def _users_step(count, adapters=()):
    rows = torch.arange(count, device="cuda")
    return drafts.users_batch(
        rows, np.full(count, 99), adapters, input_ids=rows, out_cache_loc=rows
    )


def count(requests, *, sampled, users=0, context=1000, adapters=(), more=None):
    """The counts of the last step for requests that were served before, and its rows."""
    sampling = Sampling(1, 0.7, 20, 0.9, 0.0) if sampled else None
    with _drafting(requests, context, sampling, more=more) as (device, _, own):
        batch, unread = users and _users_step(users, adapters), []
        for _ in range(STEPS):
            device.take_counts()
            if len(unread) > 1:
                own.finish(unread.pop(0))
            unread.append(own.load(WIDTH))
            [last] = unread[-1]
            own.runner.join(last, batch, rig.runner.forward) if users else own.runner.launch(last)
        return device.counts, len(last.tokens)


def masked_syncs():
    """Of a masked step that follows others, and the plans that FlashInfer has made by then."""
    with _drafting(3, 1000) as (device, _, own), contextlib.ExitStack() as stack:
        own.masked, plan = 8, _mask_with_flashinfer(device, rig.patcher(stack), 8)
        for _ in range(STEPS):
            device.take_counts()
            own.runner.launch(*(steps := own.load(WIDTH)))
            own.finish(steps)
        return device.counts.syncs, plan.call_count


def beside_users(backend):
    """A step alone, and then one of the users'. Returns the waits before that is planned, those
    until ours is read, and what ours left for SGLang to fence the users' next writes with."""
    with _drafting(1, 10, backend=backend) as (device, service, own):
        batch = _users_step(1)
        device.take_counts()
        own.runner.launch(*own.load(1))
        fence = rig.runner.shared_read_done_event
        before = service.forward(batch, lambda _batch: list(device.counts.syncs))
        own.runner.read()
        return before, device.counts.syncs, fence


def pinned_plans():
    """Of two graphs: as SGLang has captured them, and after our patch."""
    with _drafting(1, 10):
        for size in (1, 2):
            rig.runner.forward(_users_step(size))
        wrappers = rig.runner.attn_backend.decode_cuda_graph_metadata.values()

        def pinned():
            return [fake_cuda.is_pinned(w._pin_memory_int_workspace_buffer) for (w,) in wrappers]

        before = pinned()
        plans.capture(lambda *_: None, rig.runner, rig.runner)
        return before, pinned()

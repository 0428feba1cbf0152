"""A real target's scheduler, in a process of its own, with SGLang's GPU code run on the CPU.

The attention backends and the graph runner are SGLang's. Their Triton kernels are interpreted,
their CUDA kernels are `references`, and a graph's replay calls again what its capture called.
"""

import contextlib
import copy
import functools
import os
import sys
from unittest import mock

os.environ["TRITON_INTERPRET"] = os.environ["SGLANG_SPEC_CPU_AS_GPU"] = "1"

# Before SGLang, whose CPU platform would hide FlashInfer.
from srt import references  # isort: skip

import torch
from sglang.srt import runtime_context
from sglang.srt.plugins import load_plugins
from srt.shapes import WIDTH

GRAPH_SIZES = [1, 2, 4]
SLOTS, REQUESTS = 2048, 16  # that `scatter_kv` fills. The scheduler has more.
scheduler = runner = None
replays = []  # the rows of each graph that has run


def start(model, head, profile, link):
    paths = ["--spectre-dspark-path", head, "--spectre-cost-profile", profile]
    launch(model, "SPECTRE", "--spectre-role", "target", "--spectre-drafters", link, *paths)


def launch(model, algorithm, *flags, cache=False):
    global scheduler, runner
    load_plugins()
    from sglang.srt.server_args import PortArgs, prepare_server_args

    usual = f"""--dtype float32 --max-total-tokens 12288 --max-running-requests 64
        --chunked-prefill-size 8192 --context-length 256 --speculative-algorithm {algorithm}
        --speculative-num-draft-tokens {WIDTH} --log-level warning"""
    usual += "" if cache else " --disable-radix-cache"
    args = prepare_server_args(["--model-path", model, *usual.split(), *flags])
    args.resolve_once()
    args.check_server_args()
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(args, role="scheduler", ranks=ranks)
    from sglang.srt.managers.scheduler import Scheduler

    torch.set_grad_enabled(False)
    scheduler = Scheduler(args, PortArgs.init_new(args))
    runner, scheduler.idle_sleeper = scheduler.tp_worker.model_runner, None
    _drop_tape()


def _drop_tape():
    """It would bypass the attention backend."""
    vars(runner.model.model).pop("forward", None)


class _CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda" and runner.device == "cpu":
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _addresses():
    return [weight.data_ptr() for weight in runner.model.parameters()]


class _Graphs:
    """Like a real graph, it keeps the tensors and the numbers that it was captured with."""

    cache_loc_dtype, supports_shared_read_events = torch.int64, False

    def __init__(self, graph_runner):
        self._runner, self._captured = graph_runner, {}

    def prepare_replay(self, _batch):
        return False  # so SGLang loads the batch itself

    def capture_one(self, key, forward, **_options):
        own = vars(self._runner.attn_backend)
        plans = {name: copy.copy(own[name]) for name in own if name.startswith("forward_metadata")}
        self._captured[key] = forward, plans
        self._weights = _addresses()

    def cleanup(self):
        self._captured.clear()

    def replay(self, key, _batch):
        assert self._weights == _addresses()
        forward, plans = self._captured[key]
        vars(self._runner.attn_backend).update(plans)
        output = forward()
        replays.append(len(output.next_token_logits))
        return output

    replay_session = contextlib.nullcontext


def _install_backends(patch):
    from sglang.kernels.ops.attention.flash_attention import flash_attn_with_kvcache
    from sglang.srt.layers.attention import flashattention_backend, flashinfer_backend, verify_mask
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    patch(verify_mask, "default_tree_mask_mode", lambda: verify_mask.TreeMaskMode.FULL_MASK)
    kernel = references.flash_attention(flash_attn_with_kvcache)
    patch(flashattention_backend, "flash_attn_with_kvcache", kernel)
    patch(flashattention_backend, "merge_state_v2", references.merge_states)
    patch(flashinfer_backend, "BatchPrefillWithPagedKVCacheWrapper", references.PagedPrefill)
    patch(flashinfer_backend, "BatchPrefillWithRaggedKVCacheWrapper", references.RaggedPrefill)
    patch(flashinfer_backend, "BatchDecodeWithPagedKVCacheWrapper", references.Decode)
    patch(flashinfer_backend, "fast_decode_plan", references.Decode.begin_forward)
    plan = references.fast_prefill_plan(flashinfer_backend.fast_prefill_plan)
    patch(flashinfer_backend, "fast_prefill_plan", plan)

    def flashinfer(runner):
        backend = flashinfer_backend.FlashInferAttnBackend(runner)
        backend.use_paged = True
        return backend

    def fa3(runner):
        sys.modules.setdefault("sgl_fa3", mock.Mock())  # its kernels, which only a GPU can load
        backend = flashattention_backend.FlashAttentionBackend(runner)
        backend.flash_attn_with_kvcache, backend._get_scheduler_metadata = kernel, None
        return backend

    return mock.patch.dict(ATTENTION_BACKENDS, flashinfer=flashinfer, fa3=fa3)


def _capture(patch, sizes):
    """As SGLang does at launch."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as module

    class GraphRunner(module.DecodeCudaGraphRunner):
        def capture(self):
            self.buffers.seq_lens.fill_(self.seq_len_fill_value)
            self.buffers.seq_lens_cpu.fill_(self.seq_len_fill_value)
            self.buffers.reset_index_buffers()
            for size in reversed(self.capture_bs):
                self.capture_one_shape(size, runner.model.forward)

    decode = runtime_context.get_exec().graph.cuda_graph_config.decode
    patch(decode, "bs", sizes)
    patch(decode, "max_bs", max(sizes))
    patch(ForwardMode, "is_cpu_graph", ForwardMode.is_cuda_graph)
    patch(module, "resolve_decode_backend", _Graphs)
    patch(torch.cpu, "is_current_stream_capturing", lambda: False)
    rows = runner.max_shared_logits_buffer_rows()
    patch(runner, "graph_shared_output", GraphSharedOutput(device="cpu", max_rows=rows))
    patch(runner, "decode_cuda_graph_runner", GraphRunner(runner))


def patcher(stack):
    return functools.partial(_patch, stack)


def _patch(stack, owner, attribute, value):
    stack.enter_context(mock.patch.object(owner, attribute, value, create=True))


@contextlib.contextmanager
def _on_gpu(name, graphs, before_capture=lambda: None):
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup

    with contextlib.ExitStack() as stack:
        patch = patcher(stack)
        stack.enter_context(_CudaIsCpu())
        stack.enter_context(_install_backends(patch))
        patch(runner, "prefill_attention_backend_str", name)
        patch(runner, "decode_attention_backend_str", name)
        backends = attention_backend_setup.build_attention_backends(model_runner=runner)
        patch(runner, "attn_backend", backends.attn_backend)
        _drop_tape()
        made = before_capture()
        if graphs:
            _capture(patch, GRAPH_SIZES if graphs is True else graphs)
        yield made


@contextlib.contextmanager
def target(name, *, graphs=False, cascades_from=WIDTH + 1):
    """Yields the `VerifyRunner` of a target with that backend. `graphs` may list their sizes."""
    from sglang_spec.srt.target import backends
    from sglang_spec.srt.target.runner import VerifyRunner

    with (
        mock.patch.object(backends, "CASCADE_WIDTH", cascades_from),
        _on_gpu(name, graphs, lambda: VerifyRunner(runner)) as verify,
    ):
        verify.capture()
        yield verify


@contextlib.contextmanager
def drafter(name, *, graphs=False, lanes=48, context=128):
    """Yields the `DraftService` of a server whose users have that backend."""
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from sglang_spec.config.options import Options
    from sglang_spec.policy.drafter import steps
    from sglang_spec.protocol.sessions import DraftSessions
    from sglang_spec.srt.drafter import service

    def sessions_for(model, _tokenizer, _vocabulary, capacity):
        capacity.max_context = context
        return DraftSessions(model, [], capacity)

    settings = "algorithm", "num_draft_tokens", "num_steps", "eagle_topk"
    parts = {"load_or_measure": lambda *_: scheduler.spectre._planner.cost.profile}
    with (
        runtime_context.get_spec().override(**{f"speculative_{s}": None for s in settings}),
        mock.patch.object(runner, "spec_algorithm", SpeculativeAlgorithm.NONE),
        mock.patch.object(runner, "spectre", create=True),
        mock.patch.object(scheduler, "schedule_stream", torch.cpu.Stream(), create=True),
        mock.patch.object(runner.req_to_token_pool, "size", REQUESTS),
        mock.patch.object(steps, "LANES", lanes),
        mock.patch.object(service.DraftRunner, "time_prefills", return_value={}),
        mock.patch.multiple(
            service, TargetNetwork=mock.DEFAULT, sessions_for=sessions_for, **parts
        ),
        _on_gpu(name, graphs),
    ):
        options = Options(role="draft", draft_weights="stored", max_batch_size=64)
        yield service.DraftService(scheduler, options)


def scatter_kv(seed):
    """Gives each request slots from all over a pool that is full of noise."""
    noise = torch.Generator().manual_seed(seed)
    for buffer in (*runner.token_to_kv_pool.k_buffer, *runner.token_to_kv_pool.v_buffer):
        buffer[: SLOTS + 1].normal_(generator=noise)
    slots = torch.randperm(SLOTS, generator=noise).view(REQUESTS, -1) + 1
    runner.req_to_token_pool.req_to_token[1 : REQUESTS + 1, : slots.shape[1]] = slots

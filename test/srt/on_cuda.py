"""In the rig's process: puts its scheduler on the fake device, with a rule for a model.

So neither the model nor what its attention backend does to plan a step is counted.
"""

import contextlib
import functools
import math
from unittest import mock

import torch
from srt import fake_cuda, rig
from srt.fake_cuda import CudaTensor
from srt.shapes import REAL_VOCABULARY
from torch.utils._python_dispatch import _disable_current_modes

from sglang_spec.srt.releases import version

_STEP_INPUTS = "input_ids", "positions", "out_cache_loc", "seq_lens", "req_pool_indices"
_ON_HOST = {"req_generation"}


@contextlib.contextmanager
def moved(*owners):
    """Their tensors, and the device that they name."""

    def convert(kind, change, device):
        for owner in owners:
            for name, value in list(vars(owner).items()):
                if type(value) is kind and name not in _ON_HOST and "cpu" not in name:
                    setattr(owner, name, change(value))
                elif name == "device":
                    owner.device = type(value)(device)

    convert(torch.Tensor, CudaTensor, "cuda")
    try:
        yield
    finally:
        convert(CudaTensor, lambda tensor: tensor.values, "cpu")


def translator_of(runner):
    return runner.kv_index_translator if version.release() == "0.5.23" else runner.runner_ids


def _others_with_tensors(server, runner):
    if version.release() == "0.5.23":
        return [translator_of(runner)]
    pool = server.sampling_params_pool
    return [translator_of(runner), pool.table, pool.logit_bias_store, pool.penalty_state_pool]


def count_on(batch, *_args, **_kwargs):
    """The model says that each token is followed by the next number."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunnerOutput

    inputs = [getattr(batch, name) for name in _STEP_INPUTS]
    inputs += [batch.spec_info.custom_mask] if batch.forward_mode.is_target_verify() else []
    assert all(tensor.is_cuda for tensor in inputs)
    size, tokens = rig.runner.model_config.vocab_size, batch.input_ids.values
    with _disable_current_modes():
        tokens = torch.ones_like(tokens, device="cpu") if tokens.is_meta else tokens
        states = (tokens[:, None] * torch.arange(rig.runner.model_config.hidden_size)).cos()
        if batch.forward_mode.is_extend_without_speculative():
            tokens = tokens[batch.extend_seq_lens.values.cumsum(0) - 1]
        if size == REAL_VOCABULARY:
            logits = torch.empty(len(tokens), size, device="meta")
        else:
            logits = 100.0 * (tokens[:, None] + 1 == torch.arange(size))
    output = LogitsProcessorOutput(CudaTensor(logits), hidden_states=CudaTensor(states))
    return ModelRunnerOutput(logits_output=output, can_run_graph=False)


@contextlib.contextmanager
def scheduler(*, real_size):
    """Yields the device, and a function that patches. At real size, logits have no values."""
    from sglang.srt.constrained import xgrammar_backend
    from sglang.srt.mem_cache import allocation
    from sglang.srt.model_executor import forward_batch_info
    from sglang.srt.platforms import current_platform
    from triton.runtime.interpreter import InterpretedFunction
    from xgrammar import apply_token_bitmask_inplace

    server, runner = rig.scheduler, rig.runner
    pools = runner.req_to_token_pool, runner.token_to_kv_pool_allocator, server.tree_cache
    owners = server, server.tp_worker, server.draft_worker, server.future_map, runner, *pools
    with contextlib.ExitStack() as stack:

        def patch(owner, attribute, value):
            stack.enter_context(mock.patch.object(owner, attribute, value))

        stack.enter_context(moved(*owners, *_others_with_tensors(server, runner)))
        device = stack.enter_context(fake_cuda.device(2**17 if real_size else math.inf))
        for config in (server.model_config, runner.model_config) * real_size:
            patch(config, "vocab_size", REAL_VOCABULARY)
        if version.release() != "0.5.23":
            penalties = server.sampling_params_pool.penalty_state_pool
            patch(penalties, "vocab_size", runner.model_config.vocab_size)
            patch(penalties, "tables", penalties._empty_tables())
        patch(current_platform, "is_pin_memory_available", lambda _device=None: True)
        patch(runner, "forward", count_on)
        if hasattr(server, "spectre"):  # its guard would only log an error
            patch(server.spectre, "_guard", contextlib.nullcontext)
        assign = device.kernel(allocation.assign_req_to_token_pool_cpu, tables=[1])
        patch(allocation, "assign_req_to_token_pool_cpu", assign)
        for name in ("clamp_position", "compute_position"):
            patch(forward_batch_info, name, device.kernel(getattr(forward_batch_info, name)))
        mask = device.kernel(functools.partial(apply_token_bitmask_inplace, backend="cpu"))
        patch(xgrammar_backend, "apply_token_bitmask_inplace_triton", mask)
        patch(InterpretedFunction, "run", device.kernel(InterpretedFunction.run))
        yield device, patch

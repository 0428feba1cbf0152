"""The buffers of LoRA and of recurrent layers, which SGLang makes for one width of step."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from sglang_spec.srt.models import is_recurrent
from sglang_spec.srt.step.graphs import StepGraphs
from sglang_spec.srt.swap import swapped

Attributes = list[tuple[Any, dict[str, Any]]]  # objects, each with values for some of its own


def step_graphs(runner: Any) -> StepGraphs:
    has_buffers = runner.lora_manager or is_recurrent(runner.model_config)
    return BufferedStepGraphs(runner) if has_buffers else StepGraphs(runner)


class BufferedStepGraphs(StepGraphs):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._buffers: dict[int, Attributes] = {}

    def add(self, width: int, reach: int, topk: int = 1) -> None:
        own = self._buffers[width] = _adapters(self._runner) + _row_states(self._runner, width)
        with _all_swapped(own):
            super().add(width, reach, topk)
            for owner, values in own:  # a capture replaces some
                values |= {name: getattr(owner, name) for name in values}

    @contextlib.contextmanager
    def use(self, width: int) -> Iterator[None]:
        with super().use(width), _all_swapped(self._buffers.get(width, [])):
            yield


@contextlib.contextmanager
def _all_swapped(attributes: Attributes) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, values in attributes:
            stack.enter_context(swapped(owner, **values))
        yield


def _adapters(runner: Any) -> Attributes:
    """A graph reads each row's adapter from the tensors that it was captured with."""
    if (manager := runner.lora_manager) is None:
        return []
    backend = manager.lora_backend
    captured = [
        (owner, {name: value for name, value in vars(owner).items() if "cuda_graph" in name})
        for owner in (manager, backend)
    ]
    # With a size, a smaller capture would free the experts' buffers under the earlier graphs.
    return [*captured, (backend, {"_moe_cg_buffer_max_bs": None})]


def _row_states(runner: Any, width: int) -> Attributes:
    """Some kernels find a row's state by the step's width, and the commit by the buffer's."""
    if not is_recurrent(runner.model_config):
        return []
    pool = runner.req_to_token_pool.mamba_pool
    states = pool.mamba_cache.intermediate_ssm  # [layers, requests, rows, ...]
    shape = (*states.shape[:2], width, *states.shape[3:])
    narrow = states.view(-1)[: math.prod(shape)].view(shape)
    return [(pool, {"mamba_cache": dataclasses.replace(pool.mamba_cache, intermediate_ssm=narrow)})]

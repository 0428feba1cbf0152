"""Replays a model's stack of layers from a tape, because a small model is mostly Python."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from sglang_spec.cpu.ops import AttentionStep
from sglang_spec.cpu.tape import CAPACITY, NotRecordable, Tape
from sglang_spec.srt.models import is_recurrent

logger = logging.getLogger(__name__)


class ReplayedBody:
    """Takes the place of `model.model.forward`."""

    def __init__(self, forward: Callable[..., Any], step: Callable[[], AttentionStep]) -> None:
        self._forward = forward
        self._step = step
        self._tape: Tape | None = None
        self._tried = False

    @classmethod
    def install(cls, runner: Any, step: Callable[[], AttentionStep]) -> None:
        body = getattr(runner.model, "model", None)
        # With recurrent layers, the operators differ from batch to batch.
        if isinstance(body, torch.nn.Module) and not is_recurrent(runner.model_config):
            body.forward = cls(body.forward, step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        extras = (*args[3:], *kwargs.values())
        if len(args) >= 3 and all(extra is None for extra in extras) and _fits(*args[:2]):
            # With a single token, views and copies cannot be told apart.
            if not self._tried and len(args[0]) > 1:
                self._record(len(args[0]), args[2:], kwargs)
            if self._tape is not None:
                return self._tape.replay(args[0], args[1], self._step().native)
        return self._forward(*args, **kwargs)

    def _record(self, tokens: int, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tried = True
        try:
            self._tape = Tape(lambda *inputs: self._forward(*inputs, *rest, **kwargs), tokens)
        except NotRecordable as reason:
            logger.info("sglang-spec: this model runs one operator at a time, as %s", reason)


def _fits(ids: Any, positions: Any) -> bool:
    tensors = isinstance(ids, torch.Tensor) and isinstance(positions, torch.Tensor)
    return tensors and ids.dim() == positions.dim() == 1 and 0 < len(ids) <= CAPACITY

"""The SGLang plugin that gives a server the rig's model, and times its launches."""

import collections
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import scripted, weights
from .model import MODEL_VARIABLE, Model

_KEPT, _WRITE_PERIOD_S = 200, 2.0


class LaunchTimes:
    """For each kind of step, the median time for which launching it holds the host."""

    def __init__(self, file: str) -> None:
        self._file, self._write_at = Path(file), 0.0
        self._seconds = collections.defaultdict(lambda: collections.deque(maxlen=_KEPT))

    def forward(self, original: Any, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        started_at = time.perf_counter()
        output = original(runner, batch, *args, **kwargs)
        self._seconds[batch.forward_mode].append((now := time.perf_counter()) - started_at)
        if now > self._write_at:
            medians = {mode.name: statistics.median(s) for mode, s in self._seconds.items()}
            self._file.with_suffix(".new").write_text(json.dumps(medians))
            self._file.with_suffix(".new").replace(self._file)
            self._write_at = now + _WRITE_PERIOD_S
        return output


def load() -> None:
    model = msgspec.json.decode(os.environ[MODEL_VARIABLE], type=Model)
    (weights if model.is_real else scripted).install(model)
    path = "sglang.srt.model_executor.model_runner.ModelRunner._forward_raw"
    HookRegistry.register(path, LaunchTimes(model.launch_times).forward, HookType.AROUND)

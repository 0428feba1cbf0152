"""A plugin that gives a tiny model the pace of a large one, so that a slow drafter can keep up."""

import time

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

STEP_S = 0.1


def load():
    HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward", _slowly, HookType.AROUND
    )


def _slowly(original, *args, **options):
    time.sleep(STEP_S)
    return original(*args, **options)

"""A plugin through which a test makes PARSE's judging fail, or counts a scheduler's calls.

A test turns a probe on by a file, with `Served.probing`.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import sys
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_schedule

import sglang_spec

_OURS = str(Path(sglang_spec.__file__).parent)


def _file(name):
    return Path(f"{os.environ['PROBES']}.{name}")


def _judge(original, *args):
    scores = original(*args)
    if _file("fail").exists():
        raise MemoryError("as a test has asked")
    return scores


def _counted(part, original, *args, **kwargs):
    """Adds a line with the calls that our own code makes, but for the CPU platform's."""
    notes = None
    with contextlib.suppress(FileNotFoundError):
        notes = os.fdopen(os.open(_file("calls"), os.O_WRONLY | os.O_APPEND), "w")
    if notes is None:
        return original(*args, **kwargs)
    calls = 0

    def note(frame, event, _argument):
        nonlocal calls
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        name = caller.f_code.co_filename if caller else ""
        calls += name.startswith(_OURS) and "/cpu/" not in name

    sys.setprofile(note)
    try:
        return original(*args, **kwargs)
    finally:
        sys.setprofile(None)
        notes.write(json.dumps([part, calls]) + "\n")
        notes.close()


def _announced(take):
    return take() and _counted("announced", lambda: True)


def _counted_fill(step, original, layout):
    return _counted("fill", original, step, layout)


def _padded(original, runner):
    """Where a target takes a GPU's other choices, its steps have widths too, and are packed."""
    abilities = original(runner)
    ragged = abilities.ragged and get_schedule().disable_overlap_schedule
    return dataclasses.replace(abilities, ragged=ragged, packs=abilities.ragged)


def _run(original, scheduler):
    if service := getattr(scheduler, "spectre", None):
        parts = [(service, "turn"), (service, "forward")]
        if service.options.role == "draft":
            announcements = service._announcements
            announcements.take = functools.partial(_announced, announcements.take)
        if service.options.role == "draft" and not get_schedule().disable_overlap_schedule:
            # As on a GPU, its users' steps count as quick, so a pass has several.
            from sglang_spec.policy.drafter import allowance

            allowance.QUICK_S = math.inf
        if service.options.role == "target":  # what runs while its device waits
            from sglang_spec.srt.target.staging import StagedStep

            parts = [(service, "choose"), (scheduler.draft_worker.runner, "load")]
            StagedStep.fill = functools.partialmethod(_counted_fill, StagedStep.fill)
            if service._parse:
                judge = service._parse._judge
                judge.run = functools.partial(_judge, judge.run)
        for owner, name in parts:
            setattr(owner, name, functools.partial(_counted, name, getattr(owner, name)))
    return original(scheduler)


def load():
    path = "sglang.srt.managers.scheduler.Scheduler.run_event_loop"
    HookRegistry.register(path, _run, HookType.AROUND)
    HookRegistry.register("sglang_spec.srt.target.runner.abilities_of", _padded, HookType.AROUND)

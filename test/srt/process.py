"""Runs the modules beside this one in a process of their own, for they change SGLang and torch."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models


@contextlib.contextmanager
def spawn():
    """Yields a function that calls `module:function` there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def call(name, *args, **kwargs):
            # By name, because only that process may import it.
            source = "__import__('pkgutil').resolve_name(name)(*args, **kwargs)"
            scope = {"name": f"srt.{name}", "args": args, "kwargs": kwargs}
            return process.submit(eval, source, scope).result()

        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            process.submit(int).result()
        try:
            yield call
        finally:
            process.submit(os._exit, 0)  # an orderly exit would take seconds


@contextlib.contextmanager
def rig(folder):
    model = tiny_models.qwen3(folder)
    head = tiny_models.head_for(model, folder / "head")
    with spawn() as call:
        call("rig:start", model, head, str(folder / "cost.json"), f"zmq://{HOST}:{free_port()}")
        yield call

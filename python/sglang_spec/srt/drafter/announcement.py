"""The HTTP process's word that a user is coming, which stops drafting before the request comes.

It is a new date on the file in shared memory through which SGLang's scheduler reports its load.
A message would wake the scheduler, which then takes the core from the user's request.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any


async def send(original: Callable[..., Any], request: Any) -> Any:
    from sglang.srt.entrypoints.http_server import _global_state  # which schedulers need not load

    manager = _global_state.tokenizer_manager
    if not manager.rid_to_state and not hasattr(request, "_json"):  # a route may read it twice
        with contextlib.suppress(OSError):  # SGLang also serves without that file
            os.utime(getattr(manager.load_snapshot_reader, "path", ""))
    return await original(request)


class Announcements:
    def __init__(self, scheduler: Any) -> None:
        self._file: int | None = getattr(scheduler.load_snapshot_writer, "fd", None)
        self._dated = 0
        self.take()

    def take(self) -> bool:
        """Whether there has been one since the last call."""
        before, self._dated = self._dated, os.fstat(self._file).st_mtime_ns if self._file else 0
        return self._dated != before

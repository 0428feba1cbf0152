"""Runs a command, and kills all its processes as soon as our parent lets go or dies.

    python -m sglang_spec.cli.reaper PARENT_PID CORES COMMAND...

A process that is killed cannot clean up, so the parent leaves that to this one, which sits in a
session of its own, out of reach of the terminal's signals. The parent lets go by closing our
standard input. We print the command's pid, send its output to our standard error, and exit with
its status.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.2


def main(parent: int, cores: list[int], command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    if sys.platform == "linux":
        # Orphans then become our children, not init's, so we can still find them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if cores:
            os.sched_setaffinity(0, cores)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, process_group=0)
    try:
        os.write(1, b"%d\n" % child.pid)
        # A fork of the parent may hold the pipe open, so we watch for its death too.
        while not signals and child.poll() is None and os.getppid() == parent:
            if select.select([0], [], [], _POLL_S)[0]:
                break
    finally:
        status = _kill_all(child)
    return status if status >= 0 else 128 - status


def _kill_all(child: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=_POLL_S)
    return status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), [int(c) for c in sys.argv[2].split(",") if c], sys.argv[3:]))

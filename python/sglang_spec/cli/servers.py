"""Launches SGLang servers that cannot outlive this process."""

import contextlib
import http.client
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

from sglang_spec.cli.errors import CommandError

T = TypeVar("T")

HOST = "127.0.0.1"
# A server binds its port long after we choose it. These lie below the ranges from which the kernel
# hands out ports in the meantime, and from which any SGLang server takes one for its ranks.
_PORTS = range(12000, 22000)
_ports_given: set[int] = set()


class ServerError(CommandError):
    """A server exited or did not come up. The message ends with its log."""


def free_port() -> int:
    """A port on loopback that is free now, and that this process has not been given before."""
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        if port not in _ports_given:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind((HOST, port))
                _ports_given.add(port)
                return port
    raise ServerError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free.")


class Server:
    """One `sglang.launch_server` and its children. `with` starts and stops it.

    `env` adds to our environment, or with None takes from it. A stopped server can be started
    again, on the same port.
    """

    def __init__(
        self,
        model: str,
        flags: Sequence[str] = (),
        *,
        cores: Sequence[int] | None = None,
        log: Path,
        port: int | None = None,
        env: Mapping[str, str | None] | None = None,
    ) -> None:
        self.model = model
        self.flags = tuple(flags)
        self.cores = None if cores is None else tuple(cores)
        self.log = log
        self.port = port or free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._env = dict(env or {})
        self._reaper: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        """The pid of `sglang.launch_server` itself."""
        if self._pid is None:
            raise RuntimeError("the server has not been started")
        return self._pid

    @property
    def started(self) -> bool:
        """True from `start` to `stop`, even if the server has died since."""
        return self._reaper is not None

    @property
    def running(self) -> bool:
        return self._reaper is not None and self._reaper.poll() is None

    def start(self) -> Self:
        """Returns at once. Does nothing if the server is running."""
        if self.running:
            return self
        self.stop()
        cores = ",".join(map(str, self.cores or ()))
        reaper = [sys.executable, "-m", "sglang_spec.cli.reaper", str(os.getpid()), cores]
        server = [sys.executable, "-m", "sglang.launch_server", "--model-path", self.model]
        server += ["--host", HOST, "--port", str(self.port), *self.flags]
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **self._env}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("wb" if self._pid is None else "ab") as log:
            self._reaper = subprocess.Popen(
                [*reaper, *server],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={name: value for name, value in env.items() if value is not None},
                start_new_session=True,
            )
        assert self._reaper.stdout is not None
        with self._reaper.stdout as announcement:
            line = announcement.readline()
        if not line:
            self.stop()
            raise self._error("could not be launched")
        self._pid = int(line)
        return self

    def wait_ready(self, timeout_s: float = 1800, *, beside: Sequence[Self] = ()) -> None:
        """Raises ServerError if it is too late, or if it or a server `beside` it exits."""
        deadline = time.monotonic() + timeout_s
        while not self.is_ready():
            for other in beside:
                other.check_alive()
            if time.monotonic() > deadline:
                raise self._error(f"was not ready after {timeout_s:g} s")
            time.sleep(0.1)

    def is_ready(self) -> bool:
        """Whether it takes requests. Raises ServerError if it never will."""
        self.check_alive()
        # Unlike /health, /ready generates no token.
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as link:
            try:
                link.request("GET", "/ready")
                return link.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def check_alive(self) -> None:
        if self._reaper is None:
            raise RuntimeError("the server has not been started")
        if (status := self._reaper.poll()) is not None:
            hint = " (killed: is there enough memory?)" if status == 128 + 9 else ""
            raise self._error(f"exited with status {status}{hint}")

    def send_signal(self, sig: int) -> None:
        """Signals every process of the server."""
        self._each(lambda process: process.send_signal(sig))

    def resident_bytes(self) -> int:
        """Summed over its processes. On Linux, a page that they share counts once in all."""
        sizes = self._each(lambda process: process.memory_full_info())
        return sum(getattr(size, "pss", size.rss) for size in sizes)

    def largest_process_bytes(self) -> int:
        """Unlike `resident_bytes`, cheap enough to ask for all the time."""
        return max(self._each(lambda process: process.memory_info().rss), default=0)

    def cpu_seconds(self) -> float:
        """User and system time of its processes, with that of their children who have exited."""
        return sum(self._each(lambda process: sum(process.cpu_times()[:4])))

    def stop(self) -> None:
        """Kills the server, and returns when its processes are gone. Safe to repeat."""
        if (reaper := self._reaper) is None:
            return
        assert reaper.stdin is not None
        # From here the reaper finishes the job, even if we are interrupted.
        reaper.stdin.close()
        reaper.terminate()
        reaper.wait()
        self._reaper = None

    def log_tail(self, lines: int = 25) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 16384))
            tail = log.read().decode(errors="replace").splitlines()
        return "\n".join(line[:400] for line in tail[-lines:])

    def _each(self, ask: Callable[[psutil.Process], T]) -> list[T]:
        answers = []
        if self._reaper is not None and self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(self._reaper.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        answers.append(ask(process))
        return answers

    def _error(self, what: str) -> ServerError:
        return ServerError(
            f"The server of {self.model} {what}. {self.log} ends:\n{self.log_tail()}"
        )

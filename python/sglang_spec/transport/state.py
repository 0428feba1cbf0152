"""Where background threads leave things for the scheduler's thread.

It holds the present state and not a queue of changes, so it stays small however long the
scheduler is away and however often connections come and go meanwhile.
"""

import contextlib
import dataclasses
import socket
import threading

from sglang_spec.transport.base import Fault, Peer
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.limits import MAX_CONNECTIONS, Reason


@dataclasses.dataclass(frozen=True)
class Snapshot:
    known: list[Peer]
    parts: list[Connection | Source]
    faults: list[Fault]


class ConnectionState:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: list[Peer] = []
        self._parts: dict[Connection | Source, bool] = {}  # whether the hub has seen each
        self._faults: dict[Fault, None] = {}
        self._changed = False
        self.serving = True  # the one thing that goes the other way: listeners read it
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self.wakeup_fd = self._wakeup_reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # a wakeup is pending already, or closed
            self._wakeup_writer.send(b"\0")

    def clear_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)

    def set_known(self, peers: list[Peer]) -> None:
        with self._lock:
            self._known, self._changed = peers, True
        self.wake()

    def attach(self, part: Connection | Source) -> None:
        with self._lock:
            self._parts[part], self._changed = False, True
        self.wake()

    def detach(self, part: Connection | Source) -> None:
        with self._lock:
            seen, self._changed = self._parts.pop(part, None), True
        # Otherwise the hub releases it, because its thread may be using it now.
        if seen is False and isinstance(part, Source):
            part.release()
        self.wake()

    def report(self, peer: Peer, reason: Reason) -> None:
        with self._lock:
            if len(self._faults) < MAX_CONNECTIONS:
                self._faults[Fault(peer, reason.value)] = None
            self._changed = True
        self.wake()

    def take(self) -> Snapshot | None:
        """The state, if it has changed. The caller must release the sources that leave it."""
        if not self._changed:
            return None
        with self._lock:
            snapshot = Snapshot(self._known, list(self._parts), list(self._faults))
            self._parts = dict.fromkeys(self._parts, True)
            self._faults, self._changed = {}, False
        return snapshot

    def close(self) -> None:
        self._wakeup_writer.close()
        self._wakeup_reader.close()

"""What a scheme gives the hub. Connections carry bytes; the hub encodes, decodes and polices."""

import abc
from typing import Any

import zmq

from sglang_spec.transport.base import Peer
from sglang_spec.transport.codec import Codec
from sglang_spec.transport.limits import RateLimit


class Connection(abc.ABC):
    """One connection that has been let in. It is never reused, so no backlog outlives it."""

    def __init__(self, peer: Peer, codec: Codec[Any, Any]) -> None:
        self.peer = peer
        self.codec = codec
        self.allowance = RateLimit()
        self.unanswered_since: float | None = None

    @abc.abstractmethod
    def send(self, data: bytes) -> None:
        """Never blocks: drops `data` if the queue is full."""

    @abc.abstractmethod
    def cut(self) -> None:
        """Breaks the connection. Any thread may call it."""


class Source(abc.ABC):
    """Where connections' messages arrive. Once attached, only the hub's thread uses it."""

    # Readable when there is a message. A source without one calls `ConnectionState.wake`.
    socket: "zmq.Socket[bytes] | None" = None

    @abc.abstractmethod
    def read(self) -> tuple[Connection | None, bytes] | None:
        """The next message, if any. One with no connection has been dealt with already."""

    @abc.abstractmethod
    def release(self) -> None:
        """Frees what it holds. Called once, after it is detached."""

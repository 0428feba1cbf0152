"""One gRPC stream as a connection. gRPC's calls block, so each of two queues has a thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from sglang_spec.protocol.messages import MAX_MESSAGE_BYTES
from sglang_spec.transport import limits
from sglang_spec.transport.base import Peer
from sglang_spec.transport.codec import Codec
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.state import ConnectionState

PING_S = 5.0

OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none: a small message could inflate
    # A fixed window, where gRPC would let one grow until it held a long backlog.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * 2**20),
    ("grpc.keepalive_time_ms", int(PING_S * 1e3)),
    ("grpc.keepalive_timeout_ms", int(limits.UNACKNOWLEDGED_S * 1e3)),
    ("grpc.http2.ping_timeout_ms", int(limits.UNACKNOWLEDGED_S * 1e3)),
    ("grpc.http2.max_pings_without_data", 0),
)


class _Queue:
    """Bounded in messages and bytes without a lock, for one thread in and one thread out."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._bytes_in = 0
        self._bytes_out = 0

    def offer(self, data: bytes) -> bool:
        held = self._bytes_in - self._bytes_out
        if self._items.qsize() >= limits.QUEUE_MESSAGES or held + len(data) > limits.QUEUE_BYTES:
            return False
        self._bytes_in += len(data)
        self._items.put(data)
        return True

    def take(self, wait: bool) -> bytes | None:
        if not wait and self._items.empty():
            return None
        data = self._items.get()
        self._bytes_out += len(data or b"")
        return data

    def end(self) -> None:
        self._items.put(None)


class StreamConnection(Connection, Source):
    def __init__(self, peer: Peer, codec: Codec[Any, Any], state: ConnectionState) -> None:
        super().__init__(peer, codec)
        self.cancel: Callable[[], object] = lambda: None  # ends the call, once there is one
        self.ended = threading.Event()
        self._state = state
        self._inbox = _Queue()
        self._outbox = _Queue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()

    def send(self, data: bytes) -> None:
        self._outbox.offer(data)

    def read(self) -> tuple[Connection, bytes] | None:
        if (data := self._inbox.take(wait=False)) is None:
            return None
        if self._room.empty():
            self._room.put(None)
        return self, data

    def cut(self) -> None:
        self.end()
        self.cancel()

    def release(self) -> None:
        """The queues go with the connection."""

    def end(self) -> None:
        """Lets go of both threads."""
        self.ended.set()
        self._outbox.end()
        self._room.put(None)

    def outgoing(self) -> Iterator[bytes]:
        while (data := self._outbox.take(wait=True)) is not None and not self.ended.is_set():
            yield data

    def take_in(self, incoming: Iterable[bytes]) -> None:
        """Runs until the stream ends. While the inbox is full, flow control holds the peer."""
        with contextlib.suppress(grpc.RpcError):
            for data in incoming:
                while not self._inbox.offer(data):
                    if self.ended.is_set():
                        return
                    self._room.get()
                self._state.wake()
        self.end()

"""A server's connections, of any schemes, read fairly and in limits on the caller's thread."""

import collections
import contextlib
import gc
import logging
import time
from collections.abc import Container, Sequence
from typing import Generic, TypeVar

import zmq

from sglang_spec.config.access import Access, Secrets
from sglang_spec.config.address import Address
from sglang_spec.config.declare import Role
from sglang_spec.protocol.messages import MAX_MESSAGE_BYTES, Hello
from sglang_spec.transport import limits
from sglang_spec.transport.base import Disconnected, Event, Fault, Found, Gone, Peer, Received
from sglang_spec.transport.codec import MalformedError
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker

logger = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")

_NAP_S = 1e-4
_LONGEST_POLL_S = 60.0
_MAX_IDENTITIES = 4096


class Hub(Generic[In, Out]):
    """Used from one thread. No peer can make a call block or raise."""

    def __init__(self, role: Role, addresses: Sequence[Address], access: Access) -> None:
        """Raises ConfigError if the credentials are unusable, or cannot protect the addresses."""
        access.validate(role, addresses)
        self.keyring = Keyring(access, role)
        self.state = ConnectionState()
        self.resources = contextlib.ExitStack()  # closing them stops the threads that feed `state`
        if self.keyring.secrets != Secrets():
            self.resources.callback(Worker("keyring", self.keyring.watch).close)
        self._dials = role == "target"
        self._known: list[Peer] = []
        self._connections: dict[Peer, Connection] = {}
        self._allowances: dict[str, limits.RateLimit] = {}  # by identity, to outlive connections
        self._patience_s: dict[Peer, float] = {}  # of those that redialling has not yet helped
        self._sources: collections.deque[Source] = collections.deque()
        self._watched = [(waker, zmq.POLLIN) for waker in self.wakers()]
        self._closed = False
        self._encoding_failed = False

    def send(self, peer: Peer, message: Out) -> None:
        """Drops the message if the peer is away, its queue is full, or it cannot be encoded."""
        if (connection := self._connections.get(peer)) is None:
            return
        if self._dials and self._gives_up(connection, message):
            return
        try:
            data = connection.codec.encode(message)
        except Exception as error:  # each encoder has errors of its own
            if not self._encoding_failed:
                # The error's text may quote a prompt's tokens.
                kinds = type(message).__name__, type(error).__name__
                logger.error("Dropping messages that cannot be encoded. First: %s, %s.", *kinds)
            self._encoding_failed = True
            return
        if len(data) > MAX_MESSAGE_BYTES:
            logger.warning("Dropped a message of %d bytes for %s.", len(data), peer.address)
        else:
            connection.send(data)

    def _gives_up(self, connection: Connection, message: Out) -> bool:
        """A stream that has lost its framing can swallow messages without any error.

        A target that sends a greeting has no session left that a new connection would cost it.
        """
        now = time.monotonic()
        patience_s = self._patience_s.get(connection.peer, limits.UNANSWERED_S)
        connection.unanswered_since = connection.unanswered_since or now
        if not isinstance(message, Hello) or now - connection.unanswered_since < patience_s:
            return False
        self._patience_s[connection.peer] = min(2 * patience_s, limits.LONGEST_UNANSWERED_S)
        connection.cut()
        self.state.detach(connection)
        return True

    def receive(self, timeout_s: float = 0.0) -> list[Event[In]]:
        """A bounded number of events, after waiting at most `timeout_s` for the first."""
        events: list[Event[In]] = []
        deadline = time.monotonic() + timeout_s
        wait_s = max(timeout_s, 0.0)
        while not self._closed:
            if ready := self._poll(wait_s):
                if self.state.wakeup_fd in ready:
                    self.state.clear_wakeup()
                self._catch_up(events)
                self._read(ready, events)
            wait_s = deadline - time.monotonic()
            if events or wait_s <= 0:
                break
        return events

    def is_readable(self) -> bool:
        """Whether `receive` may have something. It is much quicker."""
        return bool(zmq.zmq_poll(self._watched, 0))

    def wakers(self) -> "list[zmq.Socket[bytes] | int]":
        """What a `zmq.Poller` must watch to wake when `receive` has something. It may change."""
        sockets = (source.socket for source in self._sources if source.socket is not None)
        return [self.state.wakeup_fd, *sockets]

    def set_serving(self, serving: bool) -> None:
        """On a drafter, what health checks are told. Connections stay as they are."""
        self.state.serving = serving

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.resources.close()
            self._catch_up([])
            self.state.close()

    def _poll(self, wait_s: float) -> Container[object]:
        ready = dict(zmq.zmq_poll(self._watched, int(min(wait_s, _LONGEST_POLL_S) * 1e3)))
        if not ready and 0 < wait_s < 1e-3:
            # zmq waits only whole milliseconds, and a GPU's round is but a few.
            time.sleep(min(wait_s, _NAP_S))
        return ready

    def _catch_up(self, events: list[Event[In]]) -> None:
        """Turns what has changed in the shared state into events."""
        if (snapshot := self.state.take()) is None:
            return
        known, was_known = set(snapshot.known), set(self._known)
        connections = {part.peer: part for part in snapshot.parts if isinstance(part, Connection)}
        if self._dials:
            connections = {
                peer: connection for peer, connection in connections.items() if peer in known
            }
        events += [Found(peer) for peer in snapshot.known if peer not in was_known]
        events += [fault for fault in snapshot.faults if fault.peer in known or not self._dials]
        events += [
            Disconnected(p)
            for p, connection in self._connections.items()
            if connections.get(p) is not connection
        ]
        events += [Gone(peer) for peer in self._known if peer not in known]
        self._known, self._connections = snapshot.known, connections
        self._patience_s = {p: s for p, s in self._patience_s.items() if p in known}

        sources = [part for part in snapshot.parts if isinstance(part, Source)]
        for source in set(self._sources).difference(sources):
            source.release()
        self._sources = collections.deque(sources)
        self._watched = [(waker, zmq.POLLIN) for waker in self.wakers()]

    def _read(self, ready: Container[object], events: list[Event[In]]) -> None:
        """Takes one message from each source in turn, so that a flood delays only its sender."""
        self._sources.rotate()
        turns = collections.deque(s for s in self._sources if s.socket is None or s.socket in ready)
        budget, stop_at = limits.RECEIVE_MESSAGES, time.monotonic() + limits.RECEIVE_S
        over_rate: set[Peer] = set()
        while turns:
            source = turns.popleft()
            if source not in self._sources or (item := source.read()) is None:
                continue
            turns.append(source)
            connection, data = item
            now = time.monotonic()
            if connection is not None and self._is_live(connection, events):
                connection.unanswered_since = None
                self._patience_s.pop(connection.peer, None)
                if self._allowance(connection).admit(now):
                    events.append(self._decode(connection, data))
                elif connection.peer not in over_rate:
                    over_rate.add(connection.peer)
                    events.append(Fault(connection.peer, Reason.RATE.value))
            budget -= 1
            if budget == 0 or now > stop_at:
                self.state.wake()
                return

    def _allowance(self, connection: Connection) -> limits.RateLimit:
        if not connection.peer.identity:
            return connection.allowance
        if len(self._allowances) > _MAX_IDENTITIES:
            self._allowances.clear()
        return self._allowances.setdefault(connection.peer.identity, connection.allowance)

    def _is_live(self, connection: Connection, events: list[Event[In]]) -> bool:
        self._catch_up(events)
        return self._connections.get(connection.peer) is connection

    def _decode(self, connection: Connection, data: bytes) -> Event[In]:
        # Hundreds of fresh lists would set off collections that can free none of them.
        collecting = gc.isenabled()
        gc.disable()
        started = time.thread_time()
        try:
            return Received(connection.peer, connection.codec.decode(data))
        except MalformedError:
            # The stream may have lost its framing, and only a new connection mends that.
            connection.cut()
            self.state.detach(connection)
            return Fault(connection.peer, Reason.MALFORMED.value)
        finally:
            self._allowance(connection).charge(time.thread_time() - started)
            if collecting:
                gc.enable()

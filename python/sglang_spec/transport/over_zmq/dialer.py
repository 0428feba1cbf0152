"""The target's end.

Every connection gets a socket of its own. libzmq's reconnection would replay the old queue, keep
the old credentials, and give up for good after a refusal or a garbled frame.
"""

import contextlib
import functools
import hmac
import secrets
import threading
import time

import zmq

from sglang_spec.config.access import Token
from sglang_spec.transport import codec, limits
from sglang_spec.transport.base import Peer
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.discovery import ResolvedAddress
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.over_zmq import curve, sockets
from sglang_spec.transport.over_zmq.tcp import Tcp
from sglang_spec.transport.probe import probe
from sglang_spec.transport.state import ConnectionState

CONNECT_S = 1.0  # short, because the kernel's own retries soon fall seconds apart

_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class _EndedError(Exception):
    def __init__(self, reason: Reason | None = None) -> None:
        self.reason = reason


class _DealerConnection(Connection, Source):
    socket: "zmq.Socket[bytes]"

    def __init__(
        self, peer: Peer, socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]", tcp: Tcp
    ) -> None:
        super().__init__(peer, codec.TARGET)
        self.socket = socket
        self.tcp = tcp
        self.is_cut = False
        self._monitor = monitor
        self._released_once = threading.Lock()

    def send(self, data: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send(data, zmq.NOBLOCK)

    def read(self) -> tuple[Connection, bytes] | None:
        try:
            frame = self.socket.recv(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        # A message is one frame. The empty bytes of a longer one get its sender cut off.
        data = b"" if frame.more else frame.bytes
        self.tcp.count(data)
        return self, data

    def cut(self) -> None:
        self.is_cut = True
        self.tcp.cut()

    def release(self) -> None:
        """The hub uses the socket and the dialler the monitor. The last to let go closes both."""
        if not self._released_once.acquire(blocking=False):
            _close(self.socket, self._monitor)


def dial(
    keyring: Keyring, state: ConnectionState, endpoint: ResolvedAddress, stopping: threading.Event
) -> None:
    tokens = keyring.secrets.tokens
    if tokens == ():
        state.report(endpoint.peer, Reason.TOKEN)
        return
    token = tokens[0] if tokens else None
    socket = _open(endpoint, token)
    monitor = sockets.open_monitor(socket, _EVENTS)
    connection = reason = None
    try:
        socket.connect(f"tcp://{endpoint.address.authority}")
        tcp = _await_handshake(monitor, stopping)
        if token is not None:
            _challenge(socket, token, tcp, monitor, stopping)
        connection = _DealerConnection(endpoint.peer, socket, monitor, tcp)
        state.attach(connection)
        _await_end(connection, monitor, stopping)
    except _EndedError as ended:
        reason = ended.reason
    finally:
        if connection is None:
            _close(socket, monitor)
        else:
            connection.cut()
            state.detach(connection)
            connection.release()
    if connection is None and reason in (None, Reason.PROTOCOL) and not stopping.is_set():
        reason = probe(endpoint.address) or reason
    if reason is not None:
        state.report(endpoint.peer, reason)


def _open(endpoint: ResolvedAddress, token: Token | None) -> "zmq.Socket[bytes]":
    socket = sockets.open_socket(_context(), zmq.DEALER)
    sockets.configure(socket, endpoint.address)
    socket.reconnect_ivl = -1
    socket.connect_timeout = int(CONNECT_S * 1e3)
    if token is not None:
        socket.curve_serverkey = curve.server_keys()[0]
        socket.curve_publickey, socket.curve_secretkey = curve.client_keys(token)
    return socket


@functools.cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.max_sockets = context.socket_limit
    return context


def _close(socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    socket.disable_monitor()  # first, or libzmq would block for good on its next event
    monitor.close()
    socket.close()


def _await_event(monitor: "zmq.Socket[bytes]", wait_s: float) -> tuple[int, int] | None:
    """Raises if the event is the connection's end."""
    monitor.poll(int(wait_s * 1e3))
    match event := sockets.next_event(monitor):
        case None | (zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED, _):
            return event
        case (zmq.EVENT_HANDSHAKE_FAILED_AUTH, status):
            raise _EndedError(Reason.FULL if status == sockets.ZAP_FULL else Reason.TOKEN)
        case (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, error):
            mismatch = error == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
            raise _EndedError(Reason.TOKEN if mismatch else Reason.PROTOCOL)
    raise _EndedError


def _await_handshake(monitor: "zmq.Socket[bytes]", stopping: threading.Event) -> Tcp:
    fd = -1
    deadline = time.monotonic() + CONNECT_S + limits.HANDSHAKE_S
    while not stopping.is_set() and time.monotonic() < deadline:
        match _await_event(monitor, limits.TICK_S):
            case (zmq.EVENT_CONNECTED, value):
                fd = value
            case (zmq.EVENT_HANDSHAKE_SUCCEEDED, _):
                try:
                    return Tcp(fd)
                except OSError:
                    break
    raise _EndedError


def _challenge(
    socket: "zmq.Socket[bytes]",
    token: Token,
    tcp: Tcp,
    monitor: "zmq.Socket[bytes]",
    stopping: threading.Event,
) -> None:
    """No prompt may leave before the drafter has shown that it knows the token."""
    challenge = secrets.token_bytes(curve.CHALLENGE_BYTES)
    with contextlib.suppress(zmq.Again):
        socket.send(challenge, zmq.NOBLOCK)
    deadline = time.monotonic() + limits.LONGEST_UNANSWERED_S
    while not socket.poll(int(limits.TICK_S * 1e3)):
        _await_event(monitor, 0)
        if stopping.is_set() or time.monotonic() > deadline or tcp.is_overfull():
            raise _EndedError
    if not hmac.compare_digest(socket.recv(), curve.proof(token, challenge)):
        raise _EndedError(Reason.TOKEN)


def _await_end(
    connection: _DealerConnection, monitor: "zmq.Socket[bytes]", stopping: threading.Event
) -> None:
    while not stopping.is_set() and not connection.is_cut:
        _await_event(monitor, limits.TICK_S)
        if connection.tcp.is_overfull():
            raise _EndedError(Reason.OVERSIZED)

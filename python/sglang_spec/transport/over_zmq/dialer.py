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


class _Dealer(Connection, Source):
    """The dialling thread calls `open` and `hold`, and the hub's thread moves the messages."""

    socket: "zmq.Socket[bytes]"

    def __init__(self, endpoint: ResolvedAddress, stopping: threading.Event) -> None:
        super().__init__(endpoint.peer, codec.TARGET)
        self._address = endpoint.address
        self._stopping = stopping
        self.socket = sockets.open_socket(_context(), zmq.DEALER)
        sockets.configure(self.socket, self._address)
        self.socket.reconnect_ivl = -1
        self.socket.connect_timeout = int(CONNECT_S * 1e3)
        self._monitor = sockets.open_monitor(self.socket, _EVENTS)
        self._is_cut = False
        self._other_users = threading.Semaphore(0)

    def open(self, token: Token | None) -> None:
        """Raises _EndedError unless a drafter has let us in."""
        if token is not None:
            self.socket.curve_serverkey = curve.server_keys()[0]
            self.socket.curve_publickey, self.socket.curve_secretkey = curve.client_keys(token)
        self.socket.connect(f"tcp://{self._address.authority}")
        deadline = time.monotonic() + CONNECT_S + limits.HANDSHAKE_S
        fd = self._await(zmq.EVENT_CONNECTED, deadline)
        self._await(zmq.EVENT_HANDSHAKE_SUCCEEDED, deadline)
        try:
            self._tcp = Tcp(fd)
        except OSError:
            raise _EndedError from None
        if token is not None:
            self._challenge(token)

    def hold(self, state: ConnectionState) -> None:
        """Lends the connection to the hub until it ends."""
        self._other_users.release()
        state.attach(self)
        try:
            while not self._is_cut:
                self._next_event(limits.TICK_S)
                if self._tcp.is_overfull():
                    raise _EndedError(Reason.OVERSIZED)
        finally:
            self.cut()
            state.detach(self)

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
        self._tcp.count(data)
        return self, data

    def cut(self) -> None:
        self._is_cut = True
        self._tcp.cut()

    def release(self) -> None:
        """The hub uses the socket and the dialler the monitor. The last to let go closes both."""
        if not self._other_users.acquire(blocking=False):
            self.socket.disable_monitor()  # first, or libzmq would block for good on its next event
            self._monitor.close()
            self.socket.close()

    def _challenge(self, token: Token) -> None:
        """No prompt may leave before the drafter has shown that it knows the token."""
        self.send(challenge := secrets.token_bytes(curve.CHALLENGE_BYTES))
        deadline = time.monotonic() + limits.LONGEST_UNANSWERED_S
        while not self.socket.poll(int(limits.TICK_S * 1e3)):
            self._next_event(0)
            if time.monotonic() > deadline or self._tcp.is_overfull():
                raise _EndedError
        if not hmac.compare_digest(self.socket.recv(), curve.proof(token, challenge)):
            raise _EndedError(Reason.TOKEN)

    def _await(self, kind: int, deadline: float) -> int:
        """The value of the next event of this kind."""
        while time.monotonic() < deadline:
            if (event := self._next_event(limits.TICK_S)) and event[0] == kind:
                return event[1]
        raise _EndedError

    def _next_event(self, wait_s: float) -> tuple[int, int] | None:
        """Raises if the connection has ended, or is no longer wanted."""
        self._monitor.poll(int(wait_s * 1e3))
        match event := sockets.next_event(self._monitor):
            case None | (zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED, _):
                if not self._stopping.is_set():
                    return event
            case (zmq.EVENT_HANDSHAKE_FAILED_AUTH, status):
                raise _EndedError(Reason.FULL if status == sockets.ZAP_FULL else Reason.TOKEN)
            case (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, error):
                raise _EndedError(sockets.handshake_fault(error))
        raise _EndedError


def dial(
    keyring: Keyring, state: ConnectionState, endpoint: ResolvedAddress, stopping: threading.Event
) -> None:
    tokens = keyring.secrets.tokens
    if tokens == ():
        state.report(endpoint.peer, Reason.TOKEN)
        return
    dealer, was_open, reason = _Dealer(endpoint, stopping), False, None
    try:
        dealer.open(tokens[0] if tokens else None)
        was_open = True
        dealer.hold(state)
    except _EndedError as ended:
        reason = ended.reason
    finally:
        dealer.release()
    if not was_open and reason in (None, Reason.PROTOCOL) and not stopping.is_set():
        reason = probe(endpoint.address) or reason
    if reason is not None:
        state.report(endpoint.peer, reason)


@functools.cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.max_sockets = context.socket_limit
    return context

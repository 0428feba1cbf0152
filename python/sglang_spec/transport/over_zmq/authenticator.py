"""Admits and disconnects a ROUTER's connections, from a thread of its own.

`zmq.auth` only admits. It gives no plain connection an identity, cannot tell a target that the
drafter is full, and cannot end the connections of a token that has been withdrawn.
"""

import dataclasses
import threading
import time

import zmq

from sglang_spec.config.access import Token
from sglang_spec.config.address import Address
from sglang_spec.transport import limits
from sglang_spec.transport.base import Peer
from sglang_spec.transport.connection import Connection
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.over_zmq import curve, sockets
from sglang_spec.transport.over_zmq.tcp import Tcp
from sglang_spec.transport.state import ConnectionState


@dataclasses.dataclass
class AcceptedSocket:
    tcp: Tcp
    first_serial: int  # its handshake's serial is this or later
    connection: Connection | None = None  # from its first message on
    token: Token | None = None
    disconnected: bool = False

    @property
    def address(self) -> str:
        return str(Address("zmq", *self.tcp.remote))


class ZapAuthenticator:
    """Gives each handshake a serial number, which libzmq attaches to the connection's messages.

    A message also names its descriptor, but numbers are reused. Serials rise, so they tell a
    dead connection's leftovers from the messages of the one that has its number now.
    """

    def __init__(
        self, router: "zmq.Socket[bytes]", port: int, keyring: Keyring, state: ConnectionState
    ) -> None:
        self._port = port
        self._keyring = keyring
        self._state = state
        self._zap = sockets.open_socket(router.context, zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._monitor = sockets.open_monitor(
            router,
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL,
        )
        self._lock = threading.Lock()
        self._accepted: dict[int, AcceptedSocket] = {}
        self._next_serial = 0
        self._tokens: tuple[Token, ...] | None = None
        self._by_key: dict[str, Token] = {}

    def identify(self, fd: int, user_id: str) -> tuple[AcceptedSocket, Token | None] | None:
        """A message's connection and token, unless that connection is over."""
        serial, _, key = user_id.partition(":")
        accepted = self._accepted.get(fd)
        if accepted is None or accepted.disconnected or int(serial) < accepted.first_serial:
            return None
        token = self._by_key.get(key)
        if key and token is None:
            self._disconnect(accepted, Reason.TOKEN)
            return None
        return accepted, token

    def admit(self, accepted: AcceptedSocket, connection: Connection, token: Token | None) -> bool:
        if self._is_full(token):
            self._disconnect(accepted, Reason.FULL)
        with self._lock:
            if not accepted.disconnected:
                accepted.connection, accepted.token = connection, token
                self._state.attach(connection)
            return not accepted.disconnected

    def run(self, stopping: threading.Event) -> None:
        poller = zmq.Poller()
        poller.register(self._zap, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        check_at = 0.0
        while not stopping.is_set():
            ready = dict(poller.poll(int(limits.TICK_S * 1e3)))
            self._follow_connections()
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + limits.TICK_S / 2
                self._check_connections()
            if self._zap in ready:
                self._answer_handshake()

    def close(self) -> None:
        for accepted in self._accepted.values():
            self._disconnect(accepted)
        self._zap.close()
        self._monitor.close()

    def _follow_connections(self) -> None:
        while event := sockets.next_event(self._monitor):
            kind, value = event
            if kind == zmq.EVENT_ACCEPTED:
                self._accept(value)
            elif kind == zmq.EVENT_DISCONNECTED:
                if accepted := self._accepted.pop(value, None):
                    self._disconnect(accepted)
            else:
                mismatch = value == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
                self._state.report(Peer("zmq://"), Reason.TOKEN if mismatch else Reason.PROTOCOL)

    def _accept(self, fd: int) -> None:
        try:
            tcp = Tcp(fd)
        except OSError:
            return
        if tcp.local[1] != self._port:
            return
        self._accepted[fd] = AcceptedSocket(tcp, self._next_serial)
        # The oldest goes, so that connections that say nothing cannot keep targets out.
        silent = [a for a in self._accepted.values() if a.connection is None and not a.disconnected]
        if len(silent) > limits.MAX_CONNECTIONS:
            self._disconnect(silent[0], Reason.FULL)

    def _answer_handshake(self) -> None:
        version, request, _, host, _, _, *keys = self._zap.recv_multipart()
        key = keys[0].hex() if keys else ""
        status = sockets.ZAP_OK
        if self._keyring.secrets.tokens is not None and key not in self._by_key:
            status = sockets.ZAP_DENIED
            self._state.report(Peer(f"zmq://{host.decode()}"), Reason.TOKEN)
        elif self._is_full(self._by_key.get(key)):
            status = sockets.ZAP_FULL
            self._state.report(Peer(f"zmq://{host.decode()}"), Reason.FULL)
        user_id = f"{self._next_serial}:{key}".encode()
        self._next_serial += 1
        self._zap.send_multipart([version, request, b"%d" % status, b"", user_id, b""])

    def _check_connections(self) -> None:
        if (tokens := self._keyring.secrets.tokens) is not self._tokens:
            self._tokens = tokens
            self._by_key = {curve.raw_public_key(token).hex(): token for token in tokens or ()}
        for accepted in self._accepted.values():
            if accepted.disconnected:
                continue
            if accepted.token is not None and accepted.token not in (tokens or ()):
                self._disconnect(accepted, Reason.TOKEN)
            elif accepted.tcp.is_overfull():
                self._disconnect(accepted, Reason.OVERSIZED)

    def _is_full(self, token: Token | None) -> bool:
        all_accepted = list(self._accepted.values())
        admitted = [
            a.connection.peer.identity for a in all_accepted if a.connection and not a.disconnected
        ]
        return not limits.has_room(token.name if token else "", admitted)

    def _disconnect(self, accepted: AcceptedSocket, reason: Reason | None = None) -> None:
        with self._lock:
            accepted.disconnected = True
        connection = accepted.connection
        if reason is not None:
            self._state.report(connection.peer if connection else Peer(accepted.address), reason)
        if connection is not None:
            self._state.detach(connection)
        accepted.tcp.cut()

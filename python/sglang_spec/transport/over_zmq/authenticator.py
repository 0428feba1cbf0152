"""Admits and disconnects a ROUTER's connections, from a thread of its own.

`zmq.auth` only admits. It gives no plain connection an identity, cannot tell a target that the
drafter is full, and cannot end the connections of a token that has been withdrawn.
"""

import threading
import time

import zmq

from sglang_spec.config.access import Token
from sglang_spec.config.address import Address
from sglang_spec.transport import codec, limits
from sglang_spec.transport.base import Peer
from sglang_spec.transport.connection import Connection
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.over_zmq import curve, sockets
from sglang_spec.transport.over_zmq.tcp import Tcp
from sglang_spec.transport.state import ConnectionState


class _Accepted(Connection):
    """Its first message lets it in, and brings its route and its token."""

    def __init__(self, router: "zmq.Socket[bytes]", tcp: Tcp, first_serial: int) -> None:
        super().__init__(Peer(str(Address("zmq", *tcp.remote))), codec.DRAFTER)
        self._router = router
        self.tcp = tcp
        self.first_serial = first_serial  # its handshake's serial is this or later
        self.route = b""
        self.token: Token | None = None
        self.disconnected = False

    def send(self, data: bytes) -> None:
        # A ROUTER drops what it cannot deliver, and never blocks.
        self._router.send(self.route, zmq.SNDMORE)
        self._router.send(data)

    def cut(self) -> None:
        self.tcp.cut()


class ZapAuthenticator:
    """Gives each handshake a serial number, which libzmq attaches to the connection's messages.

    A message also names its descriptor, but numbers are reused. Serials rise, so they tell a
    dead connection's leftovers from the messages of the one that has its number now.
    """

    def __init__(
        self, router: "zmq.Socket[bytes]", port: int, keyring: Keyring, state: ConnectionState
    ) -> None:
        self._router = router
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
        self._accepted: dict[int, _Accepted] = {}
        self._next_serial = 0
        self._tokens: tuple[Token, ...] | None = None
        self._by_key: dict[str, Token] = {}

    def sender_of(self, frame: zmq.Frame, route: bytes, data: bytes) -> Connection | None:
        """On the hub's thread. None if that connection is over, or `data` was its challenge."""
        try:
            accepted = self._accepted.get(int(frame.get(zmq.SRCFD)))
            serial, _, key = str(frame.get("User-Id")).partition(":")
        except zmq.ZMQError:  # a frame that libzmq made itself has no User-Id
            return None
        if accepted is None or accepted.disconnected or int(serial) < accepted.first_serial:
            return None
        token = self._by_key.get(key)
        if key and token is None:
            self._disconnect(accepted, Reason.TOKEN)
            return None
        accepted.tcp.count(data)
        if accepted.route:
            return accepted
        if self._is_full(token):
            self._disconnect(accepted, Reason.FULL)
        with self._lock:
            if accepted.disconnected:
                return None
            accepted.peer = Peer(accepted.peer.address, token.name if token else "")
            accepted.route, accepted.token = route, token
            self._state.attach(accepted)
        if token is None or len(data) != curve.CHALLENGE_BYTES:
            return accepted
        accepted.send(curve.proof(token, data))
        return None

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
                self._state.report(Peer("zmq://"), sockets.handshake_fault(value))

    def _accept(self, fd: int) -> None:
        try:
            tcp = Tcp(fd)
        except OSError:
            return
        if tcp.local[1] != self._port:
            return
        self._accepted[fd] = _Accepted(self._router, tcp, self._next_serial)
        # The oldest goes, so that connections that say nothing cannot keep targets out.
        silent = [a for a in self._accepted.values() if not a.route and not a.disconnected]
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
        admitted = [a.peer.identity for a in all_accepted if a.route and not a.disconnected]
        return not limits.has_room(token.name if token else "", admitted)

    def _disconnect(self, accepted: _Accepted, reason: Reason | None = None) -> None:
        with self._lock:
            accepted.disconnected = True
        if reason is not None:
            self._state.report(accepted.peer, reason)
        if accepted.route:
            self._state.detach(accepted)
        accepted.cut()

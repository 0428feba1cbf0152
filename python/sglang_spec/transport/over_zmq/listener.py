"""The drafter's end."""

import contextlib

import zmq

from sglang_spec.config.address import Address
from sglang_spec.transport import codec
from sglang_spec.transport.base import Peer
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.over_zmq import curve, sockets
from sglang_spec.transport.over_zmq.authenticator import ZapAuthenticator
from sglang_spec.transport.over_zmq.tcp import Tcp
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker


class _RouterConnection(Connection):
    def __init__(self, peer: Peer, router: "zmq.Socket[bytes]", route: bytes, tcp: Tcp) -> None:
        super().__init__(peer, codec.DRAFTER)
        self._router = router
        self._route = route
        self._tcp = tcp

    def send(self, data: bytes) -> None:
        # A ROUTER drops what it cannot deliver, and never blocks.
        self._router.send(self._route, zmq.SNDMORE)
        self._router.send(data)

    def cut(self) -> None:
        self._tcp.cut()


class ZmqListener(Source):
    socket: "zmq.Socket[bytes]"

    def __init__(self, address: Address, keyring: Keyring, state: ConnectionState) -> None:
        """Raises OSError if it cannot have the address."""
        self._state = state
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # each has one ZAP handler
        self.socket = sockets.open_socket(self._context, zmq.ROUTER)
        sockets.configure(self.socket, address)
        self.socket.zap_domain = b"sglang-spec"  # so that plain handshakes get a User-Id too
        if keyring.secrets.tokens is not None:
            self.socket.curve_server = True
            self.socket.curve_secretkey = curve.server_keys()[1]
        self._authenticator = ZapAuthenticator(self.socket, address.port, keyring, state)
        try:
            self.socket.bind(f"tcp://{address.authority}")
        except zmq.ZMQError as error:
            self.release()
            raise OSError(error.errno, error.strerror) from None
        self._route: bytes | None = None  # of a message that has frames left to read
        self._worker = Worker("zmq-auth", self._authenticator.run)
        state.attach(self)

    def read(self) -> tuple[Connection | None, bytes] | None:
        whole = self._route is None
        try:
            route = self._route or self.socket.recv(zmq.NOBLOCK)
            frame = self.socket.recv(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        self._route = route if frame.more else None
        # A message is one frame. The empty bytes of a longer one get its sender cut off.
        data = b"" if frame.more else frame.bytes
        return (self._connection_of(frame, route, data) if whole else None), data

    def _connection_of(self, frame: zmq.Frame, route: bytes, data: bytes) -> Connection | None:
        found = None
        with contextlib.suppress(zmq.ZMQError):  # a frame that libzmq made itself has no User-Id
            found = self._authenticator.identify(
                int(frame.get(zmq.SRCFD)), str(frame.get("User-Id"))
            )
        if found is None:
            return None
        accepted, token = found
        accepted.tcp.count(data)
        if accepted.connection is not None:
            return accepted.connection
        peer = Peer(accepted.address, token.name if token else "")
        connection = _RouterConnection(peer, self.socket, route, accepted.tcp)
        if not self._authenticator.admit(accepted, connection, token):
            return None
        if token is None or len(data) != curve.CHALLENGE_BYTES:
            return connection
        connection.send(curve.proof(token, data))
        return None

    def close(self) -> None:
        self._worker.close()
        self._state.detach(self)

    def release(self) -> None:
        self.socket.disable_monitor()  # first, or libzmq would block for good on its next event
        self._authenticator.close()
        self.socket.close()
        self._context.term()

"""The drafter's end."""

import zmq

from sglang_spec.config.address import Address
from sglang_spec.transport.connection import Connection, Source
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.over_zmq import curve, sockets
from sglang_spec.transport.over_zmq.authenticator import ZapAuthenticator
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker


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
        return (self._authenticator.sender_of(frame, route, data) if whole else None), data

    def close(self) -> None:
        self._worker.close()
        self._state.detach(self)

    def release(self) -> None:
        self.socket.disable_monitor()  # first, or libzmq would block for good on its next event
        self._authenticator.close()
        self.socket.close()
        self._context.term()

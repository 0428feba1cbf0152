"""The drafter's end."""

import concurrent.futures
import dataclasses
import hmac
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sglang_spec.config.access import Secrets, Token
from sglang_spec.config.address import Address
from sglang_spec.transport import limits
from sglang_spec.transport.base import Peer
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.over_grpc import contract, protobuf
from sglang_spec.transport.over_grpc.stream import OPTIONS, PING_S, StreamConnection
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker

logger = logging.getLogger(__name__)

_Context = grpc.ServicerContext


class _DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """A pool's own threads are joined at exit, so an open stream would keep the process alive."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run(_: threading.Event) -> None:
            try:
                fn(*args, **kwargs)
            finally:
                future.set_result(None)

        Worker("grpc-call", run)
        return future


class GrpcListener:
    def __init__(self, address: Address, keyring: Keyring, state: ConnectionState) -> None:
        """Raises OSError if it cannot have the address."""
        self._address = address
        self._keyring = keyring
        self._state = state
        self._lock = threading.Lock()
        self._connections: dict[StreamConnection, Token | None] = {}
        self._calls = 0
        self._served = keyring.secrets  # what handshakes use
        self._health = health.HealthServicer()
        self._serving: bool | None = None
        self._tell_health()
        self._server = self._start()
        self._worker = Worker("grpc-check", self._check_connections)

    def close(self) -> None:
        self._worker.close()
        self._server.stop(None).wait(limits.HANDSHAKE_S)

    def _start(self) -> grpc.Server:
        # gRPC does not say why it could not bind.
        family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
        socket.create_server((self._address.host, self._address.port), family=family).close()
        most = 2 * limits.MAX_CONNECTIONS  # leaves room for health checks, and to explain refusals
        options = (
            *OPTIONS,
            ("grpc.so_reuseport", 0),  # or a second drafter would silently share the port
            ("grpc.max_allowed_incoming_connections", most),
            ("grpc.max_concurrent_streams", 8),
            ("grpc.server_handshake_timeout_ms", int(limits.HANDSHAKE_S * 1e3)),
            ("grpc.max_connection_idle_ms", int(2 * limits.HANDSHAKE_S * 1e3)),
            ("grpc.http2.min_ping_interval_without_data_ms", int(PING_S * 1e3 / 2)),
        )
        handler: Any = grpc.stream_stream_rpc_method_handler(self._converse)
        service = grpc.method_handlers_generic_handler(contract.SERVICE, {contract.METHOD: handler})
        server = grpc.server(
            _DaemonThreads(), [service], options=options, maximum_concurrent_rpcs=most
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        secrets = self._keyring.secrets
        try:
            if secrets.cert is None:
                server.add_insecure_port(self._address.authority)
            else:
                credentials = grpc.dynamic_ssl_server_credentials(
                    _certificates(secrets), self._renewal, secrets.ca is not None
                )
                server.add_secure_port(self._address.authority, credentials)
        except RuntimeError:
            raise OSError("gRPC cannot serve there") from None
        self._served = secrets
        server.start()
        return server

    def _tell_health(self) -> None:
        if (serving := self._state.serving) != self._serving:
            self._serving, statuses = serving, health_pb2.HealthCheckResponse
            for service in ("", contract.SERVICE):
                self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

    def _renewal(self) -> Any:
        """New certificates, or None. gRPC asks before each handshake."""
        secrets = dataclasses.replace(self._keyring.secrets, ca=self._served.ca)
        if secrets == self._served:
            return None
        self._served = secrets
        return _certificates(secrets)

    def _converse(self, incoming: Iterator[bytes], context: _Context) -> Iterator[bytes]:
        connection = self._admit(context)
        try:
            context.send_initial_metadata((contract.READY,))
            self._state.attach(connection)
            Worker("grpc-read", lambda _: connection.take_in(incoming))
            yield from connection.outgoing()
        finally:
            self._remove(connection)

    def _admit(self, context: _Context) -> StreamConnection:
        address = "grpc://" + unquote(context.peer()).partition(":")[2]
        token = None
        if (tokens := self._keyring.secrets.tokens) is not None:
            token = _presented_token(context, tokens)
            if token is None:
                self._refuse(context, address, Reason.TOKEN, grpc.StatusCode.UNAUTHENTICATED)
        identity = token.name if token else _certified_name(context)
        with self._lock:
            if not limits.has_room(
                identity, [connection.peer.identity for connection in self._connections]
            ):
                self._refuse(context, address, Reason.FULL, grpc.StatusCode.RESOURCE_EXHAUSTED)
            self._calls += 1  # a proxy may put several streams on one connection
            peer = Peer(f"{address}#{self._calls}", identity)
            connection = StreamConnection(peer, protobuf.DRAFTER, self._state)
            connection.cancel = context.cancel
            self._connections[connection] = token
        if not context.add_callback(lambda: self._remove(connection)):
            connection.end()
        return connection

    def _refuse(
        self, context: _Context, address: str, reason: Reason, code: grpc.StatusCode
    ) -> NoReturn:
        self._state.report(Peer(address.rpartition(":")[0]), reason)
        context.abort(code, reason.value)

    def _remove(self, connection: StreamConnection) -> None:
        with self._lock:
            self._connections.pop(connection, None)
        self._state.detach(connection)
        connection.end()

    def _check_connections(self, stopping: threading.Event) -> None:
        while not stopping.wait(limits.TICK_S):
            self._tell_health()
            secrets = self._keyring.secrets
            with self._lock:
                connections = list(self._connections.items())
            for connection, token in connections:
                if token is not None and token not in (secrets.tokens or ()):
                    self._state.report(connection.peer, Reason.TOKEN)
                    self._remove(connection)
                    connection.cut()
            if secrets.ca != self._served.ca:
                self._restart(stopping)

    def _restart(self, stopping: threading.Event) -> None:
        """Ending the streams would not do: a connection outlives them, and is checked only once."""
        self._server.stop(None).wait(limits.HANDSHAKE_S)
        try:
            self._server = self._start()
        except OSError as error:
            logger.error("Cannot listen on %s again, and will retry: %s", self._address, error)
            stopping.wait(limits.HANDSHAKE_S)


def _certificates(secrets: Secrets) -> grpc.ServerCertificateConfiguration:
    assert secrets.key is not None
    assert secrets.cert is not None
    return grpc.ssl_server_certificate_configuration([(secrets.key, secrets.cert)], secrets.ca)


def _presented_token(context: _Context, tokens: tuple[Token, ...]) -> Token | None:
    header = next((v for k, v in context.invocation_metadata() if k == "authorization"), "")
    scheme, _, secret = str(header).encode(errors="replace").partition(b" ")
    matches = [token for token in tokens if hmac.compare_digest(token.secret, secret)]
    return matches[0] if matches and scheme.lower() == b"bearer" else None


def _certified_name(context: _Context) -> str:
    facts = context.auth_context()
    names = [*facts.get("x509_common_name", ()), *facts.get("x509_subject_alternative_name", ())]
    return next((name.decode(errors="replace") for name in names if name), "")

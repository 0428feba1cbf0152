"""The target's end. Every connection gets a channel of its own, with the current credentials."""

import dataclasses
import re
import socket
import ssl
import threading
import time
from typing import Any

import grpc

from sglang_spec.config.access import Secrets
from sglang_spec.config.address import Address
from sglang_spec.transport import limits
from sglang_spec.transport.discovery import ResolvedAddress
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.over_grpc import contract, protobuf
from sglang_spec.transport.over_grpc.stream import OPTIONS, StreamConnection
from sglang_spec.transport.probe import probe
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker

CONNECT_S = 2.0  # short, because the kernel's own retries soon fall seconds apart

# gRPC gives every failure to connect one code, so only its words tell them apart.
_AWAY = re.compile(r"refused|unreachable|no route|timed out|timeout|goaway|cancel", re.IGNORECASE)
_TLS_FAILURE = re.compile(r"ssl_error|certificate|peer name|verification", re.IGNORECASE)


def dial(
    keyring: Keyring, state: ConnectionState, endpoint: ResolvedAddress, stopping: threading.Event
) -> None:
    secrets = keyring.secrets
    metadata = tuple(
        ("authorization", f"Bearer {token.secret.decode()}") for token in secrets.tokens or ()
    )
    connection = StreamConnection(endpoint.peer, protobuf.TARGET, state)
    admitted = threading.Event()
    with _open_channel(endpoint, secrets) as channel:
        method: Any = channel.stream_stream(f"/{contract.SERVICE}/{contract.METHOD}")
        call = method(connection.outgoing(), metadata=metadata)
        connection.cancel = call.cancel

        def read(_: threading.Event) -> None:
            if contract.READY in (call.initial_metadata() or ()):
                admitted.set()
                state.attach(connection)
                connection.take_in(call)
                state.detach(connection)
            else:
                call.code()  # waits for the status, which a cancel would overwrite
                connection.end()

        reader = Worker("grpc-read", read)
        deadline = time.monotonic() + CONNECT_S + limits.HANDSHAKE_S
        while not connection.ended.wait(limits.TICK_S):
            late = not admitted.is_set() and time.monotonic() > deadline
            ca_changed = keyring.secrets.ca != secrets.ca
            if stopping.is_set() or late or ca_changed or call.done():
                break
        connection.cut()
        reader.close()
        if reason := _reason(call, admitted.is_set(), endpoint.address):
            state.report(endpoint.peer, reason)


def _open_channel(endpoint: ResolvedAddress, secrets: Secrets) -> grpc.Channel:
    address = endpoint.address
    target = f"{'ipv6' if ':' in address.host else 'ipv4'}:{address.authority}"
    options = (
        *OPTIONS,
        # The name that the certificate must bear, though we dial one of its addresses.
        ("grpc.default_authority", dataclasses.replace(address, host=endpoint.name).authority),
        ("grpc.use_local_subchannel_pool", 1),  # a shared one would impose its own backoff
        ("grpc.min_reconnect_backoff_ms", int(CONNECT_S * 1e3)),  # gRPC's name for this timeout
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
    )
    if secrets.ca is None:
        return grpc.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(secrets.ca, secrets.key, secrets.cert)
    name = ("grpc.ssl_target_name_override", endpoint.name)
    return grpc.secure_channel(target, credentials, (*options, name))


def _reason(call: grpc.Call, admitted: bool, address: Address) -> Reason | None:
    """Why a call ended, if that can be told."""
    details = call.details() or ""
    match call.code():
        case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
            return Reason.TOKEN
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Reason.OVERSIZED if admitted else Reason.FULL
        case grpc.StatusCode.UNIMPLEMENTED:
            return Reason.PROTOCOL
        case grpc.StatusCode.UNAVAILABLE if not admitted:
            if reason := probe(address):
                return reason
            if not _AWAY.search(details) and (_TLS_FAILURE.search(details) or _speaks_tls(address)):
                return Reason.TLS
    return None


def _speaks_tls(address: Address) -> bool:
    """A drafter that wants TLS or a certificate just hangs up, as does a proxy with no backend."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # nothing is sent
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((address.host, address.port), CONNECT_S) as connection:
            context.wrap_socket(connection).close()
    except OSError as error:
        return "ALERT" in (getattr(error, "reason", None) or "")
    return True

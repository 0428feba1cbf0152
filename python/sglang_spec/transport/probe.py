"""Finds out why a dial failed, since neither libzmq nor gRPC says what answered."""

import contextlib
import socket

from sglang_spec.config.address import Address
from sglang_spec.transport.limits import Reason

PROBE_S = 1.0  # short, because the next dial waits for it

_REQUEST = b"OPTIONS / HTTP/1.0\r\n\r\n"  # the one method for which SGLang wants no key
_ZMTP_SIGNATURE = b"\xff"


def probe(address: Address) -> Reason | None:
    """None if what is there could be a drafter of this scheme, or a proxy for one."""
    try:
        connection = socket.create_connection((address.host, address.port), PROBE_S)
    except ConnectionRefusedError:
        return Reason.CONNECTION_REFUSED
    except OSError:
        return Reason.UNREACHABLE
    answer = b""
    with connection, contextlib.suppress(OSError):
        connection.sendall(_REQUEST)
        answer = connection.recv(16)
    if answer.startswith(b"HTTP/"):
        return Reason.HTTP_PORT
    if answer and answer.startswith(_ZMTP_SIGNATURE) != (address.scheme == "zmq"):
        return Reason.PROTOCOL
    return None

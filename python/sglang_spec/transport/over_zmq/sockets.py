"""Socket settings and chores that both ends share."""

import itertools

import zmq
from zmq.utils.monitor import recv_monitor_message

from sglang_spec.config.address import Address
from sglang_spec.protocol.messages import MAX_MESSAGE_BYTES
from sglang_spec.transport import limits

# Statuses of ZAP (RFC 27), which reach the client's monitor.
ZAP_OK, ZAP_DENIED, ZAP_FULL = 200, 400, 500

_CURVE_OVERHEAD_BYTES = 33
_MONITORS = itertools.count()


def open_socket(context: "zmq.Context[zmq.Socket[bytes]]", kind: int) -> "zmq.Socket[bytes]":
    socket = context.socket(kind)
    socket.linger = 0
    return socket


def configure(socket: "zmq.Socket[bytes]", address: Address) -> None:
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = MAX_MESSAGE_BYTES + _CURVE_OVERHEAD_BYTES
    socket.sndhwm = socket.rcvhwm = limits.QUEUE_MESSAGES
    socket.handshake_ivl = int(limits.HANDSHAKE_S * 1e3)
    # TCP finds dead hosts. ZMTP's heartbeats would take a busy peer with a full queue for dead.
    socket.tcp_maxrt = int(limits.UNACKNOWLEDGED_S * 1e3)
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 2


def open_monitor(socket: "zmq.Socket[bytes]", events: int) -> "zmq.Socket[bytes]":
    address = f"inproc://monitor-{next(_MONITORS)}"
    socket.monitor(address, events)
    monitor = open_socket(socket.context, zmq.PAIR)
    monitor.rcvhwm = 0  # libzmq's I/O thread would block on a full monitor
    monitor.connect(address)
    return monitor


def next_event(monitor: "zmq.Socket[bytes]") -> tuple[int, int] | None:
    """An event and its value."""
    try:
        event = recv_monitor_message(monitor, zmq.NOBLOCK)
    except zmq.Again:
        return None
    return int(event["event"]), int(event["value"])


def handshake_fault(error: int) -> limits.Reason:
    """The mechanisms differ if only one side has a token."""
    mismatch = error == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
    return limits.Reason.TOKEN if mismatch else limits.Reason.PROTOCOL

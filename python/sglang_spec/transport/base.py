"""What the two roles need from a network."""

import dataclasses
from typing import Generic, Protocol, TypeVar

import zmq

In = TypeVar("In")
Out_contra = TypeVar("Out_contra", contravariant=True)


@dataclasses.dataclass(frozen=True)
class Peer:
    """The other end of a connection."""

    # On a target, the drafter's URL with its resolved address. On a drafter, one connection.
    address: str
    # On a drafter, the name of the target's credential; empty if none is required.
    identity: str = ""


@dataclasses.dataclass(frozen=True)
class Found:
    """Targets only: a drafter's address, or a name that has none. It may not be reachable."""

    peer: Peer


@dataclasses.dataclass(frozen=True)
class Received(Generic[In]):
    peer: Peer
    message: In


@dataclasses.dataclass(frozen=True)
class Fault:
    """The peer sent something unusable, was turned away, or cannot be reached. See `Reason`."""

    peer: Peer
    reason: str


@dataclasses.dataclass(frozen=True)
class Disconnected:
    """The connection broke. A target's transport keeps trying to make it again."""

    peer: Peer


@dataclasses.dataclass(frozen=True)
class Gone:
    """Targets only: the address is no longer behind any configured name."""

    peer: Peer


Event = Found | Received[In] | Fault | Disconnected | Gone


class Transport(Protocol[In, Out_contra]):
    """A server's connections. Used from one thread; no peer can make a call block or raise."""

    def send(self, peer: Peer, message: Out_contra) -> None:
        """Drops the message if the peer is away, its queue is full, or it cannot be encoded."""

    def receive(self, timeout_s: float = 0.0) -> list[Event[In]]:
        """A bounded number of events, after waiting at most `timeout_s` for the first."""

    def is_readable(self) -> bool:
        """Whether `receive` may have something. It is much quicker."""

    def wakers(self) -> list[zmq.Socket[bytes] | int]:
        """What a `zmq.Poller` must watch to wake when `receive` has something. It may change."""

    def set_serving(self, serving: bool) -> None:
        """On a drafter, what health checks are told. Connections stay as they are."""

    def close(self) -> None: ...

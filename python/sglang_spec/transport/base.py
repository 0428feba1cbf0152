"""What the two roles hear from a network."""

import dataclasses
from typing import Generic, TypeVar

In = TypeVar("In")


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

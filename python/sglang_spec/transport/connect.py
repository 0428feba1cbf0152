"""Opens a server's transport. gRPC is imported only for a grpc:// address."""

import dataclasses
import errno
import functools
import os
import socket
from collections.abc import Sequence

from sglang_spec.config.access import Access
from sglang_spec.config.address import Address
from sglang_spec.config.declare import ConfigError
from sglang_spec.protocol.messages import ToDrafter, ToTarget
from sglang_spec.transport.discovery import Dial, Discovery, Resolver, resolve
from sglang_spec.transport.hub import Hub
from sglang_spec.transport.over_zmq.listener import ZmqListener


def listen(addresses: Sequence[Address], access: Access) -> Hub[ToDrafter, ToTarget]:
    """A drafter's transport. Raises ConfigError if an address or a credential is unusable."""
    hub: Hub[ToDrafter, ToTarget] = Hub("draft", addresses, access)
    for address in addresses:
        try:
            _listen_at(address, hub)
        except (OSError, UnicodeError) as error:
            hub.close()
            raise ConfigError(f"Cannot listen on {address}: {_advice(error)}.") from None
    return hub


def connect(
    addresses: Sequence[Address], access: Access, *, resolver: Resolver = resolve
) -> "DiallingHub":
    """A target's transport. It returns at once, and connects whenever a drafter is there."""
    return DiallingHub(addresses, access, resolver)


class DiallingHub(Hub[ToTarget, ToDrafter]):
    def __init__(self, addresses: Sequence[Address], access: Access, resolver: Resolver) -> None:
        super().__init__("target", addresses, access)
        discovery = Discovery(self._dial_for, self.state, resolver)
        self.resources.callback(discovery.close)
        self.follow = discovery.follow
        self.follow(addresses)

    def _dial_for(self, scheme: str) -> Dial:
        if scheme == "zmq":
            from sglang_spec.transport.over_zmq.dialer import dial
        else:
            from sglang_spec.transport.over_grpc.dialer import dial
        return functools.partial(dial, self.keyring, self.state)


def _listen_at(address: Address, hub: Hub[ToDrafter, ToTarget]) -> None:
    host = "0.0.0.0" if address.host == "*" else resolve(address.host)[0]
    address = dataclasses.replace(address, host=host)
    if address.scheme == "zmq":
        hub.resources.callback(ZmqListener(address, hub.keyring, hub.state).close)
    else:
        from sglang_spec.transport.over_grpc.listener import GrpcListener

        hub.resources.callback(GrpcListener(address, hub.keyring, hub.state).close)


def _advice(error: OSError | UnicodeError) -> str:
    unknown_host = isinstance(error, socket.gaierror | UnicodeError)
    code = getattr(error, "errno", None)
    if unknown_host or code in (errno.EADDRNOTAVAIL, errno.ENODEV):
        return "this machine has no such address; give --spectre-listen one that it has"
    if code == errno.EADDRINUSE:
        return "the port is taken; stop what holds it, or give --spectre-listen another"
    return f"{os.strerror(code) if code else error}; give --spectre-listen another address"

"""Opens a server's transport. gRPC is imported only for a grpc:// address."""

import contextlib
import dataclasses
import errno
import functools
import os
import socket
from collections.abc import Sequence

from sglang_spec.config.access import Access, Secrets
from sglang_spec.config.address import Address
from sglang_spec.config.declare import ConfigError, Role
from sglang_spec.protocol.messages import ToDrafter, ToTarget
from sglang_spec.transport.base import Transport
from sglang_spec.transport.discovery import Dial, Discovery, Resolver, resolve
from sglang_spec.transport.hub import Hub
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.over_zmq.dialer import ZmqDialer
from sglang_spec.transport.over_zmq.listener import ZmqListener
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker


def listen(addresses: Sequence[Address], access: Access) -> Transport[ToDrafter, ToTarget]:
    """A drafter's transport. Raises ConfigError if an address or a credential is unusable."""
    resources = contextlib.ExitStack()
    keyring = _open_keyring(access, "draft", addresses, resources)
    state = ConnectionState()
    hub: Hub[ToDrafter, ToTarget] = Hub(state, resources, dials=False)
    for address in addresses:
        try:
            _listen_at(address, keyring, state, resources)
        except (OSError, UnicodeError) as error:
            hub.close()
            raise ConfigError(f"Cannot listen on {address}: {_advice(error)}.") from None
    return hub


def connect(
    addresses: Sequence[Address], access: Access, *, resolver: Resolver = resolve
) -> "DiallingHub":
    """A target's transport. It returns at once, and connects whenever a drafter is there."""
    resources = contextlib.ExitStack()
    keyring = _open_keyring(access, "target", addresses, resources)
    state = ConnectionState()
    dial_for = functools.cache(lambda scheme: _dial(scheme, keyring, state))
    hub = DiallingHub(state, resources, Discovery(dial_for, state, resolver))
    hub.follow(addresses)
    return hub


class DiallingHub(Hub[ToTarget, ToDrafter]):
    def __init__(
        self, state: ConnectionState, resources: contextlib.ExitStack, discovery: Discovery
    ) -> None:
        super().__init__(state, resources, dials=True)
        resources.callback(discovery.close)
        self.follow = discovery.follow


def _open_keyring(
    access: Access, role: Role, addresses: Sequence[Address], resources: contextlib.ExitStack
) -> Keyring:
    access.validate(role, addresses)
    keyring = Keyring(access, role)
    if keyring.secrets != Secrets():
        resources.callback(Worker("keyring", keyring.watch).close)
    return keyring


def _listen_at(
    address: Address, keyring: Keyring, state: ConnectionState, resources: contextlib.ExitStack
) -> None:
    host = "0.0.0.0" if address.host == "*" else resolve(address.host)[0]
    address = dataclasses.replace(address, host=host)
    if address.scheme == "zmq":
        resources.callback(ZmqListener(address, keyring, state).close)
    else:
        from sglang_spec.transport.over_grpc.listener import GrpcListener

        resources.callback(GrpcListener(address, keyring, state).close)


def _dial(scheme: str, keyring: Keyring, state: ConnectionState) -> Dial:
    if scheme == "zmq":
        return ZmqDialer(keyring, state)
    from sglang_spec.transport.over_grpc.dialer import GrpcDialer

    return GrpcDialer(keyring, state)


def _advice(error: OSError | UnicodeError) -> str:
    unknown_host = isinstance(error, socket.gaierror | UnicodeError)
    code = getattr(error, "errno", None)
    if unknown_host or code in (errno.EADDRNOTAVAIL, errno.ENODEV):
        return "this machine has no such address; give --spectre-listen one that it has"
    if code == errno.EADDRINUSE:
        return "the port is taken; stop what holds it, or give --spectre-listen another"
    return f"{os.strerror(code) if code else error}; give --spectre-listen another address"

"""Keeps one dialling thread for each address behind the configured names."""

import dataclasses
import functools
import ipaddress
import logging
import math
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence

from sglang_spec.config.address import Address
from sglang_spec.transport.base import Peer
from sglang_spec.transport.limits import MAX_CONNECTIONS, Reason
from sglang_spec.transport.state import ConnectionState
from sglang_spec.transport.worker import Worker

logger = logging.getLogger(__name__)

RESOLVE_S = 2.0
# How long a name's last answer outlives failed lookups. Its addresses may pass to other hosts.
STALE_S = {Reason.UNKNOWN_NAME: 10.0, Reason.DNS_FAILURE: 300.0}
FIRST_BACKOFF_S = 0.05
LONGEST_BACKOFF_S = 1.0

_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)

Resolver = Callable[[str], Sequence[str]]


@dataclasses.dataclass(frozen=True)
class ResolvedAddress:
    address: Address  # whose host is an IP address
    name: str  # the configured host, which a certificate must match

    @property
    def peer(self) -> Peer:
        return Peer(str(self.address))


# Makes one connection, and returns when that fails or ends, or when the event is set.
Dial = Callable[[ResolvedAddress, threading.Event], None]


def resolve(host: str) -> list[str]:
    """A name's IPv4 addresses, or else its IPv6 ones: with both, a host would count twice."""
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = [answer for answer in answers if answer[0] == socket.AF_INET]
    return [str(answer[4][0]) for answer in ipv4 or answers]


def redial(dial: Dial, endpoint: ResolvedAddress, stopping: threading.Event) -> None:
    backoff_s = FIRST_BACKOFF_S
    while not stopping.is_set():
        started = time.monotonic()
        try:
            dial(endpoint, stopping)
        except Exception:  # out of descriptors, say: that passes, and a dead thread would not
            logger.exception("Could not dial %s.", endpoint.address)
        if time.monotonic() - started > 2 * LONGEST_BACKOFF_S:
            backoff_s = FIRST_BACKOFF_S
        stopping.wait(backoff_s * random.uniform(0.5, 1))
        backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)


class Discovery:
    def __init__(
        self, dial_for: Callable[[str], Dial], state: ConnectionState, resolver: Resolver
    ) -> None:
        """`dial_for` takes a scheme."""
        self._dial_for = dial_for
        self._state = state
        self._resolver = resolver
        self._lock = threading.Lock()
        self._closed = False
        # None until the first lookup ends.
        self._answers: dict[Address, list[str] | None] = {}
        self._dialers: dict[ResolvedAddress, Worker] = {}
        self._watchers: dict[Address, Worker] = {}

    def follow(self, addresses: Sequence[Address]) -> None:
        """The whole new list. The connections to those that were in the old one stay."""
        with self._lock:
            for name in self._watchers.keys() - set(addresses):
                self._watchers.pop(name).stop()
            self._answers = {
                address: [address.host] if _is_ip(address.host) else self._answers.get(address)
                for address in addresses
            }
            self._update()
            for name in set(addresses) - self._watchers.keys():
                if not _is_ip(name.host):  # a thread each, so that a slow lookup holds up no other
                    self._watchers[name] = Worker("dns", functools.partial(self._watch, name))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in (*self._watchers.values(), *self._dialers.values()):
            worker.stop()
        for dialer in self._dialers.values():
            dialer.close()

    def _watch(self, address: Address, stopping: threading.Event) -> None:
        failure, answered_at = None, -math.inf
        while not stopping.is_set():
            try:
                hosts = self._resolver(address.host)
            except (OSError, UnicodeError) as error:
                previous, failure = failure, _failure(error)
                if failure != previous:
                    logger.warning("Cannot resolve %s, and will keep trying: %s", address, error)
                if time.monotonic() - answered_at >= STALE_S[failure]:
                    answered_at = -math.inf
                    self._record(address, [])
                    self._state.report(Peer(str(address)), failure)
            else:
                failure, answered_at = None, time.monotonic()
                self._record(address, sorted(set(hosts))[:MAX_CONNECTIONS])
            stopping.wait(RESOLVE_S * random.uniform(0.75, 1))

    def _record(self, address: Address, hosts: list[str]) -> None:
        with self._lock:
            # A lookup may end after its name has been taken off the list.
            if not self._closed and hosts != self._answers.get(address, hosts):
                self._answers[address] = hosts
                self._update()

    def _update(self) -> None:
        wanted = self._endpoints()
        # A name with no address stands for itself, so that its fault has a peer.
        names = [Peer(str(name)) for name, hosts in self._answers.items() if hosts == []]
        self._state.set_known([*(endpoint.peer for endpoint in wanted), *names])
        for endpoint in self._dialers.keys() - wanted:
            self._dialers.pop(endpoint).stop()
        for endpoint in wanted - self._dialers.keys():
            run = functools.partial(redial, self._dial_for(endpoint.address.scheme), endpoint)
            self._dialers[endpoint] = Worker("dial", run)

    def _endpoints(self) -> list[ResolvedAddress]:
        """Each address once, even if several names lead to it."""
        endpoints: dict[Address, ResolvedAddress] = {}
        for name, hosts in self._answers.items():
            for host in hosts or ():
                address = dataclasses.replace(name, host=host)
                endpoints.setdefault(address, ResolvedAddress(address, name.host))
        return list(endpoints.values())


def _failure(error: OSError | UnicodeError) -> Reason:
    """Whether the resolver said that there is no such name, or could not say."""
    unknown = isinstance(error, UnicodeError) or error.errno in _NO_SUCH_NAME
    return Reason.UNKNOWN_NAME if unknown else Reason.DNS_FAILURE


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

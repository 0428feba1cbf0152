"""Real transports on loopback, both driven from the test's thread as a scheduler would."""

import contextlib
import queue
import socket
import subprocess
import time

import grpc
import pytest
import zmq

from sglang_spec.config.access import Access
from sglang_spec.config.address import SCHEMES, Address
from sglang_spec.protocol.compiled import compile_all
from sglang_spec.protocol.messages import Hello, Welcome
from sglang_spec.transport import codec, discovery, keyring, limits
from sglang_spec.transport.base import Fault, Found, Received
from sglang_spec.transport.connect import connect, listen
from sglang_spec.transport.over_grpc import contract, protobuf

DEADLINE_S = 20.0
CURVES = ("P-256", "P-384", "P-521", "secp256k1")
KEYS = {curve: f"ec -pkeyopt ec_paramgen_curve:{curve}" for curve in CURVES}
KEYS["explicit"] = f"{KEYS['P-256']} -pkeyopt ec_param_enc:explicit"


@pytest.fixture(scope="module", autouse=True)
def _compiled():
    """As at a server's launch, so that no message waits for the compiler."""
    compile_all()


class End:
    """A transport, and every event that it has given."""

    def __init__(self, transport, address):
        self.transport, self.address, self.events = transport, address, []
        self.send, self.close = transport.send, transport.close

    def peers(self, kind):
        return [event.peer for event in self.events if isinstance(event, kind)]

    @property
    def messages(self):
        return [event.message for event in self.events if isinstance(event, Received)]

    @property
    def reasons(self):
        return {event.reason for event in self.events if isinstance(event, Fault)}


class Network:
    def __init__(self, scheme, resources):
        self.scheme, self.resources, self.ends, self.sessions = scheme, resources, [], 0

    def address(self, scheme=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return Address(scheme or self.scheme, *probe.getsockname())

    def drafter(self, *addresses, **access):
        addresses = addresses or [self.address()]
        return self._keep(listen(addresses, Access(**access)), addresses[0])

    def target(self, *addresses, resolver=discovery.resolve, **access):
        return self._keep(connect(addresses, Access(**access), resolver=resolver), addresses[0])

    def pair(self):
        """A drafter, a target, and what each calls the other."""
        drafter = self.drafter()
        target = self.target(drafter.address)
        return drafter, target, *self.greet(drafter, target)

    def until(self, condition, meanwhile=lambda: None, ends=None):
        deadline = time.monotonic() + DEADLINE_S
        while not condition():
            assert time.monotonic() < deadline, [end.events[-4:] for end in self.ends]
            meanwhile()
            for end in self.ends if ends is None else ends:
                end.events += end.transport.receive()
            time.sleep(0.002)

    def hail(self, target):
        for peer in target.peers(Found):
            target.send(peer, Hello(self.sessions, [1], "target", []))

    def greet(self, drafter, target):
        """Repeats a Hello until it is answered. Gives the target's peer, then the drafter's."""
        self.sessions += 1

        def heard(end):
            received = [event for event in end.events if isinstance(event, Received)]
            return [event.peer for event in received if event.message.session == self.sessions]

        def converse():
            self.hail(target)
            for peer in set(heard(drafter)):
                drafter.send(peer, Welcome(self.sessions, 1, "drafter", 0))

        self.until(lambda: heard(target), converse)
        return heard(drafter)[-1], heard(target)[-1]

    def refused(self, target, reason):
        self.until(lambda: reason in target.reasons, lambda: self.hail(target))
        return target.reasons

    def raw_target(self, address):
        """A client made of nothing but the library: its `send` of bytes, and its encoder."""
        if address.scheme == "zmq":
            dealer = self.zmq_socket(zmq.DEALER)
            dealer.connect(f"tcp://{address.authority}")
            return dealer.send, codec.encode
        outbox = queue.SimpleQueue()
        channel = self.resources.enter_context(grpc.insecure_channel(address.authority))
        method = channel.stream_stream(f"/{contract.SERVICE}/{contract.METHOD}")
        self.resources.callback(method(iter(outbox.get, None)).cancel)
        self.resources.callback(outbox.put, None)
        return outbox.put, protobuf.TARGET.encode

    def zmq_socket(self, kind):
        made = self.resources.enter_context(zmq.Context.instance().socket(kind))
        made.linger = made.sndhwm = 0
        return made

    def _keep(self, transport, address):
        self.resources.callback(transport.close)
        self.ends.append(End(transport, address))
        return self.ends[-1]


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture
def net(scheme, monkeypatch):
    monkeypatch.setattr(limits, "TICK_S", 0.02)
    monkeypatch.setattr(keyring, "RELOAD_S", 0.02)
    monkeypatch.setattr(discovery, "RESOLVE_S", 0.02)
    monkeypatch.setattr(discovery, "LONGEST_BACKOFF_S", 0.1)
    with contextlib.ExitStack() as resources:
        yield Network(scheme, resources)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """`pki(name, signer)` gives the TLS options of a party that trusts its own signer."""
    folder = tmp_path_factory.mktemp("pki")

    def make(name, kind, *extra):
        cert, key = folder / f"{name}.crt", folder / f"{name}.key"
        if not cert.exists():
            command = f"openssl req -x509 -nodes -newkey {KEYS.get(kind, kind)}"
            files = ["-out", cert, "-keyout", key]
            subprocess.run([*command.split(), *files, *extra], check=True, capture_output=True)
        return str(cert), str(key)

    def issue(name, signer="ca", *, key="P-256", ca_key="P-256", digest="sha256"):
        ca, signing_key = make(f"{signer}-{ca_key}", ca_key, "-subj", f"/CN={signer}")
        subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
        leaf = ["-addext", "basicConstraints=CA:FALSE", "-CA", ca, "-CAkey", signing_key]
        leaf += [f"-{digest}"] if digest != "sha256" else []
        files = make(f"{name}-{signer}-{key}-{ca_key}-{digest}", key, *subject, *leaf)
        return {"tls_cert": files[0], "tls_key": files[1], "tls_ca": ca}

    return issue

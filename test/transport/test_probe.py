import contextlib
import dataclasses
import socket
import threading

import pytest
import uvicorn

from sglang_spec.transport import probe
from sglang_spec.transport.advice import advice
from sglang_spec.transport.limits import Reason


@pytest.fixture
def http_port(net, monkeypatch):
    """The address of SGLang's own kind of HTTP server, which waits for ZMTP's greeting to end."""
    monkeypatch.setattr("sglang_spec.transport.limits.HANDSHAKE_S", 0.2)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 404})
        await send({"type": "http.response.body"})

    address = net.address()
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server((address.host, address.port)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        yield address
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("protected", [False, True])
def test_an_http_port_is_named(net, http_port, pki, tmp_path, protected):
    (tmp_path / "token").write_text("a" * 32)
    access = {"token_file": str(tmp_path / "token")} if protected else {}
    access |= pki("chat") if protected and net.scheme == "grpc" else {}
    assert net.refused(net.target(http_port, **access), "http_port") == {"http_port"}


def test_an_http_server_that_answers_a_greeting_is_named(net):
    address = net.address()
    server = net.resources.enter_context(socket.create_server((address.host, address.port)))
    server.settimeout(0.01)

    def answer():
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n" + b"a: b\r\n" * 30 + b"\r\n")

    target = net.target(address)
    net.until(lambda: "http_port" in target.reasons, answer)


def test_a_drafter_of_the_other_scheme_is_named(net):
    drafter = net.drafter(net.address("grpc" if net.scheme == "zmq" else "zmq"))
    target = net.target(dataclasses.replace(drafter.address, scheme=net.scheme))
    assert net.refused(target, "protocol") == {"protocol"}


def test_a_drafter_takes_no_offence_at_a_probe(net):
    drafter = net.drafter()
    assert probe.probe(drafter.address) is None
    net.greet(drafter, net.target(drafter.address))
    assert not drafter.reasons


def test_a_host_that_does_not_answer_is_unreachable(net):
    address = net.address()
    # Linux drops a connection's first packet while the listener's queue is full.
    with (
        socket.create_server((address.host, address.port), backlog=0),
        socket.create_connection((address.host, address.port)),
    ):
        assert net.refused(net.target(address), "unreachable") == {"unreachable"}


def test_every_reason_has_advice():
    assert advice("no answer yet") not in map(advice, [*Reason, "tokenizer: gpt2 differs"])

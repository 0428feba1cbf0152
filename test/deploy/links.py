"""Joins two prepared containers with the real transport, on loopback."""

import contextlib
import dataclasses
import time

from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.protocol.messages import Hello
from sglang_spec.transport.base import Fault, Found, Received
from sglang_spec.transport.connect import connect, listen


def private_keys(folder):
    return [f for f in folder.rglob("*") if f.is_file() and b"PRIVATE KEY" in f.read_bytes()]


def introduce(target, drafter):
    """The name that the drafter knows the target by, or `refused: <reason>`."""
    dialling, listening, port = target.options(), drafter.options(), free_port()
    (served,) = listening.listen
    # The host name stays, because a certificate must match it.
    address = next(
        a for a in dialling.drafters if (a.scheme, a.port) == (served.scheme, served.port)
    )
    with contextlib.ExitStack() as stack:
        server = listen([dataclasses.replace(served, host=HOST, port=port)], listening.access)
        stack.callback(server.close)
        client = connect(
            [dataclasses.replace(address, port=port)], dialling.access, resolver=lambda _: [HOST]
        )
        stack.callback(client.close)
        peers, deadline = [], time.monotonic() + 60
        while time.monotonic() < deadline:
            for event in client.receive(0.01):
                if isinstance(event, Fault):
                    return f"refused: {event.reason}"
                if isinstance(event, Found):
                    peers.append(event.peer)
            for peer in peers:
                client.send(peer, Hello(1, [1], "target", []))
            for event in server.receive(0.01):
                if isinstance(event, Received):
                    return event.peer.identity
    raise AssertionError("the drafter neither heard nor refused the target")

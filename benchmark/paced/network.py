"""A scripted target's end of the real transport."""

import time

from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.protocol.messages import VERSION, Hello
from sglang_spec.transport.base import Disconnected, Found, Peer, Received
from sglang_spec.transport.connect import connect

_MAX_VOCABULARY = 2**20


class Network:
    """One drafter, and what a `Planner` needs to reach it."""

    def __init__(self, link: str, fingerprint: list[int], number: int, requests: int) -> None:
        self.name, self.now = f"scripted-{number}", time.monotonic
        hello = Hello(0, [VERSION], self.name, fingerprint)
        self.drafters = Drafters(
            RequestTable(requests, _MAX_VOCABULARY), hello, (), Stats(), number
        )
        self._transport = connect(parse_addresses(link), Access())
        self.close = self._transport.close

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        for event in self._transport.receive(timeout_s):
            match event:
                case Found():
                    self.drafters.add(event.peer.address)
                case Received():
                    address = event.peer.address
                    self.drafters.receive(address, event.message, self.now(), promptly=promptly)
                case Disconnected():
                    self.drafters.reset(event.peer.address, "disconnected")

    def send(self, next_step_s: float | None = None, due_s: float = 0.0) -> None:
        for address, message in self.drafters.outgoing(self.now(), next_step_s, due_s):
            self._transport.send(Peer(address), message)

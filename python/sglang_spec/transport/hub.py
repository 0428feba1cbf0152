"""The one `Transport`: any mix of links, read fairly and within limits on the caller's thread."""

import collections
import contextlib
import gc
import logging
import time
from collections.abc import Container
from typing import Generic, TypeVar

import zmq

from sglang_spec.protocol.messages import MAX_MESSAGE_BYTES
from sglang_spec.transport import limits
from sglang_spec.transport.base import Disconnected, Event, Fault, Found, Gone, Peer, Received
from sglang_spec.transport.codec import MalformedError
from sglang_spec.transport.limits import Reason
from sglang_spec.transport.link import Link, Source
from sglang_spec.transport.switchboard import Switchboard

logger = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")

_NAP_S = 1e-4
_LONGEST_POLL_S = 60.0
_MAX_IDENTITIES = 4096


class Hub(Generic[In, Out]):
    def __init__(self, board: Switchboard, resources: contextlib.ExitStack, dials: bool) -> None:
        """Closing `resources` stops the threads that feed `board`."""
        self._board = board
        self._resources = resources
        self._dials = dials
        self._known: list[Peer] = []
        self._links: dict[Peer, Link] = {}
        self._allowances: dict[str, limits.Allowance] = {}  # by identity, so they outlive links
        self._sources: collections.deque[Source] = collections.deque()
        self._poller = self._make_poller()
        self._closed = False
        self._encoding_failed = False

    def send(self, peer: Peer, message: Out) -> None:
        if (link := self._links.get(peer)) is None:
            return
        try:
            data = link.codec.encode(message)
        except Exception as error:  # each encoder has errors of its own
            if not self._encoding_failed:
                # The error's text may quote a prompt's tokens.
                kinds = type(message).__name__, type(error).__name__
                logger.error("Dropping messages that cannot be encoded. First: %s, %s.", *kinds)
            self._encoding_failed = True
            return
        if len(data) > MAX_MESSAGE_BYTES:
            logger.warning("Dropped a message of %d bytes for %s.", len(data), peer.address)
        else:
            link.send(data)

    def receive(self, timeout_s: float = 0.0) -> list[Event[In]]:
        events: list[Event[In]] = []
        deadline = time.monotonic() + timeout_s
        wait_s = max(timeout_s, 0.0)
        while not self._closed:
            if ready := self._poll(wait_s):
                if self._board.bell in ready:
                    self._board.hush()
                self._catch_up(events)
                self._read(ready, events)
            wait_s = deadline - time.monotonic()
            if events or wait_s <= 0:
                break
        return events

    def wakers(self) -> "list[zmq.Socket[bytes] | int]":
        sockets = (source.socket for source in self._sources if source.socket is not None)
        return [self._board.bell, *sockets]

    def set_serving(self, serving: bool) -> None:
        self._board.serving = serving

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._resources.close()
            self._catch_up([])
            self._board.close()

    def _make_poller(self) -> zmq.Poller:
        poller = zmq.Poller()
        for waker in self.wakers():
            poller.register(waker, zmq.POLLIN)
        return poller

    def _poll(self, wait_s: float) -> Container[object]:
        ready = dict(self._poller.poll(int(min(wait_s, _LONGEST_POLL_S) * 1e3)))
        if not ready and 0 < wait_s < 1e-3:
            # zmq waits only whole milliseconds, and a GPU's round is but a few.
            time.sleep(min(wait_s, _NAP_S))
        return ready

    def _catch_up(self, events: list[Event[In]]) -> None:
        """Turns what has changed on the switchboard into events."""
        if (state := self._board.take()) is None:
            return
        known, was_known = set(state.known), set(self._known)
        links = {part.peer: part for part in state.parts if isinstance(part, Link)}
        if self._dials:
            links = {peer: link for peer, link in links.items() if peer in known}
        events += [Found(peer) for peer in state.known if peer not in was_known]
        events += [fault for fault in state.faults if fault.peer in known or not self._dials]
        events += [Disconnected(p) for p, link in self._links.items() if links.get(p) is not link]
        events += [Gone(peer) for peer in self._known if peer not in known]
        self._known, self._links = state.known, links

        sources = [part for part in state.parts if isinstance(part, Source)]
        for source in set(self._sources).difference(sources):
            source.release()
        self._sources = collections.deque(sources)
        self._poller = self._make_poller()

    def _read(self, ready: Container[object], events: list[Event[In]]) -> None:
        """Takes one message from each source in turn, so that a flood delays only its sender."""
        self._sources.rotate()
        turns = collections.deque(s for s in self._sources if s.socket is None or s.socket in ready)
        budget, stop_at = limits.RECEIVE_MESSAGES, time.monotonic() + limits.RECEIVE_S
        over_rate: set[Peer] = set()
        while turns:
            source = turns.popleft()
            if source not in self._sources or (item := source.read()) is None:
                continue
            turns.append(source)
            link, data = item
            now = time.monotonic()
            if link is not None and self._is_live(link, events):
                if self._allowance(link).admit(now):
                    events.append(self._decode(link, data))
                elif link.peer not in over_rate:
                    over_rate.add(link.peer)
                    events.append(Fault(link.peer, Reason.RATE.value))
            budget -= 1
            if budget == 0 or now > stop_at:
                self._board.ring()
                return

    def _allowance(self, link: Link) -> limits.Allowance:
        if not link.peer.identity:
            return link.allowance
        if len(self._allowances) > _MAX_IDENTITIES:
            self._allowances.clear()
        return self._allowances.setdefault(link.peer.identity, link.allowance)

    def _is_live(self, link: Link, events: list[Event[In]]) -> bool:
        self._catch_up(events)
        return self._links.get(link.peer) is link

    def _decode(self, link: Link, data: bytes) -> Event[In]:
        # Hundreds of fresh lists would set off collections that can free none of them.
        collecting = gc.isenabled()
        gc.disable()
        started = time.thread_time()
        try:
            return Received(link.peer, link.codec.decode(data))
        except MalformedError:
            # The stream may have lost its framing, and only a new connection mends that.
            link.cut()
            self._board.detach(link)
            return Fault(link.peer, Reason.MALFORMED.value)
        finally:
            self._allowance(link).charge(time.thread_time() - started)
            if collecting:
                gc.enable()

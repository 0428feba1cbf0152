"""Carries the sessions' messages over the transport, and reports on their targets."""

import collections
from typing import Any

from sglang_spec.config.options import Options
from sglang_spec.protocol.messages import Refusal, ToDrafter, TreeUpdate
from sglang_spec.protocol.sessions import DraftSessions
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.transport.base import Event, Fault, Peer, Received
from sglang_spec.transport.connect import listen


def is_only_asks(event: Event[ToDrafter]) -> bool:
    """Then taking it in does not depend on what the drafter has room for."""
    message = event.message if isinstance(event, Received) else None
    return isinstance(message, TreeUpdate) and bool(message.asks) and not message.opens


class TargetNetwork:
    def __init__(
        self, options: Options, sessions: DraftSessions[Peer], ranks: Ranks, telemetry: Telemetry
    ) -> None:
        self._sessions, self._ranks, self._telemetry = sessions, ranks, telemetry
        self._transport = listen(options.listen if ranks.is_leader else (), options.access)
        self.wakers = self._transport.wakers
        self._turned_away: collections.Counter[str] = collections.Counter()

    def has_mail(self) -> bool:
        return self._ranks.share(self._transport.is_readable())

    def poll(self) -> list[Event[ToDrafter]]:
        return self._ranks.share(self._transport.receive())

    def deliver(self, events: list[Event[ToDrafter]], now: float) -> None:
        for event in events:
            if isinstance(event, Received):
                self._sessions.receive(event.peer, event.message, now, event.peer.identity)
            elif isinstance(event, Fault):
                self._telemetry.stats.count("peer_faults")
                self._turned_away[event.reason] += 1
                self._telemetry.mention(f"a target's fault, {event.reason}", "turned away")
            else:
                self.count_rows()
                self._sessions.end(event.peer)

    def send(self, now: float) -> None:
        self._transport.set_serving(self._sessions.capacity.requests > 0)
        for peer, message in self._sessions.outgoing(now):
            if isinstance(message, Refusal) and message.reason not in ("session", "describe"):
                self._turned_away[message.reason] += 1
                self._telemetry.mention(f"refused a target ({message.reason})", message.detail)
            self._transport.send(peer, message)

    def count_rows(self) -> None:
        """By the credential's name where there is one, because a target cannot choose that."""
        drafted = self._sessions.rows_drafted
        for session in self._sessions.sessions.values():
            if rows := int(drafted[session.account]):
                label = self._telemetry.peer_label(session.identity or session.model[-64:])
                self._telemetry.stats.count("drafted_rows", label, by=rows)
            drafted[session.account] = 0
        drafted[:] = 0

    def status(self) -> dict[str, Any]:
        targets = [
            {
                "identity": peer.identity,
                "model": session.model,
                "version": session.release or None,
                "adapter": session.adapter and session.adapter.name,
                "translated": session.is_translated,
                "requests": len(session.entries),
            }
            for peer, session in self._sessions.sessions.items()
        ]
        return {"targets": targets, "turned_away": dict(self._turned_away)}

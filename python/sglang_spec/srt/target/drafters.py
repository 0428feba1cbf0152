"""Carries the pool's messages over the transport, and reports on its drafters."""

import logging
import time
from typing import Any

from sglang_spec.config.options import Options
from sglang_spec.policy.pool import MIN_LEASE_S, Pool, lease_for
from sglang_spec.policy.stats import Stats
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.transport.base import Disconnected, Fault, Found, Gone, Peer, Received
from sglang_spec.transport.connect import connect


class Drafters:
    def __init__(self, options: Options, pool: Pool, stats: Stats, telemetry: Telemetry) -> None:
        self._pool, self._stats, self._telemetry = pool, stats, telemetry
        self.transport = connect(options.drafters, options.access)
        self._lease_s, self._parse_model = MIN_LEASE_S, options.parse_draft_model
        stats.gauges[("drafter_addresses",)] = len(options.drafters)

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        """`promptly` is false after a forward pass, during which messages lay unread."""
        events, now = self.transport.receive(timeout_s), time.monotonic()
        for event in events:
            address = event.peer.address
            match event:
                case Received():
                    self._pool.receive(address, event.message, now, promptly=promptly)
                case Found():
                    self._pool.add(address)
                case Disconnected():
                    self._pool.reset(address, "disconnected")
                case Fault():
                    self._stats.count("peer_faults")
                    self._pool.reset(address, event.reason)
                case Gone():
                    self._pool.remove(address)

    def send(self, next_step_s: float | None = None) -> None:
        if next_step_s is not None:
            self._lease_s = lease_for(next_step_s)
        for address, message in self._pool.outgoing(time.monotonic(), self._lease_s):
            self.transport.send(Peer(address), message)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "address": address,
                "up": drafter.link.up,
                "model": drafter.link.model,
                "reason": drafter.link.reason,
                "requests": len(drafter.link.tracks),
                "room": drafter.link.room,
            }
            for address, drafter in self._pool.drafters.items()
        ]

    def summarize(self) -> str:
        """Refreshes the drafters' gauges, and returns a line for the log."""
        gauges, counters = self._stats.gauges, self._stats.counters
        gauges.update({key: 0.0 for key in gauges if key[0] in ("drafter_up", "breaker_open")})
        for address, drafter in self._pool.drafters.items():
            link, label = drafter.link, self._telemetry.peer_label(address)
            gauges["drafter_up", label] = max(gauges.get(("drafter_up", label), 0), float(link.up))
            gauges["breaker_open", label] = float(drafter.breaker.is_open)
            gauges["round_trip_seconds", label] = link.round_trip_s
            gauges["draft_step_seconds", label] = link.step_s
            gauges["hit_rate", label] = drafter.calibration.hit_rate
            news = f"up, with {link.model}" if link.up else f"not drafting ({link.reason})"
            if link.up and not drafter.runs(self._parse_model):
                news += f"; not for PARSE, which was calibrated with {self._parse_model}"
            self._telemetry.mention(
                f"drafter {address}", news, logging.INFO if link.up else logging.WARNING
            )
        up = sum(drafter.link.up for drafter in self._pool.drafters.values())
        accepted, rejected = (counters["draft_tokens", o] for o in ("accepted", "rejected"))
        return (
            f"drafters up: {up}/{len(self._pool.drafters)}, "
            f"drafts accepted: {accepted:.0f}/{accepted + rejected:.0f}, "
            f"estimated speedup: {gauges.get(('speedup',), 1):.2f}x"
        )

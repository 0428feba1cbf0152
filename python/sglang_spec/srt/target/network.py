"""Carries the drafters' messages over the transport, and reports on them."""

import logging
import os
import time
from typing import Any

from sglang_spec.config import limits
from sglang_spec.config.options import Options
from sglang_spec.policy.target.drafters import Drafter, Drafters
from sglang_spec.policy.target.planner import Planner
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.transport.advice import advice
from sglang_spec.transport.base import Disconnected, Fault, Found, Gone, Peer, Received
from sglang_spec.transport.connect import connect
from sglang_spec.transport.limits import UNREACHED

FAR_SHARE = 0.25  # of a step: a longer round trip is what limits drafting


class DrafterNetwork:
    """Only the leading rank's has any drafters."""

    def __init__(
        self, options: Options, drafters: Drafters, telemetry: Telemetry, *, leader: bool
    ) -> None:
        self._drafters, self._stats, self._telemetry = drafters, telemetry.stats, telemetry
        self._transport, self._leads = connect((), options.access), leader
        self.wakers, self.now = self._transport.wakers, time.monotonic
        self._parse_model = options.parse_draft_model

    def redirect(self, options: Options) -> None:
        """The requests of a drafter that is no longer among them go to the others."""
        self._stats.gauges[("drafter_addresses",)] = len(options.drafters) * (
            options.remote != "never"
        )
        if self._leads:
            self._transport.follow(options.drafters)

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        events, now = self._transport.receive(timeout_s), time.monotonic()
        for event in events:
            address = event.peer.address
            match event:
                case Received():
                    self._drafters.receive(address, event.message, now, promptly=promptly)
                case Found():
                    self._drafters.add(address)
                case Disconnected():
                    self._drafters.reset(address, "disconnected")
                case Fault():
                    self._stats.count("peer_faults", by=event.reason not in UNREACHED)
                    self._drafters.reset(address, event.reason)
                case Gone():
                    self._drafters.remove(address)
                    self._telemetry.forget_peer(address)

    def send(self, next_step_s: float | None = None, due_s: float = 0.0) -> None:
        for address, message in self._drafters.outgoing(time.monotonic(), next_step_s, due_s):
            self._transport.send(Peer(address), message)
            os.sched_yield()  # the transport's thread may share our core, which we would keep busy

    def status(self, planner: Planner) -> dict[str, Any]:
        drafters: list[dict[str, Any]] = [
            {
                "address": address,
                "up": drafter.link.up,
                "state": _state(drafter),
                "model": drafter.link.model,
                "version": drafter.link.release or None,
                "translated": drafter.link.is_translated,
                "reason": drafter.link.reason,
                "advice": advice(drafter.link.reason) if drafter.link.reason else None,
                "limit": limits.describe(_limit(drafter, planner)),
                "requests": len(drafter.link.entries),
                "room": drafter.link.room,
            }
            for address, drafter in self._drafters.by_address.items()
        ]
        return {"drafters": drafters, "limit": limits.describe(_own_limit(planner))}

    def summarize(self) -> str:
        """Refreshes the drafters' gauges, and returns a line for the log."""
        gauges, counters, drafters = self._stats.gauges, self._stats.counters, self._drafters
        gauges.update({key: 0.0 for key in gauges if key[0] in ("drafter_up", "breaker_open")})
        for address, drafter in drafters.by_address.items():
            link, label = drafter.link, self._telemetry.peer_label(address)
            gauges["drafter_up", label] = max(gauges.get(("drafter_up", label), 0), float(link.up))
            gauges["drafter_paused", label] = float(_state(drafter) == "paused")
            gauges["breaker_open", label] = float(drafter.breaker.is_open)
            gauges["round_trip_seconds", label] = link.round_trip_s
            gauges["draft_step_seconds", label] = link.step_s
            tried = drafters.calibration.is_tried(link.number)
            gauges["hit_rate", label] = drafters.hit_rate(drafter) if tried else 0.0
            news = f"not drafting ({link.reason}). {advice(link.reason)}"
            if link.up:
                news = f"{'paused' if _state(drafter) == 'paused' else 'up'}, with {link.model}"
            if link.is_translated:
                news += ", which has another tokenizer and translates its drafts"
            elif link.up and not drafter.runs(self._parse_model):
                news += f"; not for PARSE, which was calibrated with {self._parse_model}"
            self._telemetry.mention(
                f"drafter {address}", news, logging.INFO if link.up else logging.WARNING
            )
        self._telemetry.note_versions({d.address: d.link.release for d in drafters if d.link.up})
        up = sum(drafter.link.up for drafter in drafters.by_address.values())
        accepted, rejected = (counters["draft_tokens", o] for o in ("accepted", "rejected"))
        return (
            f"drafters up: {up}/{len(drafters.by_address)}, "
            f"drafts accepted: {accepted:.0f}/{accepted + rejected:.0f}, "
            f"estimated speedup: {gauges.get(('speedup',), 1):.2f}x"
        )


def _state(drafter: Drafter) -> str:
    link = drafter.link
    if not link.up:
        refusal = link.reason.partition(":")[0] in ("version", "tokenizer", "full", "token")
        return "refusing" if refusal else "down"
    return "up" if link.room else "paused" if link.limit == "paused" else "refusing"


def _limit(drafter: Drafter, planner: Planner) -> str:
    link, latest = drafter.link, planner.latest
    if link.limit or not (link.up and latest):
        return link.limit
    is_far = link.round_trip_s > FAR_SHARE * latest.plain_s
    return drafter.shortcoming or ("network" if is_far else "")


def _own_limit(planner: Planner) -> str:
    """The first cause that holds, of those that a change would have to remove first."""
    options, latest = planner.options, planner.latest
    of_drafters = [_limit(drafter, planner) for drafter in planner.drafters if drafter.link.up]
    lately = planner.round_stats.usual_fallback() or ""
    lately = limits.OF_A_FALLBACK.get(lately, lately)
    if options.state != "on":
        return "state"
    if options.drafters and options.remote != "never" and not of_drafters:
        return "no_drafter"
    if len(planner.requests) and latest and not latest.wants_drafts:
        return "price"
    if of_drafters and all(of_drafters) and lately not in limits.OF_REQUESTS:
        return of_drafters[0]
    # The other reasons of recent rounds would have shown above, if they still held.
    is_current = lately in limits.OF_REQUESTS | limits.OF_ROUNDS
    return lately if is_current or not options.drafters else ""

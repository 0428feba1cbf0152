"""Hands requests to drafters, and tells them what to draft."""

from collections.abc import Collection

from sglang_spec.policy import compression
from sglang_spec.policy.pool import Pool
from sglang_spec.policy.request import Request
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.tree import Offer
from sglang_spec.protocol.link import Wish

RETRY_S, MAX_RETRY_S = 0.05, 4.0


class Dispatcher:
    def __init__(self, pool: Pool, markers: Collection[int], stats: Stats) -> None:
        self.pool, self._markers, self.stats = pool, markers, stats

    def place(self, request: Request, keep: str | float, time_to_read_s: float, now: float) -> None:
        """Finds the request a drafter, if it lacks one and one will have it."""
        if track := request.track:
            if track.lost or not track.link.room:
                # The delay keeps a request that is always dropped from being read again and again.
                request.retry_at = now + min(MAX_RETRY_S, RETRY_S * 4**request.losses)
                request.losses = min(request.losses + 1, 8)
            elif len(request.text) - track.skipped < track.link.max_context:
                return
            request.release()
        if now < request.retry_at or not request.room:
            return
        if drafter := self.pool.pick(request.text, request.draft_model):
            text, link = request.text, drafter.link
            size = compression.excerpt_size(len(text), keep, link, time_to_read_s)
            if size > 0:
                excerpt = compression.excerpt(text, request.prompt_length, size, self._markers)
                request.drafter = drafter
                request.track = link.open(text, excerpt, request.sampling, request.salt)
                self.stats.count("prompt_tokens", "sent", by=size)
                self.stats.count("prompt_tokens", "skipped", by=len(text) - size)

    def ask(self, request: Request, wish: Wish, pending: list[Offer] | None = None) -> None:
        """`pending` is the tree under verification, for a wish to draft ahead."""
        track = request.track
        if track is None or track.lost or (wish.depth == 0 and track.wish.depth == 0):
            return
        if (room := request.room) < wish.depth:
            wish = wish._replace(depth=room)
        nodes = pending or []
        track.link.ask(track, wish, ([n.token for n in nodes], [n.parent for n in nodes]))

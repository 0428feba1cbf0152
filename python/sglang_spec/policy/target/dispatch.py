"""Hands requests to drafters, and asks them for nothing that the verify budget would only prune."""

from collections.abc import Collection

import numpy as np

from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target import compression
from sglang_spec.policy.target.pool import Drafter, Pool
from sglang_spec.policy.target.round import Plan, Round
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.remote_reqs import NO_LINK

RETRY_S, MAX_RETRY_S = 0.05, 4.0
MIN_HIT_RATE = 0.1
MIN_FLOOR = 0.08
# A drafter that has been no use drafts for one request, for a few rounds in every so many.
PROBE_PERIOD, PROBE_ROUNDS = 100, 8
# A drafter that reads a prompt for more rounds than this misses much of a typical answer.
READING_ROUNDS = 8


class Dispatcher:
    def __init__(self, pool: Pool, markers: Collection[int], stats: Stats) -> None:
        self.pool, self._requests, self._markers, self.stats = pool, pool.requests, markers, stats
        self._rounds = 0

    def place(self, rows: Array, keep: str | float, time_to_read_s: float, now: float) -> None:
        """Finds a drafter for each of these requests that lacks one, if one will have it."""
        requests = self._requests
        held = requests.length[rows] - requests.skipped[rows]
        for drafter in self.pool.drafters.values():
            link = drafter.link
            leaving = held >= (link.max_context if link.room else 0)
            for row in rows[leaving & (requests.link[rows] == link.number)].tolist():
                link.close(row)
        if len(lost := rows[requests.lost[rows]]):
            # The delay keeps a request that is always dropped from being read again and again.
            losses = requests.losses[lost]
            requests.retry_at[lost] = now + np.minimum(MAX_RETRY_S, RETRY_S * 4**losses)
            requests.losses[lost], requests.lost[lost] = np.minimum(losses + 1, 8), False
        unplaced = (requests.link[rows] == NO_LINK) & (requests.retry_at[rows] <= now)
        for row in rows[unplaced & (requests.room(rows) > 0)].tolist():
            if (picked := self.pool.pick(row)) is None:
                break
            self._open(row, picked, keep, time_to_read_s)

    def _open(self, row: int, drafter: Drafter, keep: str | float, time_to_read_s: float) -> None:
        request, text = self._requests.arrived_as[row], self._requests.text(row)
        size = compression.excerpt_size(len(text), keep, drafter.link, time_to_read_s)
        if size > 0:
            excerpt = compression.excerpt(text, request.prompt_length, size, self._markers)
            drafter.link.open(row, excerpt, request.sampling, request.salt)
            self.stats.count("prompt_tokens", "sent", by=size)
            self.stats.count("prompt_tokens", "skipped", by=int(self._requests.skipped[row]))

    def withdraw(self, rows: Array) -> None:
        """Takes these requests from their drafters."""
        for row in rows[self._requests.link[rows] != NO_LINK].tolist():
            self.pool.by_number[self._requests.link[row]].link.close(row)

    def release(self, row: int) -> None:
        self.withdraw(np.array([row]))
        self._requests.remove(row)

    def ask(
        self,
        rows: Array,
        depths: Array | int,
        floor: float = 0.0,
        branch: bool = False,
        outcomes: int = 0,
    ) -> None:
        """See `messages.Ask`. A drafter that has been told to rest is not told again."""
        requests, depths = self._requests, np.minimum(depths, self._requests.room(rows))
        needed = (requests.link[rows] != NO_LINK) & (depths + requests.depth[rows] > 0)
        rows, depths = rows[needed], depths[needed]
        requests.depth[rows], requests.done[rows] = depths, depths == 0
        requests.floor[rows], requests.branch[rows] = floor, branch
        requests.outcomes[rows], requests.pending_count[rows] = outcomes, 0
        requests.asked_length[rows], requests.unsent[rows] = requests.length[rows], True

    def assign(self, round_: Round, now: float, prefill_s: float = 0.0) -> Array:
        """Places the round's requests, and says for which of them to ask for drafts."""
        rows, options = round_.rows, round_.options
        self._rounds += not prefill_s
        if options.state == "paused":
            self.withdraw(rows)
        if not (round_.wants_drafts and self.pool.drafters):
            return np.zeros(len(rows), bool)
        useful = [d for d in self.pool.drafters.values() if not self.shortcoming(d, round_)]
        probing = self._rounds % PROBE_PERIOD < PROBE_ROUNDS
        time_to_read_s = prefill_s + READING_ROUNDS * round_.plain_s
        placed = rows if useful else rows[self._requests.room(rows) > 0][: int(probing)]
        if round_.reading_toll and round_.share is None:
            lengths = np.minimum(self._requests.length[placed], compression.MIN_EXCERPT)
            pays = round_.pays_to_read(lengths, self._requests.room(placed))
            placed = placed[pays | (self._requests.link[placed] != NO_LINK)]
        self.place(placed, options.prompt_keep, time_to_read_s, now)
        wanted = self.pool.held_by(useful, rows)
        if probing:
            wanted[(~wanted & (self._requests.link[rows] != NO_LINK)).nonzero()[0][:1]] = True
        return wanted

    def shortcoming(self, drafter: Drafter, round_: Round) -> str:
        """Why a drafter is no use, if it is none. See `config/limits.py`."""
        if round_.share is not None:
            return ""
        if drafter.link.step_s >= round_.plain_s:
            return "slow_drafter"
        return "hit_rate" if self.pool.hit_rate(drafter) < MIN_HIT_RATE else ""

    def ask_now(self, round_: Round, rows: Array, *, ahead: bool = False) -> None:
        """For drafts from the committed text, or `ahead` from what the next step may add to it."""
        options, floor = round_.options, 0.0
        if round_.share is None:
            # Going on from a token is worth it only if what follows could still pay.
            floor = min(1.0, max(MIN_FLOOR, round_.price / 0.95))
        branch = round_.share is None and options.tree == "on"
        self.ask(rows, options.num_steps, floor, branch, options.guesses * ahead)

    def ask_during(self, plan: Plan, wanted: Array) -> None:
        """What the drafters are to do while the plan's step runs."""
        round_, requests, rows = plan.round, self._requests, plan.round.rows
        if not round_.overlaps:
            wanted = wanted & ~requests.is_ready(rows)  # one that is reading the prompt may go on
        self.ask(rows[~wanted], 0)
        self.ask_now(round_, rows[wanted], ahead=round_.overlaps)
        if round_.overlaps and (size := plan.verified.max()):
            requests.pending_count[rows[wanted]] = plan.verified[wanted]
            requests.pending[rows, :size] = plan.trees.tokens[:, :size]
            requests.pending_parents[rows, :size] = plan.trees.parents[:, :size]

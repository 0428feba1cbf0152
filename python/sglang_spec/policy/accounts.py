"""The target's running speedup, and the counters and gauges of a finished round."""

import itertools
import math

from sglang_spec.config.options import Options
from sglang_spec.policy import score
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.mode import Switch
from sglang_spec.policy.pool import Pool
from sglang_spec.policy.request import Request
from sglang_spec.policy.round import Round
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.tree import Offer
from sglang_spec.protocol.link import Link

MEMORY = 0.95  # of the running averages, per round
CALIBRATED_REQUESTS = 16  # of a round, in turn; more would only replace counts that are fresh


class Accounts:
    def __init__(self, cost: CostModel, pool: Pool, stats: Stats) -> None:
        self._cost, self._pool, self._stats = cost, pool, stats
        self._earned = self._spent = 1.0  # tokens, and what plain decoding yields in their time
        self.accept_length = 2.0  # of rounds with drafts
        self._rounds = 0

    @property
    def speedup(self) -> float:
        return self._earned / self._spent

    def note_shadow(self, round_: Round, tokens: list[list[int]]) -> None:
        """Follows plain decoding through the drafts that would have been verified."""
        share = 1 / len(round_.requests)
        for request, tree, count, new in zip(
            round_.requests, round_.trees, round_.choice.counts, tokens, strict=True
        ):
            request.shadow = request.shadow or (tree, count, [])
            if result := score.shadow(request, new):
                step_s = self._cost.time(round_.contexts, [result[0]] * len(round_.requests))
                self._note_speed(result[1] * share, share * step_s / round_.plain_s, share)

    def note_round(
        self,
        round_: Round,
        tokens: list[list[int]],
        step_s: float,
        predicted_s: float,
        switch: Switch,
    ) -> None:
        counts = list(map(len, round_.drafts))
        self._score(round_, tokens)
        accept_length = sum(map(len, tokens)) / len(tokens)
        if round_.options.state != "shadow":
            # The model's time rather than the measured one, whose noise would enter the price.
            round_s = predicted_s + round_.waited_s + round_.head_s
            self._note_speed(accept_length, round_s / round_.plain_s)
        if any(counts):
            self.accept_length += (1 - MEMORY) * (accept_length - self.accept_length)
        error = self._cost.observe(round_.contexts, counts, step_s)
        self._stats.count("cost_error_seconds", by=step_s * error)
        self._count(round_, step_s)
        self._stats.gauges |= {
            ("speedup",): self.speedup,
            ("rollback_share",): switch.rollback_share,
            ("rollback_threshold",): min(switch.threshold, 10.0),
            ("verify_budget_tokens",): sum(counts),
            ("verify_price",): round_.price,
            ("plain_step_seconds",): round_.plain_s,
        }

    def _score(self, round_: Round, tokens: list[list[int]]) -> None:
        accepted: list[Offer] = []
        self._rounds += 1
        stride = math.ceil(len(tokens) / CALIBRATED_REQUESTS)
        for turn, (tree, new) in enumerate(zip(round_.trees, tokens, strict=True), self._rounds):
            rows = tree.follow(new[:-1])
            accepted += [tree.nodes[row - 1] for row in rows[1:]]
            if turn % stride == 0:
                score.calibrate(tree, rows, new)
        for place, tree in round_.runners_up.items():
            score.calibrate(tree, tree.follow(tokens[place][:-1]), tokens[place])
        verified = list(itertools.chain.from_iterable(round_.drafts))
        pruned = sum(len(tree.nodes) for tree in round_.trees) - len(verified)
        score.tally(verified, accepted, pruned, self._stats)

    def _note_speed(self, earned: float, spent: float, weight: float = 1.0) -> None:
        self._earned = self._earned * MEMORY**weight + earned
        self._spent = self._spent * MEMORY**weight + spent

    def _count(self, round_: Round, step_s: float) -> None:
        stats = self._stats
        ordinary = round_.deadline is not None or not round_.overlaps
        mode = "ordinary" if ordinary else "parallel"
        stats.count("rounds", mode if any(round_.drafts) else "plain")
        stats.count("round_seconds", "wait", by=round_.waited_s)
        stats.count("round_seconds", "head", by=round_.head_s)
        stats.count("round_seconds", "verify", by=step_s)
        stats.count("request_rounds", "ahead", by=round_.ahead)
        stats.count("request_rounds", "rolled_back", by=len(round_.requests) - round_.ahead)
        links = [drafter.link for drafter in self._pool.drafters.values() if drafter.link.up]
        for request, draft in zip(round_.requests, round_.drafts, strict=True):
            if not draft:
                stats.count("fallbacks", self._why_plain(request, round_.options, links))

    def _why_plain(self, request: Request, options: Options, links: list[Link]) -> str:
        state = options.state
        if request.exclusion or state != "on":
            return request.exclusion or state
        if not request.spare_slots:
            return "kv_full"
        if options.dspark_path:
            return "not_worth_it"
        if not links:
            return "no_drafter"
        if request.track and request.track.wish.depth and not request.track.ready:
            return "drafter_prefill"
        if request.track is None and not any(link.accepts_more for link in links):
            return "drafter_busy"
        return "not_worth_it"

"""The target's running speedup, and the counters and gauges of a finished round."""

import collections

import numpy as np

from sglang_spec.config.metrics import FALLBACKS, POSITIONS, SOURCES
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.pool import Pool
from sglang_spec.policy.target.requests import NOT_EXCLUDED
from sglang_spec.policy.target.round import Outcome, Plan
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.remote_reqs import NO_LINK

MEMORY = 0.95  # of the running averages, per round
BINS = 10
_POSITIONS, _TENTHS = [str(n + 1) for n in range(POSITIONS)], [str(n) for n in range(BINS)]


def _depth_of(plan: Plan) -> int:
    deepest = int(plan.trees.depths[plan.trees.survivals > 0].max(initial=0))
    return max(plan.round.options.num_steps, deepest + 1)


class RoundStats:
    def __init__(self, cost: CostModel, pool: Pool, stats: Stats) -> None:
        self._cost, self._pool, self._stats = cost, pool, stats
        self._earned = self._spent = 1.0  # tokens, and what plain decoding yields in their time
        self.accept_length = 2.0  # of rounds with drafts
        self.gap_s = 0.0  # of rounds that have one
        # In shadow mode: plans, with their requests, until the texts have passed through them.
        self._shadows: collections.deque[tuple[Plan, list[object]]] = collections.deque()

    @property
    def speedup(self) -> float:
        return self._earned / self._spent

    def note(self, plan: Plan, outcome: Outcome, predicted_s: float) -> None:
        round_, live, stats = plan.round, outcome.counts > 0, self._stats
        verified, waited_s = plan.verified * live, plan.waited_s or 0.0
        accept_length = float(outcome.counts.sum() / live.sum())
        if outcome.gap_s:  # one stall must not make drafting look too dear to try
            self.gap_s += 0.1 * (min(outcome.gap_s, 2 * self.gap_s + 1e-3) - self.gap_s)
        if round_.options.state == "shadow":
            self._note_shadow(plan)
        else:
            # The model's time rather than the measured one, whose noise would enter the price.
            round_s = predicted_s + waited_s + plan.head_s + self.gap_s * bool(outcome.gap_s)
            self._note_speed(accept_length, round_s / round_.plain_s)
        if verified.any():
            self.accept_length += (1 - MEMORY) * (accept_length - self.accept_length)
        ordinary = plan.waited_s is not None or not round_.overlaps
        stats.count(
            "rounds", ("ordinary" if ordinary else "parallel") if verified.any() else "plain"
        )
        times = {"wait": waited_s, "head": outcome.head_s, "gap": outcome.gap_s}
        for phase, seconds in (times | {"verify": outcome.step_s}).items():
            stats.count("round_seconds", phase, by=seconds)
        stats.count("cost_error_seconds", by=abs(predicted_s - outcome.step_s))
        stats.count("request_rounds", "ahead", by=plan.ahead)
        stats.count("request_rounds", "rolled_back", by=len(live) - plan.ahead)
        self._count_tokens(plan, outcome, verified)
        if (plain := live & (verified == 0)).any():
            self._count_by("fallbacks", FALLBACKS, self._why_plain(plan)[plain])
        stats.gauges |= {
            ("speedup",): self.speedup,
            ("verify_budget_tokens",): int(verified.sum()),
            ("verify_price",): round_.price,
            ("plain_step_seconds",): round_.plain_s,
        }

    def _note_speed(self, earned: float, spent: float) -> None:
        self._earned = self._earned * MEMORY + earned
        self._spent = self._spent * MEMORY + spent

    def _note_shadow(self, plan: Plan) -> None:
        """Follows plain decoding through the drafts that would have been verified."""
        requests = self._pool.requests
        self._shadows.append((plan, list(map(requests.arrived_as.get, plan.round.rows.tolist()))))
        while self._shadows and len(self._shadows) > _depth_of(self._shadows[0][0]):
            self._score_shadow(*self._shadows.popleft())

    def _score_shadow(self, plan: Plan, owners: list[object]) -> None:
        requests = self._pool.requests
        round_, trees, counts = plan.round, plan.trees, plan.choice.counts
        rows = round_.rows
        same = np.array(
            [requests.arrived_as.get(r) is o for r, o in zip(rows, owners, strict=True)]
        )
        if same.any():
            ahead = plan.lengths[:, None] + np.arange(_depth_of(plan))
            passed = trees.passed_by(
                requests.at(rows[:, None], ahead), requests.length[rows] - plan.lengths
            )
            accepted = passed & (np.arange(passed.shape[1]) < counts[:, None])
            round_s = self._cost.time(round_.contexts, counts) + self.gap_s * counts.any()
            self._note_speed(1 + float(accepted[same].sum(1).mean()), round_s / round_.plain_s)

    def _count_tokens(self, plan: Plan, outcome: Outcome, counts: Array) -> None:
        trees, stats = plan.trees, self._stats
        offered = int(np.count_nonzero(trees.survivals[outcome.counts > 0]))
        stats.count("draft_tokens", "pruned", by=offered - int(counts.sum()))
        if not counts.any():
            return
        verified = np.arange(trees.tokens.shape[1]) < counts[:, None]
        accepted = trees.passed_by(outcome.tokens, outcome.counts - 1)[verified]
        survivals = trees.survivals[verified]
        tenths = (survivals * BINS).astype(np.int64)
        positions = np.minimum(trees.depths[verified], POSITIONS - 1)
        for word, chosen in (("accepted", accepted), ("rejected", ~accepted)):
            stats.count("draft_tokens", word, by=int(chosen.sum()))
            self._count_by("source_tokens", SOURCES, trees.sources[verified][chosen], word)
            self._count_by("position_tokens", _POSITIONS, positions[chosen], word)
            self._count_by("calibration_tokens", _TENTHS, tenths[chosen], word)
        self._count_by("calibration_tokens", _TENTHS, tenths, "promised", weights=survivals)

    def _count_by(
        self,
        name: str,
        labels: tuple[str, ...] | list[str],
        places: Array,
        *more: str,
        weights: Array | None = None,
    ) -> None:
        for label, total in zip(labels, np.bincount(places, weights).tolist(), strict=False):
            self._stats.counters[name, label, *more] += total

    def _why_plain(self, plan: Plan) -> Array:
        """A place in `FALLBACKS` for each request."""
        requests, rows, options = self._pool.requests, plan.round.rows, plan.round.options
        links = [drafter.link for drafter in self._pool.drafters.values() if drafter.link.up]
        is_full = not any(link.accepts_more for link in links)
        reasons = {  # the last that applies counts
            "drafter_busy": (requests.link[rows] == NO_LINK) & is_full,
            "drafter_prefill": (requests.depth[rows] > 0) & ~requests.is_ready(rows),
            "drafter_paused": all(link.limit == "paused" and not link.room for link in links),
            "no_drafter": not links,
            "not_worth_it": bool(options.dspark_path),
            "kv_full": plan.round.kv_limits <= plan.lengths,
            "paused": options.state == "paused",
            "shadow": options.state == "shadow",
        }
        why = np.full(len(rows), FALLBACKS.index("not_worth_it"))
        for reason, applies in reasons.items():
            why[applies] = FALLBACKS.index(reason)
        exclusions = requests.exclusion[rows]
        return np.where(exclusions == NOT_EXCLUDED, why, exclusions)

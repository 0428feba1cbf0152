"""The target's running speedup, and the counters and gauges of a finished round."""

import numpy as np

from sglang_spec.config.metrics import FALLBACKS, POSITIONS, SOURCES
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.round import Block, Plan, Round, Times
from sglang_spec.policy.target.shadow import Shadow
from sglang_spec.policy.target.trees import accepted_rows
from sglang_spec.policy.target.wait import Outlook
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.remote_reqs import NO_LINK

MEMORY = 0.95  # of the running averages, per round
BINS = 10
_POSITIONS, _TENTHS = [str(n + 1) for n in range(POSITIONS)], [str(n) for n in range(BINS)]


class RoundStats:
    def __init__(self, cost: CostModel, drafters: Drafters) -> None:
        self._cost, self._drafters, self._stats = cost, drafters, drafters.stats
        self._earned = self._spent = 1.0  # tokens, and what plain decoding yields in their time
        self._accept_length = 2.0  # of rounds with drafts
        self.gap_s = 0.0  # of rounds that have one
        self._accounts, self._shadow = (
            drafters.requests.accounts,
            Shadow(len(drafters.requests.facts)),
        )
        # Recent rounds' requests: those with no draft, by reason, and last those with one.
        self._lately = np.zeros(len(FALLBACKS) + 1)

    @property
    def speedup(self) -> float:
        return self._earned / self._spent

    def usual_fallback(self) -> str | None:
        """If most requests of the latest rounds had no draft: the commonest reason."""
        plain = self._lately[:-1]
        return FALLBACKS[plain.argmax()] if plain.sum() > self._lately[-1] else None

    def forget_fallbacks(self) -> None:
        self._lately[:] = 0

    def note_outlook(self, round_: Round, seen: Outlook) -> None:
        full_yield = len(round_.entries) * max(0.1, self._accept_length - 1)
        self._stats.gauges[("rollback_share",)] = min(1.0, seen.gain / full_yield)
        self._stats.gauges[("rollback_threshold",)] = min(
            10.0, round_.rate * seen.wait_s / full_yield
        )

    def note(self, plan: Plan, block: Block, times: Times) -> None:
        round_, live, stats = plan.round, block.counts > 0, self._stats
        verified, waited_s = plan.verified * live, plan.waited_s or 0.0
        accept_length = float(block.counts.sum() / live.sum())
        if times.gap_s:  # one stall must not make drafting look too dear to try
            self.gap_s += 0.1 * (min(times.gap_s, 2 * self.gap_s + 1e-3) - self.gap_s)
        # The model's time rather than the measured one, whose noise would enter the price.
        round_s = plan.step_s + waited_s + times.head_s + self.gap_s * bool(times.gap_s)
        if round_.options.state == "shadow" and not verified.any():
            round_s = self._note_shadow(plan, block)
        memory = MEMORY ** min(4.0, len(live) ** 0.5)  # a larger batch has less luck to even out
        self._earned = self._earned * memory + accept_length
        self._spent = self._spent * memory + round_s / round_.plain_s
        if verified.any():
            self._accept_length += (1 - MEMORY) * (accept_length - self._accept_length)
        mode = "ordinary" if plan.waited_s is not None or not round_.overlaps else "parallel"
        stats.count("rounds", mode if verified.any() else "plain")
        phases = zip(("wait", "verify", "gap", "head"), (waited_s, *times), strict=True)
        for phase, seconds in phases:
            stats.count("round_seconds", phase, by=seconds)
        stats.count("cost_error_seconds", by=abs(plan.step_s - times.step_s))
        stats.count("request_rounds", "ahead", by=plan.ahead)
        stats.count("request_rounds", "rolled_back", by=len(live) - plan.ahead)
        self._count_tokens(plan, block, verified)
        self._accounts.note_round(round_.entries[live], waited_s)
        self._lately *= MEMORY
        self._lately[-1] += np.count_nonzero(verified)
        if (plain := live & (verified == 0)).any():
            reasons = self._why_plain(plan)[plain]
            self._count_by("fallbacks", FALLBACKS, reasons)
            self._accounts.note_plain(round_.entries[plain], reasons)
            np.add.at(self._lately, reasons, 1)
        stats.gauges |= {
            ("speedup",): float(self.speedup),
            ("verify_budget_tokens",): int(verified.sum()),
            ("verify_price",): round_.price,
            ("plain_step_seconds",): round_.plain_s,
        }

    def _note_shadow(self, plan: Plan, block: Block) -> float:
        """Returns the time that speculation would have spent on this step's tokens."""
        counts, live, stats = plan.choice.counts, np.count_nonzero(block.counts), self._stats
        accepted, begun = self._shadow.follow(plan, block)
        for source, count in zip(SOURCES, accepted.tolist(), strict=True):
            stats.count("shadow_tokens", source, by=count)
        stats.count("shadow_tokens", "none", by=int(live - accepted.sum()))
        round_s = self._cost.time(plan.round.contexts, plan.choice.rows)
        round_s += self.gap_s * bool(counts.any())
        stats.count("shadow_seconds", "plain", by=plan.step_s)
        stats.count("shadow_seconds", "speculative", by=float(round_s * begun / live))
        return float(round_s * begun / live)

    def _count_tokens(self, plan: Plan, block: Block, counts: Array) -> None:
        offered = np.count_nonzero(plan.drafts["survival"][block.counts > 0, 1:])
        self._stats.count("draft_tokens", "pruned", by=int(offered - counts.sum()))
        if not counts.any():
            return
        verified = _chosen(plan, counts)
        drafts, accepted = (
            plan.drafts[verified],
            accepted_rows(plan.drafts, counts, *block)[verified],
        )
        owners = plan.round.entries.repeat(counts)
        self._accounts.note_accepted(owners[accepted], drafts["label"][accepted])
        tenths = (drafts["survival"] * BINS).astype(np.int64)
        positions = np.minimum(drafts["depth"], POSITIONS) - 1
        for word, chosen in (("accepted", accepted), ("rejected", ~accepted)):
            self._stats.count("draft_tokens", word, by=int(chosen.sum()))
            self._count_by("source_tokens", SOURCES, drafts["label"][chosen], word)
            self._count_by("position_tokens", _POSITIONS, positions[chosen], word)
            self._count_by("calibration_tokens", _TENTHS, tenths[chosen], word)
        self._count_by(
            "calibration_tokens", _TENTHS, tenths, "promised", weights=drafts["survival"]
        )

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
        requests, entries, options = self._drafters.requests, plan.round.entries, plan.round.options
        up = [drafter for drafter in self._drafters if drafter.link.up]
        links, shortcomings = [d.link for d in up], [d.shortcoming for d in up]
        is_full = not any(link.accepts_more for link in links)
        is_asked = (requests["depth"][entries] > 0) & ~requests["is_done"][entries]
        reasons = {  # the last that applies counts
            "drafter_busy": (requests["link"][entries] == NO_LINK) & is_full,
            "drafter_prefill": is_asked & ~requests.is_ready(entries),
            **dict.fromkeys(shortcomings[:1] if all(shortcomings) else (), True),
            "drafter_paused": all(link.limit == "paused" and not link.room for link in links),
            "no_drafter": not links,
            "local": requests["is_local"][entries],
            "not_worth_it": bool(options.dspark_path) or not plan.round.wants_drafts,
            "kv_full": plan.round.kv_limits <= plan.round.contexts,
            "paused": options.state == "paused",
            "shadow": options.state == "shadow",
        }
        why = np.full(len(entries), FALLBACKS.index("not_worth_it"))
        for reason, applies in reasons.items():
            why[applies] = FALLBACKS.index(reason)
        for place in (requests["max_length"][entries] == 0).nonzero()[0]:
            if (request := requests.arrived_as.get(entries[place])) and request.exclusion:
                why[place] = FALLBACKS.index(request.exclusion)
        return why


def _chosen(plan: Plan, counts: Array) -> Array:
    """Each request's first `counts` drafts, as a mask of its rows."""
    rows = np.arange(plan.drafts.shape[1])
    chosen: Array = (rows > 0) & (rows <= counts[:, None])
    return chosen

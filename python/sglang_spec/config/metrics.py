"""Every metric, declared once. Prometheus sees `sglang_spec_<name>`, and `_total` on counters."""

import dataclasses
from typing import Literal

from sglang_spec.config.declare import Role


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge"]
    role: Role | None
    help: str
    # Each label's values. None where they are names of peers, of which only so many are kept.
    labels: dict[str, tuple[str, ...] | None] = dataclasses.field(default_factory=dict)

    @property
    def exposed_name(self) -> str:
        return f"sglang_spec_{self.name}" + ("_total" if self.kind == "counter" else "")


ACCOUNT = "spectre"  # the field of an answer that has its own share of some of these
MAX_PEER_LABELS = 64
POSITIONS = 8
_OUTCOMES = ("accepted", "rejected")
FALLBACKS = (
    *("no_drafter", "drafter_busy", "drafter_prefill", "not_worth_it", "kv_full"),
    *("paused", "shadow", "opt_out", "multimodal", "logit_processor", "routed_experts"),
    *("drafter_paused", "grammar", "undescribable", "local"),
    *("slow_drafter", "hit_rate", "interference"),
)
SOURCES = ("remote", "head", "lookup", "both", "memory", "prediction", "grammar")
_PARSE_OUTCOMES = (
    *("whole", "part", "none", "audit", "unsupported", "paused", "aborted", "error"),
    *("no_drafter", "drafter_lost", "drafter_slow", "overlong", "kv_full", "exact_is_faster"),
    "local",
)
_REFUSALS = (
    *("version", "tokenizer", "full", "busy", "pace", "memory", "context"),
    *("fairness", "tenants", "gap", "lease", "paused", "flush", "error"),
)

# fmt: off
METRICS = (
    Metric("rounds", "counter", "target", "Decode steps. A `plain` one verified no draft.",
           {"mode": ("ordinary", "parallel", "plain")}),
    Metric("draft_tokens", "counter", "target", "Draft tokens. `pruned` ones were not verified.",
           {"outcome": (*_OUTCOMES, "pruned")}),
    Metric("source_tokens", "counter", "target",
           "Verified draft tokens, by who proposed them. `both` is a model and the lookup. "
           "One that a later source in this list also proposed counts for that.",
           {"source": SOURCES, "outcome": _OUTCOMES}),
    Metric("position_tokens", "counter", "target",
           "Verified draft tokens, by position in the draft. The last includes all later ones.",
           {"position": tuple(str(i + 1) for i in range(POSITIONS)), "outcome": _OUTCOMES}),
    Metric("calibration_tokens", "counter", "target",
           "Verified draft tokens by tenth of predicted survival, and the sum of the predictions.",
           {"tenth": tuple("0123456789"), "outcome": (*_OUTCOMES, "promised")}),
    Metric("request_rounds", "counter", "target",
           "Requests in rounds, by whether a remote draft was there when the round began.",
           {"draft": ("ahead", "rolled_back")}),
    Metric("fallbacks", "counter", "target", "Requests in rounds that verified no draft for them.",
           {"reason": FALLBACKS}),
    Metric("round_seconds", "counter", "target",
           "Time spent waiting for drafts, running the DSpark head, in the host's other work "
           "between two steps, and verifying.",
           {"phase": ("wait", "head", "gap", "verify")}),
    Metric("cost_error_seconds", "counter", "target", "The cost model's absolute errors, summed."),
    Metric("missed_deadlines", "counter", "target", "Waits for drafts that ran out."),
    Metric("prompt_tokens", "counter", "target", "Prompt tokens sent to drafters, or left out.",
           {"fate": ("sent", "skipped")}),
    Metric("shadow_tokens", "counter", "target",
           "Tokens of answers in `shadow`, by the source of the draft that would have been "
           "accepted for them, if any.", {"source": (*SOURCES, "none")}),
    Metric("shadow_seconds", "counter", "target",
           "What decoding has cost in `shadow`, and what it would have cost with drafts.",
           {"decoding": ("plain", "speculative")}),
    Metric("parse_requests", "counter", "target",
           "PARSE's requests, by how much of the draft passed, or why they took the exact path.",
           {"outcome": _PARSE_OUTCOMES}),
    Metric("parse_tokens", "counter", "target", "Tokens of PARSE's drafts.",
           {"fate": ("kept", "discarded")}),
    Metric("parse_seconds", "counter", "target",
           "Time that PARSE's requests waited for their drafts, and were judged.",
           {"phase": ("draft", "judge")}),
    Metric("speedup", "gauge", "target", "Estimated decoding speed over plain decoding's."),
    Metric("rollback_share", "gauge", "target", "r: the share of drafts that only waiting brings."),
    Metric("rollback_threshold", "gauge", "target", "r*: the share above which waiting pays."),
    Metric("interference", "gauge", "target", "How much drafting during a verify slows it."),
    Metric("verify_budget_tokens", "gauge", "target", "Draft tokens verified in the last round."),
    Metric("verify_price", "gauge", "target", "The least survival at which a draft token pays."),
    Metric("plain_step_seconds", "gauge", "target", "The last round's cost with no draft."),
    Metric("drafter_addresses", "gauge", "target",
           "Addresses of drafters that it may use: 0 if it speculates only locally."),
    Metric("drafter_up", "gauge", "target", "1 while a drafter answers.", {"drafter": None}),
    Metric("drafter_paused", "gauge", "target", "1 while a drafter answers that it is paused.",
           {"drafter": None}),
    Metric("breaker_open", "gauge", "target", "1 while a late drafter is not waited for.",
           {"drafter": None}),
    Metric("round_trip_seconds", "gauge", "target", "The network's round trip.", {"drafter": None}),
    Metric("draft_step_seconds", "gauge", "target", "A drafter's time from one step to the next.",
           {"drafter": None}),
    Metric("hit_rate", "gauge", "target",
           "How often a drafter's first choice has been right; 0 until it is tried.",
           {"drafter": None}),
    Metric("drafted_rows", "counter", "draft", "Tokens computed, by target.", {"target": None}),
    Metric("drafter_prefill_tokens", "counter", "draft", "Tokens computed in prefill steps."),
    Metric("drafter_steps", "counter", "draft", "Draft steps. `shared` ones joined a user batch.",
           {"kind": ("alone", "shared", "prefill")}),
    Metric("drafter_seconds", "counter", "draft", "Time in draft steps of their own.",
           {"kind": ("alone", "prefill")}),
    Metric("tenant_seconds", "counter", "draft",
           "Time of the drafter's own users' steps, and time that drafting added to them.",
           {"kind": ("own", "added")}),
    Metric("refusals", "counter", "draft", "Targets and requests turned away or dropped.",
           {"reason": _REFUSALS}),
    Metric("drafter_requests", "gauge", "draft", "Requests held, by what they wait for.",
           {"state": ("prefill", "drafting", "idle")}),
    Metric("drafter_targets", "gauge", "draft", "Targets connected."),
    Metric("drafter_kv_tokens", "gauge", "draft", "KV slots that drafts hold."),
    Metric("tenant_busy_share", "gauge", "draft", "Share of recent time with users of its own."),
    Metric("tenant_slowdown_limit", "gauge", "draft", "The value of `--spectre-tenant-slowdown`."),
    Metric("state", "gauge", None, "1 for the state that the server is in.",
           {"state": ("on", "paused", "shadow")}),
    Metric("build_info", "gauge", None,
           "1 for the version of sglang-spec that each peer runs. This server's has no `peer`.",
           {"peer": None, "version": None}),
    Metric("errors", "counter", None,
           "Errors in our own work. Each dropped the drafts at hand, and changed no answer."),
    Metric("peer_faults", "counter", None, "Unusable messages, and connections turned away."),
)
# fmt: on

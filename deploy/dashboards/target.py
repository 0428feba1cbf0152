"""The targets' dashboard: is speculation paying, and if not, why not?"""

import functools

from grafana_foundation_sdk.models.dashboard import Dashboard

from .panels import Panel, board, errors, figure, graph, latency, states, versions
from .queries import added_up, mean, rate, series, share, total

ACCEPTED = 'outcome="accepted"'
VERIFIED = 'outcome=~"accepted|rejected"'
_PAUSED = f"{series('drafter_paused')} == 1"
# A paused drafter still answers, and so is up.
_AVAILABLE = f"{series('drafter_up')} unless {_PAUSED}"


def build() -> Dashboard:
    return board(
        "target",
        "sglang_spec_missed_deadlines_total",
        {
            "Is speculation paying?": _gain(),
            "What would it have gained in shadow?": _shadow(),
            "What does each source of drafts bring?": _sources(),
            "Why not: are there drafts?": _supply(),
            "Why not: are they right?": _quality(),
            "Why not: are they on time?": _timing(),
            "Why not: is verifying costly?": _cost(),
            "PARSE, where it is on": _parse(),
        },
    )


def _acceptance(counter: str, by: str = "") -> str:
    return share(rate(counter, ACCEPTED, by=by), rate(counter, VERIFIED, by=by))


def _by_drafter(gauge: str) -> str:
    """Only while it drafts, because the gauges of a paused or lost one keep their last values."""
    by = "instance, drafter"
    return f"avg by (drafter) ({mean(gauge, by=by)} and sum by ({by}) ({_AVAILABLE}) > 0)"


def _gain() -> list[list[Panel]]:
    busy = f"and on (instance) {rate('rounds', by='instance')} > 0"
    speedup = f"{mean('speedup', by='instance')} {busy}"
    return [
        [
            figure(
                "Estimated speedup",
                "Decoding speed over plain decoding's, by the cost model. In shadow, a forecast.",
                "suffix:x",
                f"avg({speedup})",
                {None: "red", 0.95: "yellow", 1.1: "green"},
            ),
            figure(
                "Tokens per round",
                "For each request. Plain decoding gives 1.",
                "none",
                f"1 + {share(rate('draft_tokens', ACCEPTED), rate('request_rounds'))}",
            ),
            figure(
                "Rounds with drafts",
                "The share of decode steps that verified any.",
                "percentunit",
                share(rate("rounds", 'mode!="plain"'), rate("rounds")),
            ),
            figure(
                "Drafters up",
                "For the target that has fewest, of those that want any. Paused ones are left out.",
                "none",
                # A name that resolves to nothing leaves a target with no drafter_up series.
                f"min(sum by (instance) ({_AVAILABLE}) "
                f"or 0 * ({total('drafter_addresses', by='instance')} > 0))",
                {None: "red", 1: "green"},
                if_none="none wanted",
            ),
        ],
        [
            graph(
                "Estimated speedup by target",
                "Shown while the target decodes.",
                "suffix:x",
                {"{{instance}}": speedup},
            ),
            graph(
                "Tokens per second",
                "All that were decoded, and those of them that were accepted drafts.",
                "none",
                {
                    "decoded": f"{rate('request_rounds')} + {rate('draft_tokens', ACCEPTED)}",
                    "from drafts": rate("draft_tokens", ACCEPTED),
                },
            ),
            latency(
                "Time between tokens",
                "As users see it. Pause speculation to compare.",
                "inter_token_latency_seconds",
            ),
        ],
    ]


def _shadow() -> list[list[Panel]]:
    plain = added_up("shadow_seconds", 'decoding="plain"')
    speculative = added_up("shadow_seconds", 'decoding="speculative"')
    summed = functools.partial(figure, if_none="not in shadow")
    return [
        [
            summed(
                "Decoding in shadow",
                "The time of its steps, added up over the time range and the targets.",
                "s",
                f"{plain} > 0",
            ),
            summed(
                "Time that drafts would have saved",
                "Of that time, by the cost model. Below zero, they would have lost time.",
                "s",
                f"({plain} > 0) - {speculative}",
            ),
            summed(
                "Speedup that drafts would have given",
                "Over the time range, by the cost model.",
                "suffix:x",
                share(plain, speculative),
                {None: "red", 0.95: "yellow", 1.1: "green"},
            ),
        ],
        [
            summed(
                "Tokens in shadow, by the source that foresaw them",
                "Over the time range. `none` would have been decoded without a draft.",
                "short",
                f"{added_up('shadow_tokens', by='source')} > 0",
                label="source",
            )
        ],
    ]


def _sources() -> list[list[Panel]]:
    def per_round(outcome: str) -> dict[str, str]:
        tokens = rate("source_tokens", outcome, by="source")
        return {"{{source}}": f"{tokens} / on () group_left () ({rate('request_rounds')} > 0)"}

    return [
        [
            graph(
                "Tokens gained by source",
                "Accepted drafts, for each request in a round. `remote` is a drafter, `head` a "
                "DSpark head, `lookup` the request's own text, `memory` earlier answers, "
                "`prediction` the client's text and `grammar` text that a grammar forces. "
                "`both` is a model and the lookup together.",
                "none",
                per_round(ACCEPTED),
                stacked=True,
            ),
            graph(
                "Tokens verified by source",
                "For each request in a round. This is what the gain costs the target.",
                "none",
                per_round(VERIFIED),
                stacked=True,
            ),
            graph(
                "Acceptance by source",
                "The share of a source's verified tokens that were accepted.",
                "percentunit",
                {"{{source}}": _acceptance("source_tokens", "source")},
            ),
        ]
    ]


def _supply() -> list[list[Panel]]:
    return [
        [
            graph(
                "Requests without drafts, by reason",
                "Per second, counting a request once in each round.",
                "none",
                {"{{reason}}": rate("fallbacks", by="reason")},
                stacked=True,
            ),
            graph(
                "Targets that reach each drafter",
                "GET /spectre on a target says why a drafter is down.",
                "none",
                {
                    "{{drafter}}": f"sum by (drafter) ({_AVAILABLE})",
                    "{{drafter}}, paused": total("drafter_paused", by="drafter"),
                },
            ),
            graph(
                "Prompt tokens for drafters",
                "Per second. `skipped` ones were cut from long prompts.",
                "none",
                {"{{fate}}": rate("prompt_tokens", by="fate")},
                stacked=True,
            ),
        ],
        [states(), errors(), versions("drafters")],
    ]


def _quality() -> list[list[Panel]]:
    verified = rate("calibration_tokens", VERIFIED)
    return [
        [
            graph(
                "First choices that were right",
                "Pruned drafts count too, so this shows how well the models agree.",
                "percentunit",
                {"{{drafter}}": _by_drafter("hit_rate")},
            ),
            graph(
                "Acceptance by position",
                "Of verified tokens. The last position includes all later ones.",
                "percentunit",
                {"{{position}}": _acceptance("position_tokens", "position")},
            ),
            graph(
                "Acceptance against its forecast",
                "The verify budget is well spent while the two agree.",
                "percentunit",
                {
                    "forecast": share(rate("calibration_tokens", 'outcome="promised"'), verified),
                    "accepted": _acceptance("calibration_tokens"),
                },
            ),
        ]
    ]


def _timing() -> list[list[Panel]]:
    return [
        [
            graph(
                "Rounds by mode",
                "Per second. `ordinary` waited for drafts, `parallel` did not, `plain` had none.",
                "none",
                {"{{mode}}": rate("rounds", by="mode")},
                stacked=True,
            ),
            graph(
                "Rollback share",
                "Waiting for the drafter pays while r is above r*.",
                "none",
                {"r": mean("rollback_share"), "r*": mean("rollback_threshold")},
            ),
            graph(
                "Drafters' delays",
                "A draft takes a round trip, and a step for each of its tokens.",
                "s",
                {
                    "round trip {{drafter}}": _by_drafter("round_trip_seconds"),
                    "step {{drafter}}": _by_drafter("draft_step_seconds"),
                },
            ),
            graph(
                "Late and faulty drafters",
                "While its breaker is open, a drafter is not waited for.",
                "none",
                {
                    "missed deadlines per second": rate("missed_deadlines"),
                    "faults per second": rate("peer_faults"),
                    "open breakers": total("breaker_open"),
                },
            ),
        ]
    ]


def _cost() -> list[list[Panel]]:
    rounds = rate("rounds")
    return [
        [
            graph(
                "Time of a round",
                "Drafts must win back what waiting, the host and verifying add to a plain step.",
                "s",
                {
                    "waiting": share(rate("round_seconds", 'phase="wait"'), rounds),
                    "DSpark head": share(rate("round_seconds", 'phase="head"'), rounds),
                    "host between steps": share(rate("round_seconds", 'phase="gap"'), rounds),
                    "verifying": share(rate("round_seconds", 'phase="verify"'), rounds),
                    "plain step": mean("plain_step_seconds"),
                    "cost model's error": share(rate("cost_error_seconds"), rounds),
                },
            ),
            graph(
                "Draft tokens by outcome",
                "Per second. `pruned` ones were not worth verifying.",
                "none",
                {"{{outcome}}": rate("draft_tokens", by="outcome")},
                stacked=True,
            ),
            graph(
                "Verify budget",
                "A larger batch leaves less room for drafts.",
                "none",
                {
                    "draft tokens in a round": share(rate("draft_tokens", VERIFIED), rounds),
                    "requests in a round": share(rate("request_rounds"), rounds),
                },
            ),
            graph(
                "Price of a draft token",
                "The least chance of acceptance at which verifying it pays.",
                "percentunit",
                {"{{instance}}": mean("verify_price", by="instance")},
            ),
        ]
    ]


def _parse() -> list[list[Panel]]:
    return [
        [
            graph(
                "PARSE's requests by outcome",
                "Per second. All but `whole` and `part` were answered exactly.",
                "none",
                {"{{outcome}}": rate("parse_requests", by="outcome")},
                stacked=True,
            ),
            graph(
                "Tokens of PARSE's drafts",
                "Per second. `kept` ones were judged, not verified.",
                "none",
                {"{{fate}}": rate("parse_tokens", by="fate")},
                stacked=True,
            ),
            graph(
                "Time in PARSE",
                "Seconds a second, summed over requests. Only judging holds up the others.",
                "none",
                {"{{phase}}": rate("parse_seconds", by="phase")},
            ),
        ]
    ]

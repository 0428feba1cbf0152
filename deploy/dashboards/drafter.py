"""The drafters' dashboard: what does drafting cost the small model's own users?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .panels import Panel, board, errors, figure, graph, latency, states, versions
from .queries import mean, rate, share, total


def build() -> Dashboard:
    return board(
        "drafter",
        "sglang_spec_drafter_targets",
        {
            "What does drafting cost this server's own users?": _cost(),
            "Who is it drafting for?": _work(),
            "Is it keeping up?": _load(),
        },
    )


def _slowdown(by: str = "") -> str:
    return share(
        rate("tenant_seconds", 'kind="added"', by=by), rate("tenant_seconds", 'kind="own"', by=by)
    )


def _cost() -> list[list[Panel]]:
    limit = mean("tenant_slowdown_limit", by="instance")
    return [
        [
            figure(
                "Users' slowdown",
                "Time that drafting added to their steps, over the time of those steps.",
                "percentunit",
                _slowdown(),
            ),
            figure(
                "Allowance used",
                "The slowdown over --spectre-tenant-slowdown, on the server where that is highest.",
                "percentunit",
                f"max({share(_slowdown('instance'), limit)})",
                {None: "green", 0.9: "yellow", 1: "red"},
            ),
            figure(
                "Time with users",
                "While it has users, a drafter drafts only what their allowance pays for.",
                "percentunit",
                mean("tenant_busy_share"),
            ),
            figure(
                "Targets connected", "Summed over the drafters.", "none", total("drafter_targets")
            ),
        ],
        [
            graph(
                "Users' slowdown by drafter",
                "Shown while the drafter has users of its own.",
                "percentunit",
                {"{{instance}}": _slowdown("instance"), "limit": f"min({limit})"},
            ),
            latency(
                "Users' time to the first token",
                "Pause drafting to compare.",
                "time_to_first_token_seconds",
            ),
            latency(
                "Users' time between tokens",
                "Pause drafting to compare.",
                "inter_token_latency_seconds",
            ),
            graph(
                "KV slots held by drafts",
                "They displace the users' cached prefixes, up to --spectre-draft-kv-share.",
                "none",
                {"{{instance}}": total("drafter_kv_tokens", by="instance")},
            ),
        ],
    ]


def _work() -> list[list[Panel]]:
    return [
        [
            graph(
                "Tokens computed for each target",
                "Per second, prompts included. A target is known by its credential's name.",
                "none",
                {"{{target}}": rate("drafted_rows", by="target")},
                stacked=True,
            ),
            graph(
                "Draft steps",
                "Per second. `shared` ones joined a batch of the users', which costs them least.",
                "none",
                {"{{kind}}": rate("drafter_steps", by="kind")},
                stacked=True,
            ),
            graph(
                "Use of time",
                "Summed over the drafters, so 100% is one of them at work all the time.",
                "percentunit",
                {
                    "users": rate("tenant_seconds", 'kind="own"'),
                    "drafting: {{kind}}": rate("drafter_seconds", by="kind"),
                },
                stacked=True,
            ),
        ]
    ]


def _load() -> list[list[Panel]]:
    return [
        [
            graph(
                "Requests held for targets",
                "By what they wait for. `idle` ones are drafted as far as was asked.",
                "none",
                {"{{state}}": total("drafter_requests", by="state")},
                stacked=True,
            ),
            graph(
                "Refusals by reason",
                "Per second. A fault is a bad message, or a connection with bad credentials.",
                "none",
                {"{{reason}}": rate("refusals", by="reason"), "fault": rate("peer_faults")},
                stacked=True,
            ),
        ],
        [states(), errors(), versions("targets")],
    ]

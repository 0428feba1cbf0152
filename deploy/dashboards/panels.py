"""The kinds of panel, and the frame, that both dashboards share."""

import string
from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as looks
from grafana_foundation_sdk.models import dashboard as models

from . import queries

Panel = stat.Panel | timeseries.Panel

GRID_WIDTH = 24
TAG = "sglang-spec"
_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
_ALL = models.VariableOption(text="All", value="$__all")


def figure(
    title: str,
    about: str,
    unit: str,
    query: str,
    colors: Mapping[float | None, str] | None = None,
    *,
    label: str = "",
    if_none: str = "no traffic",
) -> stat.Panel:
    """The latest value, or one for each value of `label`.

    `colors` maps each band's lower end to its color, None first.
    """
    steps = [models.Threshold(value=v, color=c) for v, c in (colors or {None: "text"}).items()]
    # Instant, so that an old value does not pass for the present one.
    target = prometheus.Dataquery().ref_id("A").expr(query).instant()
    panel = (
        stat.Panel()
        .title(title)
        .description(about)
        .datasource(_SOURCE)
        .unit(unit)
        .height(4)
        .no_value(if_none)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    )
    if label:
        target.legend_format("{{" + label + "}}")
        panel.text_mode(looks.BigValueTextMode.VALUE_AND_NAME)
    return panel.with_target(target)


def graph(
    title: str, about: str, unit: str, lines: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """`lines` maps a legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).placement(looks.LegendPlacement.BOTTOM)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(about)
        .datasource(_SOURCE)
        .unit(unit)
        .height(8)
        .axis_soft_min(0)
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(looks.TooltipDisplayMode.MULTI))
    )
    if stacked:
        panel.fill_opacity(40).stacking(common.StackingConfig().mode(looks.StackingMode.NORMAL))
    for letter, (name, query) in zip(string.ascii_uppercase, lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name))
    return panel


def states() -> timeseries.Panel:
    return graph(
        "Servers by state",
        "Set with POST /spectre. A drafter also pauses when it is told to stop.",
        "none",
        {"{{state}}": queries.total("state", by="state")},
        stacked=True,
    )


def errors() -> timeseries.Panel:
    return graph(
        "Errors in the plugin",
        "Per second. Each dropped the drafts at hand, and changed no answer. See the log.",
        "none",
        {"{{instance}}": queries.rate("errors", by="instance")},
    )


def versions(peers: str) -> timeseries.Panel:
    return graph(
        "Versions of sglang-spec",
        f"How many of these servers run each version, and of the {peers} that each one reaches.",
        "none",
        {
            "{{version}}": queries.total("build_info", 'peer=""', by="version"),
            f"{peers}: " + "{{version}}": queries.total("build_info", 'peer!=""', by="version"),
        },
    )


def latency(title: str, about: str, histogram: str) -> timeseries.Panel:
    ranks = {"median": 0.5, "99th percentile": 0.99}
    return graph(title, about, "s", {n: queries.quantile(r, histogram) for n, r in ranks.items()})


def board(
    role: str, marker: str, sections: Mapping[str, Sequence[Sequence[Panel]]]
) -> models.Dashboard:
    """Each section has lines of panels. `marker` is a series that only this role has."""
    builder = (
        dashboard.Dashboard(f"sglang-spec: {role}")
        .uid(f"sglang-spec-{role}")
        .tags([TAG])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("Other role")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags([TAG])
            .keep_time(True)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource").id("datasource").type("prometheus")
        )
    )
    for index, label in enumerate(queries.VARIABLES):
        earlier = ", ".join(queries.scope(*queries.VARIABLES[:index]))
        variable = (
            dashboard.QueryVariable(label)
            .id(label)
            .datasource(_SOURCE)
            .query(f"label_values({marker}{{{earlier}}}, {label})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .multi(True)
            .include_all(True)
            .current(_ALL)
        )
        # Outside Kubernetes there is no namespace. `All` jobs must stay a list of this role's own,
        # because both roles have SGLang's series.
        builder.with_variable(variable if label == "job" else variable.all_value(".*"))
    for title, lines in sections.items():
        builder.with_row(dashboard.Row(title))
        for line in lines:
            for panel in line:
                builder.with_panel(panel.span(GRID_WIDTH // len(line)))
    built = builder.build()
    for number, item in enumerate(built.panels or (), start=1):
        item.id_val = number
    return built

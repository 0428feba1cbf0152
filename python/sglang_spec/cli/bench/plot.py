"""Throughput against speed per user: one line for each arm, one point for each load."""

from pathlib import Path
from typing import Any

from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.summary import Row, decoding, end_to_end, per_user, summarize
from sglang_spec.cli.plots import figure_at


def draw(results: Results, path: Path) -> None:
    with figure_at(path) as figure:
        _draw(results, figure.subplots())


def _draw(results: Results, axes: Any) -> None:
    warm = results.settings.get("warm_cache")
    throughput = decoding if warm else end_to_end
    lines: dict[str, list[Row]] = {}
    for row in summarize(results):
        tenants = f", drafter {row.load.tenants:.0%} busy" if row.load.tenants else ""
        lines.setdefault(row.arm + tenants, []).append(row)
    for label, rows in lines.items():
        points = [
            (x.median, y.median, row.load)
            for row in sorted(rows, key=lambda row: row.load.rate or row.load.concurrency)
            if (x := row.spread(per_user)) and (y := row.spread(throughput))
        ]
        style = "o-" if rows[0].kind == "variant" else "s--"
        label = label.replace("$", r"\$")  # or it is read as mathematics
        axes.plot([p[0] for p in points], [p[1] for p in points], style, label=label)
        for speed, total, load in points:
            text = f"{load.rate:.3g}/s" if load.rate else str(load.concurrency)
            axes.annotate(text, (speed, total), (4, 4), textcoords="offset points", fontsize=7)
    axes.set_xlabel("Speed per user (tokens/s)")
    axes.set_ylabel(f"{'Decoding' if warm else 'End-to-end'} throughput (tokens/s)")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)

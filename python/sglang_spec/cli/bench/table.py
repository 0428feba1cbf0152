"""Results as tables."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from sglang_spec.cli import cores
from sglang_spec.cli.bench import caveats, metrics
from sglang_spec.cli.bench.metrics import Percentiles, ratio
from sglang_spec.cli.bench.results import Kind, Results, Run
from sglang_spec.cli.bench.summary import (
    Figure,
    Row,
    Spread,
    decoding,
    end_to_end,
    of_task,
    per_user,
    summarize,
    summed,
)
from sglang_spec.cli.client import wants_drafters
from sglang_spec.cli.terminal import say, show_table

_BASELINES: dict[Kind, str] = {"baseline": "same target", "total-baseline": "same total"}
_SPEEDS: dict[str, Figure] = {"decoding": decoding, "per user": per_user, "end to end": end_to_end}
_SPINNING = 0.2  # of a core
_WARM = 0.8  # share of prompt tokens that a warm cache should hold


def cell(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def show(results: Results, *, counters: bool = False) -> None:
    machine = results.machine
    say(f"\n{machine.get('cpu')}, {machine.get('cores')} cores; {results.started}")
    say(", ".join(f"{name} {version}" for name, version in results.versions.items()))
    rows = summarize(results)
    for load in dict.fromkeys(row.load for row in rows):
        group = [row for row in rows if row.load == load]
        size = f"requests: {len(group[0].runs[0].requests)}, repeats: {len(group[0].runs)}"
        say(f"\n== {load} ({size}) ==", "bold")
        _speeds(group)
        if variants := [row for row in group if row.kind == "variant"]:
            _speedups([row for row in group if row.kind in ("variant", "rival")])
            _sources(variants)
            if load.tenants:
                _tenants(variants)
            if counters:
                _counters(variants)
    _servers(results)
    say()
    for note in dict.fromkeys(_notes(results)):
        say(note, "yellow")
    _verdict(results)


def _ratios(title: str, header: Sequence[str], body: Sequence[Sequence[str]]) -> None:
    """A table that explains the marks in it."""
    show_table(title, header, body)
    words = {word for _, *cells in body for text in cells for word in text.split()}
    for mark in sorted(words & caveats.LEGEND.keys()):
        say(f"A ratio marked {mark} {caveats.LEGEND[mark]}.", "yellow")


def _marked(text: str, ratios: Iterable[float | None]) -> str:
    return text if text == "-" else f"{text} {caveats.noise(ratios)}".strip()


def _label(row: Row) -> str:
    """So that the caveat stays with a ratio that is quoted."""
    plain = row.targets and not caveats.speculated(summed(row.targets))
    return row.arm + (" (nothing speculated)" if plain else "")


def _drafted_share(run: Run) -> float | None:
    return caveats.drafted_share(run.target.counters) if run.target else None


def _spread(spread: Spread | None, unit: str = "") -> str:
    if spread is None:
        return "-"
    spec = ".2f" if spread.median < 100 else ".0f"
    span = f" ({spread.low:{spec}}-{spread.high:{spec}})" if spread.low < spread.high else ""
    return f"{spread.median:{spec}}{unit}{span}"


def _median(spread: Spread | None, unit: str = "") -> str:
    return cell(spread.median if spread else None, ".2f", unit)


def _ms(latency: Percentiles | None) -> str:
    if latency is None:
        return "-"
    spec = ".1f" if latency.median < 0.1 else ".0f"
    return f"{latency.median * 1e3:{spec}} / {latency.p99 * 1e3:{spec}}"


def _speeds(rows: Sequence[Row]) -> None:
    header = ["", "decoding\ntok/s", "per user\ntok/s", "end to end\ntok/s"]
    header += ["first token, ms\nmedian / p99", "per token, ms\nmedian / p99", "accept\nlength"]
    header += ["share of rounds\nwith drafts"]
    body = [
        [
            row.arm,
            _spread(row.spread(decoding)),
            _median(row.spread(per_user)),
            _median(row.spread(end_to_end)),
            _ms(metrics.ttft(row.timings) if row.runs[0].metrics.ttft_s else None),
            _ms(metrics.tpot(row.timings)),
            _median(row.spread(lambda run: run.metrics.accept_length)),
            _median(row.spread(_drafted_share)),
        ]
        for row in rows
    ]
    show_table("Speed: median (lowest-highest) of the repeats", header, body)


def _over(
    title: str,
    rows: Sequence[Row],
    over: Kind,
    figures: dict[str, Figure] = _SPEEDS,
    text: Callable[[Spread | None, str], str] = _spread,
) -> None:
    def speedup(row: Row, figure: Figure) -> str:
        return _marked(text(row.speedup(figure, over), "x"), row.ratios(figure, over))

    body = [[_label(row), *(speedup(row, figure) for figure in figures.values())] for row in rows]
    _ratios(title, ["", *figures], body)


def _speedups(rows: Sequence[Row]) -> None:
    for kind, hardware in _BASELINES.items():
        if base := next((run.arm for run in rows[0].baselines if run.kind == kind), None):
            _over(f"Speedup over {base}, {hardware} hardware", rows, kind)
    for rival in (row for row in rows if row.kind == "rival"):
        ours = [dataclasses.replace(x, baselines=rival.runs) for x in rows if x.kind == "variant"]
        _over(f"Speedup over {rival.arm}, same target hardware", ours, "rival")
    tasks = Counter(timing.task for timing in rows[0].runs[0].requests)
    if len(tasks) > 1:
        figures = {f"{task}\nn={count}": of_task(task) for task, count in tasks.items()}
        _over("Speedup per user by task, same target hardware", rows, "baseline", figures, _median)
    for row in rows:
        if plain := [t.counters for t in row.targets if not caveats.speculated(t.counters)]:
            where = f"{len(plain)} of {len(row.runs)} repeats ({caveats.why_plain(plain[-1])})"
            note = f"nothing was speculated in {where}, so their ratios are no gain from it"
            say(f"{row.arm}: {note}.", "yellow")


def _sources(rows: Sequence[Row]) -> None:
    """The target names its sources, so one of a later release is shown too."""
    body = []
    for row in rows:
        counters, output = summed(row.targets), sum(t.output_tokens for t in row.timings)
        for name, accepted in counters.items():
            if match := re.fullmatch(r"source_tokens\.(.+)\.accepted", name):
                verified = accepted + counters.get(f"source_tokens.{match[1]}.rejected", 0)
                shares = [cell(ratio(accepted, whole), ".0%") for whole in (verified, output)]
                if verified:
                    body.append([row.arm, match[1], f"{verified:.0f}", *shares])
    if body:
        header = ["", "source", "drafts\nverified", "accepted", "share of the\nanswers' tokens"]
        show_table("What each source of drafts brings, over all repeats", header, body)


def _tenants(rows: Sequence[Row]) -> None:
    body = []
    for row in rows:
        busy = row.spread(lambda run: run.tenants.busy_share if run.tenants else None)
        served = sum(len(run.tenants.requests) for run in row.runs if run.tenants)
        cells = [row.arm, cell(busy.median if busy else None, ".0%"), str(served)]
        for latency in (metrics.tpot, metrics.ttft):
            if pair := row.tenant_latency(latency):
                repeats = filter(None, (one.tenant_latency(latency) for one in row.repeats()))
                changes = zip(*(_change(*each) for each in (pair, *repeats)), strict=True)
                texts = (_marked(cell(pooled, ".2f", "x"), each) for pooled, *each in changes)
                cells += [_ms(pair[0]), " / ".join(texts)]
            else:
                cells += ["-", "-"]
        body.append(cells)
    against = "against\nno drafting"
    header = ["", "busy", "requests", "per token, ms\nmedian / p99", against]
    _ratios("The drafter's own users", [*header, "first token, ms\nmedian / p99", against], body)


def _change(ours: Percentiles, idle: Percentiles) -> tuple[float | None, float | None]:
    return ratio(ours.median, idle.median), ratio(ours.p99, idle.p99)


def _counters(rows: Sequence[Row]) -> None:
    columns = [dict(_server_figures(row)) for row in rows]
    names = sorted({name for column in columns for name in column})
    body = [[name, *(cell(column.get(name), ".6g") for column in columns)] for name in names]
    title = "Counters (summed over the repeats) and estimates (after the last)"
    show_table(title, ["", *(row.arm for row in rows)], body)


def _server_figures(row: Row) -> Iterator[tuple[str, float | None]]:
    drafters = enumerate(zip(*(run.drafters for run in row.runs), strict=False), 1)
    for server, reports in [("target", row.targets), *((f"drafter {n}", r) for n, r in drafters)]:
        yield from ((f"{server}: {name}", count) for name, count in summed(reports).items())
        for report in reports:
            yield from ((f"{server} estimates: {name}", x) for name, x in report.estimates.items())


def _servers(results: Results) -> None:
    body = [
        [
            name,
            server.model,
            cores.spell(server.cores or ()) or "-",
            cell(ratio(server.resident_bytes, 1e9), ".2f"),
            cell(server.idle_cores, ".0%"),
        ]
        for name, server in results.servers.items()
    ]
    show_table("Servers", ["", "model", "cores", "resident, GB", "CPU when idle"], body)


def _notes(results: Results) -> Iterator[str]:
    if not results.complete:
        yield "The benchmark did not finish: these are the runs that did."
    if warm := results.settings.get("warm_cache"):
        yield "Prompts were cached, so there is no end-to-end figure or time to first token."
    for name, server in results.servers.items():
        if (server.idle_cores or 0) > _SPINNING:
            yield f"{name} is busy when idle, which slows its neighbours: try --sleep-on-idle."
    for run in results.runs:
        where = f"{run.arm}, {run.load}"
        if run.metrics.decode_tokens_per_s is None and run.metrics.decode_coverage is not None:
            yield f"{where}: prefills held up most of the decoding. Use --warm-cache to time it."
        if warm and (run.metrics.cached_share or 0) < _WARM:
            yield f"{where}: the prompts did not stay cached, so prefills count as decoding."
        target = run.target if run.kind == "variant" else None
        if target and not target.drafters_up and wants_drafters(target.estimates):
            yield f"{where}: no drafter was up at the end of a run."


def _verdict(results: Results) -> None:
    for run in results.runs:
        if mismatches := run.all_mismatches:
            some = ", ".join(f"{m.request} after {m.position} tokens" for m in mismatches[:3])
            where = f"{run.arm}, {run.load}, repeat {run.repeat + 1}"
            say(f"Outputs DIFFER from the baseline's ({len(mismatches)}) in {where}: {some}", "red")
    if results.runs and results.outputs_equal:
        but = " but a rival's" * any(run.all_mismatches for run in results.runs)
        say(f"Outputs equal the baseline's in every run{but}.", "bold green")

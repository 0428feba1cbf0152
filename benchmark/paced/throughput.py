"""The target's throughput in each case, over the device alone and over stock SGLang."""

import argparse
import statistics
import time
from pathlib import Path

import msgspec

from sglang_spec.cli import plots
from sglang_spec.cli.client import Client
from sglang_spec.cli.terminal import say, show_table

from . import users
from .rig import Rig, total

# In the order in which they run. `gone` is last, since a drafter takes a minute to come back.
CASES = ("stock", "on", "paused", "penalty", "sampled", "memory", "tenants", "gone")
_SAMPLING = {
    "penalty": {"repetition_penalty": 1.05},
    "sampled": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
}
_DRAWN = {
    "on": "Greedy",
    "sampled": "Sampled",
    "tenants": "Greedy, while the drafter has four steady users",
    "stock": "Stock SGLang",
}
_USERS, _USERS_ALONE_S = 4, 4


class Row(msgspec.Struct, omit_defaults=True):
    case: str
    batch: int
    speedup: float  # over the device alone: the median, the lowest and the highest
    low: float
    high: float
    accept_length: float
    of_stock: float | None = None
    gap_ms: float | None = None  # for each round, and one that verifies no draft may have none
    wait_ms: float | None = None
    drafted_share: float | None = None  # of the rounds
    users_speed: float | None = None  # of the drafter's own, as a share of a stock server's


def measure(rig: Rig, args: argparse.Namespace) -> list[Row]:
    baselines = {"stock": rig.stock, "tenants": rig.small}
    rig.bring_up(*(server for case, server in baselines.items() if case in args.cases))
    rows: list[Row] = []
    for case in sorted(args.cases, key=CASES.index):
        _enter(rig, case)
        for batch in args.batches:
            measure_row = _measure_beside_users if case == "tenants" else _measure_one
            rows.append(row := measure_row(rig, case, batch, args))
            if stock := next((r for r in rows if (r.case, r.batch) == ("stock", batch)), None):
                row.of_stock = row.speedup / stock.speedup
            say(f"Simulated: {case} at batch {batch} gives {row.speedup:.2f}x", stderr=True)
    return rows


def _measure_beside_users(rig: Rig, case: str, batch: int, args: argparse.Namespace) -> Row:
    """Their stock server is timed just before and after, because the machine drifts."""
    usual = users.alone(rig.small, _USERS, _USERS_ALONE_S)
    with users.steady(rig.drafter, _USERS) as waits:
        row = _measure_one(rig, case, batch, args)
    usual += users.alone(rig.small, _USERS, _USERS_ALONE_S)
    row.users_speed = _answer_s(usual) / _answer_s(waits)
    return row


def _answer_s(waits: list[users.Waits]) -> float:
    return statistics.median(w.first_token_s + (users.TOKENS - 1) * w.token_s for w in waits)


def _enter(rig: Rig, case: str) -> None:
    target = Client(rig.target.url)
    target.configure({"state": "paused" if case == "paused" else "on"})
    target.configure({"memory": "shared" if case == "memory" else "off"})
    if case == "gone":
        rig.drafter.stop()
        while any(link.up for link in target.require("target").drafters):
            time.sleep(0.2)


def _measure_one(rig: Rig, case: str, batch: int, args: argparse.Namespace) -> Row:
    server, target = rig.stock if case == "stock" else rig.target, Client(rig.target.url)
    sampling = _SAMPLING.get(case, {})
    rig.run(server, batch, args.tokens, **sampling)  # the policies settle
    before = target.require("target")
    runs = [rig.run(server, batch, args.tokens, **sampling) for _ in range(args.repeats)]
    counters = target.require("target").counted_since(before)
    speedups, lengths = zip(*runs, strict=True)
    spread = statistics.median(speedups), min(speedups), max(speedups)
    row = Row(case, batch, *spread, statistics.mean(lengths))
    if rounds := total(counters, "rounds"):
        row.gap_ms = 1e3 * counters["round_seconds.gap"] / rounds
        row.wait_ms = 1e3 * counters["round_seconds.wait"] / rounds
        row.drafted_share = 1 - counters["rounds.plain"] / rounds
    return row


def show(rows: list[Row]) -> None:
    header = ("Case", "Batch", "Over the device alone", "Of stock", "Accept length")
    header += ("Gap, ms", "Wait, ms", "Rounds with drafts", "Users' speed")
    lines = []
    for row in rows:
        figures = (row.of_stock, row.accept_length, row.gap_ms, row.wait_ms, row.drafted_share)
        cells = ("" if x is None else f"{x:.2f}" for x in (*figures, row.users_speed))
        speedup = f"{row.speedup:.2f}x ({row.low:.2f}-{row.high:.2f})"
        lines.append((row.case, str(row.batch), speedup, *cells))
    show_table("Throughput (simulated)", header, lines)


def draw(rows: list[Row], path: Path) -> None:
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        for case, label in _DRAWN.items():
            if places := [(row.batch, row.speedup) for row in rows if row.case == case]:
                axes.plot(*zip(*places, strict=True), "o-", label=label)
        axes.set(title="Real servers on a simulated GPU", xlabel="Requests at once")
        axes.set(ylabel="Throughput over plain decoding", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()

"""What the target gains for each allowance, and what the drafter's own users lose for it."""

import argparse
import itertools
import statistics
from pathlib import Path

import msgspec

from sglang_spec.cli import plots
from sglang_spec.cli.client import Client
from sglang_spec.cli.terminal import say, show_table

from . import users
from .rig import Rig

_STOCK_S = 4


class Point(msgspec.Struct):
    users: int
    allowance: float
    speedup: float  # the target's, over the device alone
    first_token_slowdown: float  # the users', against a stock server
    token_slowdown: float


def measure(rig: Rig, args: argparse.Namespace) -> list[Point]:
    rig.bring_up(rig.small)
    drafter, points = Client(rig.drafter.url), []
    settings = drafter.require("draft").settings
    for count in args.users:
        # The stock server is timed on both sides of the sweep, because the machine drifts.
        usual = users.alone(rig.small, count, _STOCK_S)
        results = [_at_allowance(rig, count, allowance, args) for allowance in args.allowances]
        usual += users.alone(rig.small, count, _STOCK_S)
        for allowance, (speedup, waits) in zip(args.allowances, results, strict=True):
            points.append(Point(count, allowance, speedup, *users.slowdowns(waits, usual)))
    drafter.configure(settings)
    return points


def _at_allowance(
    rig: Rig, count: int, allowance: float, args: argparse.Namespace
) -> tuple[float, list[users.Waits]]:
    Client(rig.drafter.url).configure({"tenant_slowdown": allowance})
    with users.steady(rig.drafter, count) as waits:
        rig.run(rig.target, args.sweep_batch, max(2, args.tokens // 2))  # the policies settle
        settled = len(waits)
        runs = [rig.run(rig.target, args.sweep_batch, args.tokens) for _ in range(args.repeats)]
    speedup = statistics.median(run.speedup for run in runs)
    say(f"Simulated: {count} users who allow {allowance:.0%} give {speedup:.2f}x", stderr=True)
    return speedup, waits[settled:]


def show(points: list[Point]) -> None:
    header = ("Users", "Allowance", "Target's speedup", "Users: each token", "First token")
    rows = [
        (
            *(str(p.users), f"{p.allowance:.0%}", f"{p.speedup:.2f}x"),
            *(f"{p.token_slowdown:+.1%}", f"{p.first_token_slowdown:+.1%}"),
        )
        for p in points
    ]
    show_table("Drafting beside steady users (simulated)", header, rows)


def draw(points: list[Point], batch: int, path: Path) -> None:
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        for count, group in itertools.groupby(points, lambda point: point.users):
            places = {p.allowance: (100 * p.token_slowdown, p.speedup) for p in group}
            label = f"{count} user{'s' * (count > 1)}"
            axes.plot(*zip(*places.values(), strict=True), "o-", label=label)
            for allowance, place in places.items():
                axes.annotate(f"{allowance:g}", place, (4, -11), textcoords="offset points", size=8)
        axes.set(
            title="Simulated. Each point is marked with its --spectre-tenant-slowdown.",
            xlabel="Slowdown of the drafter's own users, for each token (%)",
            ylabel=f"The target's speedup at batch {batch}",
        )
        axes.grid(alpha=0.3)
        axes.legend()

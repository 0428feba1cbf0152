"""What the target gains for each allowance, and what the drafter's own users lose for it."""

import argparse
import functools
import itertools
import statistics
from pathlib import Path

import msgspec

from sglang_spec.cli import plots
from sglang_spec.cli.client import Client
from sglang_spec.cli.terminal import say, show_table

from . import users
from .device import local_rival
from .rig import Rig


class Point(msgspec.Struct):
    users: int
    allowance: float
    speedup: float  # the target's, over the device alone
    first_token_slowdown: float  # the users', against a stock server
    token_slowdown: float


def measure(rig: Rig, args: argparse.Namespace) -> list[Point]:
    rig.bring_up(rig.small)
    pair, points = rig.pairs[0], []
    drafter = Client(pair.drafter.url)
    settings = drafter.require("draft").settings
    run = functools.partial(rig.run, pair.target, args.sweep_batch, args.tokens)
    for count, allowance in itertools.product(args.users, args.allowances):
        drafter.configure({"tenant_slowdown": allowance})
        repeats = [
            users.beside(rig, pair.drafter, users.Users(count), run) for _ in range(args.repeats)
        ]
        figures = zip(
            *((result.speedup, *slowdown[:2]) for result, slowdown in repeats), strict=True
        )
        points.append(Point(count, allowance, *map(statistics.median, figures)))
        say(msgspec.json.encode(points[-1]).decode(), stderr=True)
    drafter.configure(settings)
    return points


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


def draw(points: list[Point], rig: Rig, batch: int, path: Path) -> None:
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        for count, group in itertools.groupby(points, lambda point: point.users):
            places = {p.allowance: (100 * p.token_slowdown, p.speedup) for p in group}
            label = f"{count} user{'s' * (count > 1)}"
            axes.plot(*zip(*places.values(), strict=True), "o-", label=label)
            for allowance, place in places.items():
                axes.annotate(f"{allowance:g}", place, (4, -11), textcoords="offset points", size=8)
        rival, _ = local_rival(rig.device, rig.small_device, batch, rig.context)
        axes.axhline(rival, c="k", ls="--", label="The small model on the target's GPU (computed)")
        axes.set(
            title="Simulated. Each point is marked with its --spectre-tenant-slowdown.",
            xlabel="Slowdown of the drafter's own users, for each token (%)",
            ylabel=f"The target's speedup at batch {batch}",
        )
        axes.grid(alpha=0.3)
        axes.legend()

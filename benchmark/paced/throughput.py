"""The target's decoding speed in each case, over the device alone and over the local rival."""

import argparse
import collections
import functools
import statistics
import time
from pathlib import Path

import msgspec

from sglang_spec.cli import plots
from sglang_spec.cli.client import Client
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import say, show_table

from . import users
from .device import best_beside_users, local_rival
from .rig import Pair, Rig, Run, total

# In the order in which they run. `gone` is last, since a drafter takes a minute to come back.
CASES = (
    *("stock", "standalone", "on", "parallel", "ordinary", "paused"),
    *("penalty", "sampled", "visitors", "tenants", "gone"),
)
_SETTINGS = {
    "parallel": {"mode": "parallel"},
    "ordinary": {"mode": "ordinary"},
    "paused": {"state": "paused"},
}
_SAMPLING = {
    "penalty": {"repetition_penalty": 1.05},
    "sampled": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
}
_USERS = {"tenants": users.Users(4), "visitors": users.Users(4, busy_share=0.3)}
_DRAWN = {
    "on": ("Greedy", "o-"),
    "sampled": ("Sampled", "o-"),
    "tenants": ("Greedy, while the drafter has four steady users", "o-"),
    "standalone": ("The small model on the target's GPU, greedy (stock STANDALONE)", "ko--"),
    "stock": ("Stock SGLang", "o-"),
}


class Row(msgspec.Struct, omit_defaults=True):
    case: str
    checkout: str
    batch: int
    speedup: float  # over the device alone: the median, the lowest and the highest
    low: float
    high: float
    rival: float  # the same figure for STANDALONE, computed
    accept_length: float
    best_beside_users: float | None = None  # computed
    verify_ms: float | None = None  # for each round
    gap_ms: float | None = None
    wait_ms: float | None = None
    drafted_share: float | None = None  # of the rounds
    draft_step_ms: float | None = None  # of those that the drafter takes alone
    token_slowdowns: list[float] = []  # of the drafter's own users, in each repeat
    first_token_slowdowns: list[float] = []
    busy_shares: list[float] = []


class _Trial:
    """One server's repeats of one case at one load."""

    def __init__(self, rig: Rig, case: str, batch: int, server: Server, pair: Pair | None) -> None:
        self._rig, self._case, self._batch, self._server, self._pair = (
            rig,
            case,
            batch,
            server,
            pair,
        )
        self._runs: list[Run] = []
        self._slowdowns: list[users.Slowdown] = []
        self._counters = collections.Counter[str]()

    def repeat(self, tokens: int, *, counts: bool = True) -> None:
        rig, case, pair = self._rig, self._case, self._pair
        run = functools.partial(
            rig.run, self._server, self._batch, tokens, **_SAMPLING.get(case, {})
        )
        clients = [Client(s.url) for s in (pair.target, pair.drafter) if s.running] if pair else []
        before = [client.status() for client in clients]
        if not counts:
            run()
        elif pair and case in _USERS:
            result, slowdown = users.beside(rig, pair.drafter, _USERS[case], run)
            self._runs.append(result)
            self._slowdowns.append(slowdown)
        else:
            self._runs.append(run())
        for client, earlier in zip(clients, before, strict=True) if counts else ():
            self._counters.update(client.status().counted_since(earlier))

    def row(self) -> Row:
        rig, counters, speedups = self._rig, self._counters, [run.speedup for run in self._runs]
        row = Row(
            *(self._case, self._pair.name if self._pair else "", self._batch),
            *(statistics.median(speedups), min(speedups), max(speedups)),
            rival=local_rival(rig.device, rig.small_device, self._batch, rig.context)[0],
            accept_length=statistics.mean(run.accept_length for run in self._runs),
            token_slowdowns=[slowdown.token for slowdown in self._slowdowns],
            first_token_slowdowns=[slowdown.first_token for slowdown in self._slowdowns],
            busy_shares=[slowdown.busy_share for slowdown in self._slowdowns],
        )
        if self._case == "tenants":
            devices = rig.device, rig.small_device
            row.best_beside_users = best_beside_users(*devices, self._batch, rig.context)
        if rounds := total(counters, "rounds"):
            row.verify_ms, row.gap_ms, row.wait_ms = (
                1e3 * counters[f"round_seconds.{x}"] / rounds for x in ("verify", "gap", "wait")
            )
            row.drafted_share = 1 - counters["rounds.plain"] / rounds
        if steps := counters["drafter_steps.alone"]:
            row.draft_step_ms = 1e3 * counters["drafter_seconds.alone"] / steps
        return row


def measure(rig: Rig, args: argparse.Namespace) -> list[Row]:
    stock = {"stock": dict.fromkeys(args.batches, rig.stock)}
    if "standalone" in args.cases:
        stock["standalone"] = {batch: rig.standalone(batch) for batch in args.batches}
    baselines = {s for case in stock.keys() & args.cases for s in stock[case].values()}
    rig.bring_up(*baselines, *[rig.small] * bool(_USERS.keys() & args.cases))
    rows: list[Row] = []
    for case in sorted(args.cases, key=CASES.index):
        for pair in rig.pairs:
            _enter(pair, case)
        for batch in args.batches:
            trials = [_Trial(rig, case, batch, pair.target, pair) for pair in rig.pairs]
            if case in stock:
                trials = [_Trial(rig, case, batch, stock[case][batch], None)]
            # A real GPU's plain step does not drift, and its time is dear.
            is_steady = "target" in args.gpu and case in ("stock", "paused")
            for repeat in range(-args.settle, 1 if is_steady else args.repeats):
                for trial in trials:
                    trial.repeat(args.tokens, counts=repeat >= 0)
            for trial in trials:
                rows.append(trial.row())
                say(msgspec.json.encode(rows[-1]).decode(), stderr=True)
    return rows


def _enter(pair: Pair, case: str) -> None:
    target = Client(pair.target.url)
    target.configure({"state": "on", "mode": "auto"} | _SETTINGS.get(case, {}))
    if case == "gone":
        pair.drafter.stop()
        while any(link.up for link in target.require("target").drafters):
            time.sleep(0.2)


def show(rows: list[Row]) -> None:
    header = ("Case", "Batch", "Over the device alone", "Local rival", "Over it", "Accept length")
    header += ("Verify, ms", "Gap, ms", "Wait, ms", "Rounds with drafts", "Draft step, ms")
    header += ("Users: each token", "First token", "Busy")
    lines = []
    for row in rows:
        figures = (row.rival, row.speedup / row.rival, row.accept_length, row.verify_ms)
        figures += (row.gap_ms, row.wait_ms, row.drafted_share, row.draft_step_ms)
        slowdowns = row.token_slowdowns, row.first_token_slowdowns
        lines.append(
            (
                *(f"{row.case} {row.checkout}".strip(), str(row.batch)),
                f"{row.speedup:.2f}x ({row.low:.2f}-{row.high:.2f})",
                *("" if x is None else f"{x:.2f}" for x in figures),
                *(f"{min(x):+.0%} to {max(x):+.0%}" if x else "" for x in slowdowns),
                f"{statistics.mean(row.busy_shares):.0%}" if row.busy_shares else "",
            )
        )
    show_table("Decoding, over the simulated device", header, lines)


def draw(rows: list[Row], path: Path, *, is_real: bool) -> None:
    """A real GPU's figures stand over stock SGLang's on it."""
    own = [row for row in rows if not row.checkout]
    plain = {row.batch: row.speedup for row in own if is_real and row.case == "stock"}
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        for case, (label, style) in _DRAWN.items():
            places = [(r.batch, r.speedup / plain.get(r.batch, 1)) for r in own if r.case == case]
            if places:
                axes.plot(*zip(*places, strict=True), style, label=label)
        if not is_real:
            rivals = sorted({row.batch: row.rival for row in own}.items())
            label = "The small model on the target's GPU (computed)"
            axes.plot(*zip(*rivals, strict=True), "k--", label=label)
        title = "A real GPU, with scripted text" if is_real else "Real servers on a simulated GPU"
        axes.set(title=title, xlabel="Requests at once")
        axes.set(ylabel="Decoding speed over plain decoding's", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()

"""The plots and pooled figures of docs/benchmarks.md, from the results of `figures.py`."""

import argparse
import collections
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from sglang_spec.cli.bench import plot
from sglang_spec.cli.bench.results import Results, Run
from sglang_spec.cli.bench.summary import summarize
from sglang_spec.policy.target.round_stats import BINS


class Terms(NamedTuple):
    """Of the formula in docs/how-it-works.md, as means over a run's rounds."""

    batch: float
    length: float
    rollback_share: float
    verify_s: float  # with the gap before it
    wait_s: float

    @classmethod
    def of(cls, run: Run) -> "Terms":
        counters = run.target.counters
        rounds = sum(n for name, n in counters.items() if name.startswith("rounds."))
        rolled_back = counters["request_rounds.rolled_back"]
        requests = rolled_back + counters["request_rounds.ahead"]
        return cls(
            requests / rounds,
            1 + counters["draft_tokens.accepted"] / requests,
            rolled_back / requests,
            (counters["round_seconds.verify"] + counters.get("round_seconds.gap", 0)) / rounds,
            counters["round_seconds.wait"] / rounds,
        )


def joined(folder: Path, experiment: str) -> Results:
    first, *others = map(Results.read, sorted(folder.glob(f"{experiment}-*.json")))
    first.runs += [run for results in others for run in results.runs]
    return first


def predictions(results: Results) -> Iterator[tuple[str, float, float]]:
    """Each fixed mode's run, with its predicted and its measured tokens a second.

    L is the mean of the ordinary runs, and W their wait with no added round trip, plus that.
    B, T and r are the run's own.
    """
    bases = {run.load: Terms.of(run) for run in results.runs if run.arm == "ordinary@0"}
    for run in results.runs:
        mode, _, delay_ms = run.arm.partition("@")
        if mode not in ("ordinary", "parallel"):
            continue
        alike = (r for r in results.runs if r.load == run.load and r.arm.startswith("ordinary"))
        length, own = statistics.mean(Terms.of(r).length for r in alike), Terms.of(run)
        if mode == "ordinary":
            each = length / (own.verify_s + bases[run.load].wait_s + float(delay_ms) / 1e3)
        else:
            each = (length - own.rollback_share * (length - 1)) / own.verify_s
        yield mode, own.batch * each, run.metrics.decode_tokens_per_s


def draw_modes(results: Results, path: Path) -> None:
    points = list(predictions(results))
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.subplots()
    for mode, marker in (("ordinary", "o"), ("parallel", "^")):
        own = [point[1:] for point in points if point[0] == mode]
        axes.plot(*zip(*own, strict=True), marker, label=mode)
        errors = [predicted / measured - 1 for predicted, measured in own]
        print(f"{mode}: predictions are off by {min(errors):+.0%} to {max(errors):+.0%}")
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="Predicted (tokens/s)", ylabel="Measured (tokens/s)", aspect="equal")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def show_speedups(title: str, results: Results) -> None:
    rows = sorted(summarize(results), key=lambda row: row.load.concurrency)
    cells = collections.defaultdict(list)
    for row in rows:
        if row.kind == "variant" and (s := row.speedup()):
            spread = f" ({s.low:.2f}-{s.high:.2f})" if len(row.runs) > 1 else ""
            cells[row.arm].append(f"{s.median:.2f}{spread}")
    users = [str(row.load.concurrency) for row in rows if row.kind == "baseline"]
    for name, line in {title: users, **cells}.items():
        print("|", " | ".join([name, *line]), "|")


def show_accuracy(runs: list[Run]) -> None:
    """Each forecast was made before its outcome was known, so the prompts count as unseen."""
    totals = collections.Counter()
    for run in runs:
        totals.update(run.target.counters)
    bins = [
        [totals[f"calibration_tokens.{n}.{kind}"] for kind in ("promised", "accepted", "rejected")]
        for n in range(BINS)
    ]
    verified = sum(accepted + rejected for _, accepted, rejected in bins)
    error = sum(abs(promised - accepted) for promised, accepted, _ in bins) / verified
    print(f"Calibration error {error:.1%}, over {verified:.0f} verified tokens")
    print(f"Cost model's error {totals['cost_error_seconds'] / totals['round_seconds.verify']:.1%}")
    for source in ("remote", "both", "lookup"):
        accepted, rejected = (
            totals[f"source_tokens.{source}.{outcome}"] for outcome in ("accepted", "rejected")
        )
        share = accepted / totals["draft_tokens.accepted"]
        print(
            f"{source}: {share:.0%} of accepted tokens, {accepted:.0f} of {accepted + rejected:.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/figures"))
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    draw_modes(joined(args.results, "modes"), args.out / "modes.png")
    plot.draw(joined(args.results, "load"), args.out / "load.png")
    for sweep in sorted({path.stem.rpartition("-")[0] for path in args.results.glob("*-[0-9]*")}):
        show_speedups(sweep, joined(args.results, sweep))
    runs = [run for path in args.results.glob("*.json") for run in Results.read(path).runs]
    show_accuracy([run for run in runs if run.arm.partition("@")[0] in ("auto", "default")])


if __name__ == "__main__":
    main()

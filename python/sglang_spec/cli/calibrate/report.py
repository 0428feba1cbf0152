"""Shows a calibration: as a table, and as accuracy against speed."""

from collections.abc import Sequence
from pathlib import Path

from sglang_spec.cli import plots
from sglang_spec.cli.calibrate.choice import Point, Tally
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.config.parse import SCORES


def accuracy(tally: Tally) -> str:
    low, high = tally.accuracy_interval
    return f"{tally.right / tally.count:.0%} ({low:.0%}-{high:.0%})"


def show(own: Tally, points: Sequence[Point], plot: Path) -> None:
    header = ("Score", "Threshold", "Judged", "Accuracy", "Lost", "Gained", "Loss at most", "Speed")
    rows = [("exact path", "", "0%", accuracy(own), "", "", "", "1.00x")]
    rows += [
        (
            *(p.setting.score, f"{p.setting.threshold:g}", f"{p.judged_share:.0%}"),
            *(accuracy(p.tally), str(p.tally.lost), str(p.tally.gained)),
            *(f"{p.tally.loss_bound:.1%}", f"{p.speedup:.2f}x"),
        )
        for p in points
    ]
    show_table(f"{own.count} examples; speed is estimated, over exact speculation", header, rows)
    if plots.can_draw():
        _draw(own, points, plot)
    else:
        say(f"For a plot: {plots.INSTALL}.", stderr=True)


def _draw(own: Tally, points: Sequence[Point], path: Path) -> None:
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        axes.axhspan(*own.accuracy_interval, color="0.9")
        axes.plot([1], [own.right / own.count], "ks", label="exact speculation")
        for score in SCORES:
            row = [point for point in points if point.setting.score == score]
            places = [(p.speedup, p.tally.right / p.tally.count) for p in row]
            axes.plot([x for x, _ in places], [y for _, y in places], "o-", label=score)
            for point, place in zip(row, places, strict=True):
                text = f"{point.setting.threshold:.3g}"
                axes.annotate(text, place, (4, 4), textcoords="offset points", fontsize=7)
        axes.set_xlabel("Estimated speed over exact speculation")
        axes.set_ylabel("Accuracy (grey: the exact path's interval)")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)

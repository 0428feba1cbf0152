"""What a finished head is worth, on answers that neither trained nor calibrated it."""

import statistics
from pathlib import Path

import torch

from sglang_spec.cli import plots
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.cli.train.run import Output
from sglang_spec.dspark import checkpoint
from sglang_spec.dspark.drafting import Drafting
from sglang_spec.dspark.evaluation import Rounds, Weights, uncalibrated
from sglang_spec.policy.cost import CostModel, read_profile
from sglang_spec.verify.device import Stopwatch

_CONTEXT = 256


def publish(
    output: Output,
    rounds: Rounds,
    untrained: float,
    answers: dict[str, int],
    profile: Path,
    device: torch.device,
) -> None:
    """It loads the head from its files, as a server will."""
    head, notes = checkpoint.load(output.folder)
    raw, fitted = uncalibrated(head.config.block_size), notes.calibration
    errors = rounds.calibration_error(raw), rounds.calibration_error(fitted)
    speedup = _speedup(rounds, Drafting(head, notes, str(device)), profile, device)
    rows = zip(rounds.by_position(), rounds.accepted.mean(0).tolist(), strict=True)
    show_table(
        f"{len(rounds.accepted)} greedy rounds in {answers['testing']} held-out answers",
        ("Position", "Accepted, if reached", "Accepted, of all rounds"),
        [(str(i), f"{given:.0%}", f"{overall:.0%}") for i, (given, overall) in enumerate(rows, 1)],
    )
    say(f"Accepted length: {rounds.accept_length():.2f} ({untrained:.2f} before training)")
    say(f"Calibration error: {errors[1]:.1%} ({errors[0]:.1%} before calibration)")
    if speedup:
        say(f"Expected speedup at one request, from chains alone: {speedup:.2f}x (estimated)")
    report = {
        "answers": answers,
        "accept_length": rounds.accept_length(),
        "untrained_accept_length": untrained,
        "by_position": rounds.by_position(),
        "calibration_error": errors[1],
        "uncalibrated_error": errors[0],
        "reliability": rounds.reliability(fitted),
        "expected_speedup": speedup,
    }
    output.write_report(report)
    if plots.can_draw():
        _draw(rounds, {"as trained": raw, "calibrated": fitted}, output.folder / "calibration.png")
    else:
        say(f"For a plot of the calibration: {plots.INSTALL}.", stderr=True)


def _speedup(
    rounds: Rounds, drafting: Drafting, profile: Path, device: torch.device
) -> float | None:
    """At the best fixed length, from the server's measured step costs and the head's own time."""
    try:
        cost = CostModel(read_profile(profile.read_bytes()))
    except (OSError, ValueError):
        return None
    drafting.reserve(_CONTEXT)
    table, size = torch.arange(_CONTEXT, device=device)[None], drafting.config.block_size
    ends, times = torch.tensor([[0, _CONTEXT, 0]], device=device), []
    for _ in range(9):
        with Stopwatch(device) as stopwatch:
            drafting.launch(table, ends, _CONTEXT, [None], size, 0.0)
        times.append(stopwatch.wait())
    head_s, plain_s = statistics.median(times), cost.time([_CONTEXT], [0])
    return max(
        rounds.accept_length(drafts) * plain_s / (cost.time([_CONTEXT], [drafts]) + head_s)
        for drafts in range(1, size + 1)
    )


def _draw(rounds: Rounds, calibrations: dict[str, Weights], path: Path) -> None:
    with plots.figure_at(path) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], "k:", linewidth=1)
        for label, weights in calibrations.items():
            told, true, _ = zip(*rounds.reliability(weights), strict=True)
            axes.plot(told, true, "o-", label=label)
        axes.set_xlabel("Predicted chance that a token and all before it are accepted")
        axes.set_ylabel("Share accepted")
        axes.grid(alpha=0.3)
        axes.legend()

"""Figures, for which matplotlib is optional."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.files import check_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
INSTALL = "pip install 'sglang-spec[plot]'"


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check(path: Path) -> None:
    """Finds what would stop a plot, before the long work rather than after."""
    if not can_draw():
        raise CommandError(f"--plot needs matplotlib: {INSTALL}.")
    if path.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"--plot takes a file that ends in {', '.join(_SUFFIXES)}.")
    check_writable(path)


@contextlib.contextmanager
def figure_at(path: Path) -> Iterator["Figure"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    yield figure
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None

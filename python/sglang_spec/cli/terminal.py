"""Results go to standard output, progress to standard error, and foreign text stays text."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

# Control characters but tab and newline, bidirectional overrides, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HEARTBEAT_S = 20


def printable(text: str) -> str:
    """Spells out the characters that would drive a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "", *, end: str = "\n", stderr: bool = False) -> None:
    console = Console(stderr=stderr)
    console.print(_text(console, text, style), end=end, soft_wrap=True)


def _text(console: Console, text: str, style: str = "") -> Text:
    encoded = printable(text).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints at full width: a wrapped line is better than a number that is cut short."""
    console = Console(width=1000)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(_text(console, name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(_text(console, cell) for cell in row))
    say(f"\n{title}", "bold")
    console.print(table)


@contextlib.contextmanager
def progress(label: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Shows that a wait is alive: a line that counts on a terminal, else a line now and then."""
    started = time.monotonic()

    def line() -> str:
        parts = [label, f"{time.monotonic() - started:.0f} s", detail()]
        return printable(", ".join(filter(None, parts)))

    console = Console(stderr=True)
    if console.is_terminal and not console.is_dumb_terminal:
        # Seldom, since we share cores with the servers that we time.
        with Live(
            console=console,
            get_renderable=lambda: Text(line(), no_wrap=True, overflow="ellipsis"),
            refresh_per_second=2,
            transient=True,
        ):
            yield
    else:
        say(f"{label} ...", stderr=True)
        with _heartbeat(line):
            yield


@contextlib.contextmanager
def _heartbeat(line: Callable[[], str]) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            say(f"  {line()}", stderr=True)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()

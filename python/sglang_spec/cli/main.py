"""The entry point: a table of subcommands, and what they share on the way out."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from sglang_spec import __version__
from sglang_spec.cli import demo, doctor
from sglang_spec.cli.bench import command as bench
from sglang_spec.cli.calibrate import command as calibrate
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.plan import command as plan
from sglang_spec.cli.terminal import printable
from sglang_spec.cli.train import command as train

# Each has a docstring, `add_arguments(parser)` and `run(args) -> int`.
COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "bench": bench,
    "plan": plan,
    "doctor": doctor,
    "calibrate": calibrate,
    "train": train,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sglang-spec", description="Speculative decoding for SGLang with remote drafters."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with _unwind_on(signal.SIGTERM), _unwind_on(signal.SIGHUP):
            status: int = COMMANDS[args.command].run(args)
            return status
    except CommandError as error:
        print(f"sglang-spec {args.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


@contextlib.contextmanager
def _unwind_on(number: signal.Signals) -> Iterator[None]:
    """Lets `finally` blocks restore the terminal and the settings of servers that are not ours."""
    before = signal.getsignal(number)
    if before != signal.SIG_IGN:  # as under nohup
        signal.signal(number, lambda *_: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(number, before)

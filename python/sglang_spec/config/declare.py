"""Declares an option once, as a dataclass field, and derives its flag from that."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

T = TypeVar("T")
Role = Literal["target", "draft"]


class ConfigError(ValueError):
    """A launch that cannot work. The message says what to change."""


@dataclasses.dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    name: str
    default: Any
    help: str
    parse: Callable[[str], Any] | None  # None for a switch
    metavar: str | None
    role: Role | None  # None if both roles take it

    @property
    def spelling(self) -> str:
        return "--spectre-" + self.name.replace("_", "-")

    @property
    def dest(self) -> str:
        return f"spectre_{self.name}"


def option(
    default: T,
    help: str,
    metavar: str | None = None,
    *,
    parse: Callable[[str], Any] = str,
    within: tuple[float, float] | None = None,
) -> T:
    """A field that is also the flag `--spectre-<field>`.

    Its type says what the flag takes: a bool is a switch, a Literal one of its words, and a number
    one `within` these bounds. Any other needs a `metavar`. `parse` raises ValueError on bad text.
    """
    return dataclasses.field(default=default, metadata={"flag": (help, metavar, parse, within)})


def _one_of(words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words.split("|"):
            raise ValueError(f"expected {words}, got {text!r}")
        return text

    return parse


def number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """A parser for a number from `low` to `high`."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            noun = "a whole number" if kind is int else "a number"
            raise ValueError(f"expected {noun} from {low} to {high}, got {text!r}")
        return value

    return parse


def flags_of(options: type, role: Role | None = None) -> Iterator[Flag]:
    for field in dataclasses.fields(options):
        help, metavar, parse, within = field.metadata["flag"]
        kind = get_args(field.type)[0] if NoneType in get_args(field.type) else field.type
        if kind is bool:
            parse = None
        elif get_origin(kind) is Literal:
            parse = _one_of(metavar := "|".join(get_args(kind)))
        elif kind is int:
            parse, metavar = number(int, *within), metavar or "N"
        elif kind is float:
            parse, metavar = number(float, *within), "SHARE"
        yield Flag(field.name, field.default, help, parse, metavar, role)


def add_flag(parser: argparse._ActionsContainer, flag: Flag) -> None:
    """Leaves the value None unless the flag is given, so that a misplaced flag can be named."""
    if flag.parse is None:
        action = argparse.BooleanOptionalAction if flag.default else "store_true"
        parser.add_argument(flag.spelling, action=action, default=None, help=flag.help)
        return
    parse = flag.parse

    def parse_or_explain(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    parser.add_argument(flag.spelling, type=parse_or_explain, metavar=flag.metavar, help=flag.help)

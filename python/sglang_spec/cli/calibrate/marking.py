"""Whether an answer is right."""

import re
from collections.abc import Callable
from fractions import Fraction

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d{1,100})?")


def _expected(reference: str) -> str:
    """GSM8K and its like give their working first, and the result after ####."""
    return reference.rpartition("####")[2].strip()


def _last_number(text: str) -> Fraction | None:
    numbers = _NUMBER.findall(text)
    return Fraction(re.sub("[$,]", "", numbers[-1])) if numbers else None


def _by_number(answer: str, reference: str) -> bool:
    number = _last_number(answer)
    return number is not None and number == _last_number(_expected(reference))


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _contains(answer: str, reference: str) -> bool:
    wanted = re.escape(_spaced(_expected(reference)).casefold())
    return re.search(rf"(?<![a-z0-9]){wanted}(?![a-z0-9])", _spaced(answer).casefold()) is not None


def _auto(answer: str, reference: str) -> bool:
    is_number = _NUMBER.fullmatch(_expected(reference))
    return (_by_number if is_number else _contains)(answer, reference)


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "auto": _auto,
    "number": _by_number,
    "contains": _contains,
    "verbatim": lambda answer, reference: _spaced(_expected(reference)) in _spaced(answer),
    "exact": lambda answer, reference: _spaced(_expected(reference)) == _spaced(answer),
}

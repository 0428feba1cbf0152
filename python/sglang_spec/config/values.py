"""Options that come as typed values, from a YAML file or as keywords, and not as flags."""

import os
from collections.abc import Iterable
from typing import Any

from sglang_spec.config.declare import ConfigError, Flag

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def take_flags(values: dict[Any, Any], flags: Iterable[Flag]) -> list[str]:
    """Removes our options from `values`, and returns the flags that say the same.

    A null is an option that was not given.
    """
    words = []
    for flag in flags:
        for key in list(values):
            name = str(key).replace("-", "_")
            negated = flag.parse is None and name == f"no_{flag.dest}"
            if (name != flag.dest and not negated) or (value := values.pop(key)) is None:
                continue
            if flag.parse is not None:
                words.append(f"{flag.spelling}={text_of(key, value, flag.metavar or '')}")
            elif (truth := _TRUTHS.get(str(value).strip().lower())) is None:
                raise ConfigError(f"{key}: expected true or false, got {value!r}.")
            elif truth != negated:
                words.append(flag.spelling)
            elif flag.default:
                words.append(flag.spelling.replace("--", "--no-", 1))
    return words


def text_of(key: str, value: object, form: str) -> str:
    """`form` is the flag's metavar, which tells choices, lists and paths from other text."""
    if isinstance(value, list | tuple) and "," in form:
        return ",".join(text_of(key, item, form) for item in value)
    if isinstance(value, list | tuple | set | dict) or value is None:
        raise ConfigError(f"{key}: expected {form}, got {value!r}.")
    if isinstance(value, bool):
        if "|" not in form:
            raise ConfigError(f"{key}: expected {form}, got {value}. Put yes or no in quotes.")
        return "on" if value else "off"  # YAML reads these words as booleans
    # No shell has seen these.
    return os.path.expanduser(str(value)) if form in ("FILE", "DIR") else str(value).strip()

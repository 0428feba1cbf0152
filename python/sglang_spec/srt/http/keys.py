"""Keeps the server's keys out of what it says about itself."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from sglang_spec.srt.http.logs import without_salts

_FIELDS = ("api_key", "admin_api_key", "ssl_keyfile_password")
_keys: set[str] = set()


def remember(server_args: Any) -> None:
    _keys.update(str(key) for name in _FIELDS if (key := getattr(server_args, name)))


def redact(original: Callable[..., Any], value: Any, **kwargs: Any) -> Any:
    """SGLang calls this on each value that it reports, at any depth, for its watermark's keys.

    Going by value finds a key in the launch command and in the environment too.
    """
    if dataclasses.is_dataclass(value):  # as is each request in a dump
        value = without_salts(value)
    if not isinstance(value, str):
        return original(value, **kwargs)
    for key in sorted(_keys, key=len, reverse=True):
        # Only as a whole word, or the gaps in other words would spell a short key.
        value = re.sub(rf"(?<![^ =']){re.escape(key)}(?![^ '])", "<redacted>", value)
    return value

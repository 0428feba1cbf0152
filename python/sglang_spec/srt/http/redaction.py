"""Keeps the server's keys, and requests' salts, out of what it reports and records.

Whoever has a salt shares its owner's memory.
"""

import copy
import dataclasses
import hmac
import re
import secrets
from collections.abc import Callable
from typing import Any

from sglang_spec.srt.swap import swapped

_SALTS = ("cache_salt", "extra_key")
_ALIAS_KEY = secrets.token_bytes(32)
_KEY_FIELDS = ("api_key", "admin_api_key", "ssl_keyfile_password")
_keys: set[str] = set()


def remember_keys(server_args: Any) -> None:
    _keys.update(str(key) for name in _KEY_FIELDS if (key := getattr(server_args, name)))


def redact(original: Callable[..., Any], value: Any, **kwargs: Any) -> Any:
    """SGLang calls this on each value that it reports, at any depth, for its watermark's keys.

    Going by value finds a key in the launch command and in the environment too.
    """
    if dataclasses.is_dataclass(value) and (hidden := _hidden(value)):  # a request in a dump
        vars(value := copy.copy(value)).update(hidden)
    if not isinstance(value, str):
        return original(value, **kwargs)
    for key in sorted(_keys, key=len, reverse=True):
        # Only as a whole word, or the gaps in other words would spell a short key.
        value = re.sub(rf"(?<![^ =']){re.escape(key)}(?![^ '])", "<redacted>", value)
    return value


def hide_salts(
    original: Callable[..., Any], recorder: Any, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    """In place, since the logger leaves the prompt's text in a request for its next line."""
    with swapped(obj, **_hidden(obj)):
        return original(recorder, obj, *args, **kwargs)


def _hidden(obj: Any) -> dict[str, Any]:
    salts = {name: salt for name in _SALTS if (salt := getattr(obj, name, None))}
    return {
        name: list(map(_alias, salt)) if isinstance(salt, list) else _alias(salt)
        for name, salt in salts.items()
    }


def _alias(salt: object) -> object:
    """Equal for equal salts, so that a replay of the log keeps the same tenants apart."""
    digest = hmac.digest(_ALIAS_KEY, ascii(salt).encode(), "sha256")
    return salt and f"<redacted>-{digest[:8].hex()}"

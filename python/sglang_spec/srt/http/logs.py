"""Keeps salts out of SGLang's records of requests: whoever has one shares its owner's memory."""

import copy
import hmac
import secrets
from collections.abc import Callable
from typing import Any

from sglang_spec.srt.swap import swapped

_SALTS = ("cache_salt", "extra_key")
_KEY = secrets.token_bytes(32)


def hide_salts(
    original: Callable[..., Any], recorder: Any, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    """In place, since the logger leaves the prompt's text in a request for its next line."""
    with swapped(obj, **_hidden(obj)):
        return original(recorder, obj, *args, **kwargs)


def without_salts(obj: Any) -> Any:
    if hidden := _hidden(obj):
        vars(obj := copy.copy(obj)).update(hidden)
    return obj


def _hidden(obj: Any) -> dict[str, Any]:
    salts = {name: salt for name in _SALTS if (salt := getattr(obj, name, None))}
    return {
        name: list(map(_alias, salt)) if isinstance(salt, list) else _alias(salt)
        for name, salt in salts.items()
    }


def _alias(salt: object) -> object:
    """Equal for equal salts, so that a replay of the log keeps the same tenants apart."""
    return salt and f"<redacted>-{hmac.digest(_KEY, ascii(salt).encode(), 'sha256')[:8].hex()}"

"""Gives a request its salt on every route: from the body, from a proxy's header, or from both."""

import hashlib
import json
from typing import Any

from sglang_spec.config.consent import SALT_HEADERS
from sglang_spec.srt.http.bodies import headers_of

_JOINED = "spectre:"  # begins each salt that we have made, so that no body can spell one


def settle(obj: Any, request: Any, body: dict[str, Any]) -> None:
    """Sets SGLang's own `cache_salt`, so the prefix cache keeps the same requests apart."""
    options = body.get("options")  # Ollama's
    own = obj.cache_salt or body.get("cache_salt")
    own = own or (options.get("cache_salt") if isinstance(options, dict) else None)
    # A response that calls tools makes several requests, each from the last.
    own = getattr(request, "scope", {}).setdefault("spectre_own_salt", own)
    each = own if isinstance(own, list) else [own]
    if not all(isinstance(salt, str | None) for salt in each):
        raise ValueError("cache_salt: it must be text.")
    joined = [_joined(headers_of(request, SALT_HEADERS), salt or "") for salt in each]
    obj.cache_salt = joined if isinstance(own, list) else joined[0] or None


def _joined(headers: list[str], own: str) -> str:
    if not headers and not own.startswith(_JOINED):
        return own
    return _JOINED + hashlib.sha256(json.dumps([headers, own]).encode()).hexdigest()

"""In the HTTP process: reads what a request asks of us, on whichever route it came.

A key that is misspelled or misplaced is refused: ignored, it could send a prompt to a drafter.
"""

from typing import Any, Literal

import msgspec

from sglang_spec.config.parse import RequestFields

_OFF = (False, "false", "off")


class _Fields(RequestFields, forbid_unknown_fields=True):
    spectre: bool | Literal[0, 1, "true", "false", "on", "off"] | None = None
    spectre_prediction: Any = None  # only a target reads it


def normalize(params: dict[str, Any], body: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Completes the sampling `params` from the `body`. Leaves `spectre` a bool, or absent."""
    ours: dict[str, Any] = {}
    options = body.get("options")  # Ollama's sampling parameters
    for place in (body, options if isinstance(options, dict) else {}):
        if misplaced := _ours(place):
            raise ValueError(f"{min(misplaced)}: it belongs in custom_params.")
        # Most routes drop this field.
        if not isinstance(custom := place.get("custom_params"), dict | None):
            raise ValueError("custom_params: it must be an object.")
        ours |= _ours(custom or {})
    if "custom_params" in params:
        custom = ours | (params["custom_params"] or {})
    else:
        custom = (defaults.get("custom_params") or {}) | ours
    try:
        spectre = msgspec.convert(_ours(custom), _Fields).spectre
    except msgspec.ValidationError as error:
        raise ValueError(f"custom_params: {error}.") from None
    custom.pop("spectre", None)
    if spectre is not None:
        custom["spectre"] = spectre not in _OFF
    if custom or params.get("custom_params"):
        params["custom_params"] = custom


def _ours(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name.lower().startswith("spectre")}

"""In the HTTP process: reads what a request asks of us, on whichever route it came.

A key that is misspelled or misplaced is refused, or taken for an opt-out: ignored, it could send a
prompt to a drafter.
"""

from typing import Any, Literal

import msgspec

from sglang_spec.config.parse import RequestFields

_ON, _OFF = (True, "true", "on", None), (False, "false", "off")
# Under these stand a client's own schemas and data, whose keys say nothing to us.
_DATA = """tools functions response_format text format output_config output_format arguments
    documents state questions"""


class _Fields(RequestFields, forbid_unknown_fields=True):
    spectre: bool | Literal[0, 1, "true", "false", "on", "off"] | None = None
    spectre_prediction: Any = None  # only a target reads it


def opts_out(*places: dict[str, Any]) -> bool:
    """Whether a key names us, at any depth, and is neither another field of ours nor a yes.

    Routes drop what they do not know, such as an `extra_body` that no client has unpacked. Where
    this is wrong about a key, the answer is only slower.
    """
    unread, data = list(places), _DATA.split()
    while unread:
        for name, value in unread.pop().items():
            if "spectre" in name.lower():
                is_yes = name == "spectre" and value in _ON
                if not is_yes and (name == "spectre" or name not in _Fields.__struct_fields__):
                    return True
            elif isinstance(value, dict) and name not in (*data, "input"):  # a tool call's input
                unread.append(value)
            elif isinstance(value, list) and name not in data and value[:1] and _is_dict(value[0]):
                unread += filter(_is_dict, value)
    return False


def normalize(
    params: dict[str, Any], body: dict[str, Any], defaults: dict[str, Any], kept_back: bool = False
) -> None:
    """Completes the sampling `params` from the `body`. Leaves `spectre` a bool, or absent."""
    said: dict[str, Any] = {}
    options = body.get("options")  # Ollama's sampling parameters
    for place in (body, options if isinstance(options, dict) else {}):
        if misplaced := [name for name in place if _is_ours(name)]:
            raise ValueError(f"{min(misplaced)}: it belongs in custom_params.")
        said |= _read(place.get("custom_params"))  # most routes drop this field
    said |= _read(params.get("custom_params")) | ({"spectre": False} if kept_back else {})
    # SGLang drops all the server's defaults for any `custom_params` of a request, even a null.
    # After a client's opt-out we do too, since one of them could ask for PARSE.
    if said.get("spectre") is not False:
        said = _read(defaults.get("custom_params")) | said
    custom = params.get("custom_params", defaults.get("custom_params")) or {}
    if custom or said:
        params["custom_params"] = {k: v for k, v in custom.items() if not _is_ours(k)} | said


def _read(custom: object) -> dict[str, Any]:
    """Our keys, but for those that are null."""
    if not isinstance(custom, dict | None):
        raise ValueError("custom_params: it must be an object.")
    ours = {name: value for name, value in (custom or {}).items() if _is_ours(name)}
    try:
        spectre = msgspec.convert(ours, _Fields).spectre
    except msgspec.ValidationError as error:
        raise ValueError(f"custom_params: {error}.") from None
    ours["spectre"] = None if spectre is None else spectre not in _OFF
    return {name: value for name, value in ours.items() if value is not None}


def _is_ours(name: str) -> bool:
    return name.lower().startswith("spectre")


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)

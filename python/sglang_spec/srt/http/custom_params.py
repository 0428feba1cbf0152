"""In the HTTP process: reads what a request asks of us, on whichever route it came.

A key that is misspelled or misplaced is refused, or taken for an opt-out: ignored, it could send a
prompt to a drafter.
"""

from collections.abc import Set
from typing import Any, Literal

import msgspec

from sglang_spec.config.consent import Word, strictest
from sglang_spec.config.parse import FIELD, RequestFields

_ON, _OFF = (True, "true", "on", None), (False, "false", "off")
# Under these stand a client's own schemas and data, whose keys say nothing to us.
_DATA = """tools functions response_format text format output_config output_format arguments
    documents state questions"""


class _Fields(RequestFields, forbid_unknown_fields=True):
    spectre: bool | Literal[0, 1, "true", "false", "on", "off", "local"] | None = None
    spectre_prediction: Any = None  # only a target reads it


def refusals_in(*places: dict[str, Any]) -> set[Word]:
    """What the keys that name us say, at any depth, unless it is a yes or another field of ours.

    Routes drop what they do not know, such as an `extra_body` that no client has unpacked. Where
    this is wrong about a key, the answer is only slower.
    """
    unread, data, words = list(places), _DATA.split(), set[Word]()
    while unread:
        for name, value in unread.pop().items():
            if name == "spectre":
                if value not in _ON:
                    words.add("local" if value == "local" else False)
            elif "spectre" in name.lower():
                if name not in _Fields.__struct_fields__:
                    words.add(False)
            elif isinstance(value, dict) and name not in (*data, "input"):  # a tool call's input
                unread.append(value)
            elif isinstance(value, list) and name not in data and value[:1] and _is_dict(value[0]):
                unread += filter(_is_dict, value)
    return words


def normalize(
    params: dict[str, Any], body: dict[str, Any], defaults: dict[str, Any], others: Set[Word]
) -> None:
    """Completes the sampling `params` from the `body`. Leaves `spectre` a `Word`, or absent.

    That is the strictest of their own and the `others`, which were said elsewhere.
    """
    said: dict[str, Any] = {"spectre": True} if True in others else {}
    options = body.get("options")  # Ollama's sampling parameters
    for place in (body, options if isinstance(options, dict) else {}):
        if misplaced := [name for name in place if _is_ours(name)]:
            raise ValueError(f"{min(misplaced)}: it belongs in custom_params.")
        said |= _read(place.get("custom_params"))  # most routes drop this field
    said |= _read(params.get("custom_params"))
    # SGLang drops all the server's defaults for any `custom_params` of a request, even a null.
    # After a client's opt-out we do too, since one of them could ask for PARSE.
    if False not in {said.get("spectre"), *others}:
        said = _read(defaults.get("custom_params")) | said
    words = {said.pop("spectre", None), *others}
    if (word := strictest(words)) is not None:
        said["spectre"] = word
    if word is False and "local" in words:
        said[FIELD] = False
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
    ours["spectre"] = spectre if spectre in (None, "local") else spectre not in _OFF
    return {name: value for name, value in ours.items() if value is not None}


def _is_ours(name: str) -> bool:
    return name.lower().startswith("spectre")


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)

"""What a record says about being sent to drafters."""

from collections.abc import Iterator
from typing import Any

from sglang_spec.cli.chat import nested
from sglang_spec.config.consent import SALT_HEADERS, WORD_HEADERS, Word, strictest
from sglang_spec.config.parse import RequestFields

WORD_KEYS = ("spectre", *(name.replace("-", "_") for name in WORD_HEADERS))
_OTHER_FIELDS = (*RequestFields.__struct_fields__, "spectre_prediction")
_OTHER_FIELDS += tuple(name.replace("-", "_") for name in SALT_HEADERS)
# A client's own schemas, whose keys say nothing to us.
_SCHEMAS = ("tools", "functions", "response_format", "json_schema", "structural_tag")


def word_of(record: Any) -> Word:
    """The strictest that stands anywhere in it. As on a server, a misspelled one opts out."""
    return strictest(set(_words(record)) - {None} or {None})


def _words(record: Any) -> Iterator[Word]:
    unread = [record]
    while unread:
        value = nested(unread.pop())
        if isinstance(value, list) and len(value) == 2 and str(value[0]).lower() in WORD_HEADERS:
            yield _word("spectre", value[1])  # headers may be a list of pairs
        elif isinstance(value, list) and value and not isinstance(value[0], int):  # not token ids
            unread += value
        elif isinstance(value, dict):
            for key, inner in value.items():
                name = str(key).strip().lower().replace("-", "_")
                if "spectre" in name and name not in _OTHER_FIELDS:
                    yield _word(name, nested(inner))
                elif name == "url" and "spectre" in str(inner).partition("?")[2].lower():
                    yield False
                elif name not in _SCHEMAS:
                    unread.append(inner)


def _word(name: str, value: Any) -> Word:
    if name not in WORD_KEYS:
        return False
    if isinstance(value, dict):  # an answer's report of what the request got
        return None if value.get("remote") is True else "local"
    text = str(value).strip().lower()
    if value is None:
        return None
    return "local" if text == "local" else text in ("true", "on", "1")

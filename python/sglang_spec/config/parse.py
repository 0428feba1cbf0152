"""PARSE's settings: how a server judges, what a request may ask, and the calibration file."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from sglang_spec.config.declare import ConfigError

FORMAT_VERSIONS = (1, 2)  # the second only where a reader must know of `resume`
Score = Literal["likelihood", "verdict"]
SCORES: tuple[Score, ...] = ("likelihood", "verdict")
THRESHOLDS: dict[Score, float] = {"likelihood": 0.8, "verdict": 0.997}
MIN_GAP, MAX_GAP = 4, 256
FIELD = "spectre_parse"
JUDGED_TOKENS = "spectre_judged_tokens"
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Judging(msgspec.Struct, frozen=True):
    """Everything that a threshold's meaning depends on, besides the two models."""

    score: Score = "likelihood"
    threshold: Share | None = None  # None for the score's usual one
    question: str = "Is your answer correct so far? Say Yes or No."
    verdicts: tuple[str, str] = ("Yes", "No")
    gap: Annotated[int, msgspec.Meta(ge=MIN_GAP, le=MAX_GAP)] = 32
    resume: bool = False  # the drafter goes on once the target has rewritten a segment that failed


class Yield(msgspec.Struct, frozen=True):
    """What judging brought a request, and the server's time that it took."""

    tokens: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def parse_verdicts(text: str) -> tuple[str, str]:
    words = [word.strip() for word in text.split(",")]
    if len(words) != 2 or not all(words):
        raise ValueError(f"expected two words, such as Yes,No, got {text!r}")
    return words[0], words[1]


class Calibration(msgspec.Struct, frozen=True):
    version: int
    model: str
    draft_model: str
    judging: Judging | None  # None if no threshold was both safe and faster
    evidence: dict[str, Any] = {}  # for people; the server does not read it
    mean_yield: Yield | None = None  # of the examples that were timed with that threshold


def read_calibration(file: str) -> Calibration:
    try:
        fields = json.loads(Path(file).read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if version not in FORMAT_VERSIONS:
            raise ValueError(f"it has format {version!r}; this release reads {FORMAT_VERSIONS}")
        return msgspec.convert(fields, Calibration)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{file} is not a calibration of PARSE: {error}.") from None


def is_same_model(one: str, other: str) -> bool:
    """A model may be named on the Hub in one place and by its folder in another."""
    return _short_name(one) == _short_name(other)


def _short_name(model: str) -> str:
    cached = re.search(r"--([^/]+)/snapshots/", model)  # as in the Hub's cache
    return (cached[1].rpartition("--")[2] if cached else Path(model).name).lower()


@dataclasses.dataclass(frozen=True)
class Terms:
    """How one request is judged. An audit reports both scores of every prefix, and keeps none."""

    score: Score
    threshold: float
    audit: bool = False
    resume: bool = False


class RequestFields(msgspec.Struct):
    spectre_parse: bool | Literal["audit"] | None = None
    spectre_parse_score: Score | None = None
    spectre_parse_threshold: Share | None = None
    spectre_parse_resume: bool | None = None


def terms_of(custom: Mapping[str, object], judging: Judging, *, default: bool) -> Terms | None:
    """Reads a request's `custom_params`. Returns None for the exact path; raises ValueError."""
    try:
        ours = {name: custom[name] for name in RequestFields.__struct_fields__ if name in custom}
        fields = msgspec.convert(ours, RequestFields)
    except msgspec.ValidationError as error:
        raise ValueError(f"custom_params: {error}") from None
    if not (default if fields.spectre_parse is None else fields.spectre_parse):
        return None
    score, threshold = fields.spectre_parse_score or judging.score, fields.spectre_parse_threshold
    if threshold is None and score == judging.score:
        threshold = judging.threshold
    threshold = THRESHOLDS[score] if threshold is None else threshold
    audit, resume = fields.spectre_parse == "audit", fields.spectre_parse_resume
    resume = judging.resume if resume is None else resume
    return Terms(score, threshold, audit, resume and score == "likelihood" and not audit)

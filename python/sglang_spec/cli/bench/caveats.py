"""When a ratio of speeds is no evidence that speculation gained or lost."""

import math
import statistics
from collections.abc import Iterable, Mapping

_FEWEST_REPEATS = 3  # two can agree by luck
_CONFIDENCE = 0.95

Counters = Mapping[str, int | float]  # the change in a target's, over one run

# By the mark that follows a doubtful ratio.
LEGEND = {
    "?": f"has too few repeats to tell from noise: give --repeats {_FEWEST_REPEATS}",
    "~": "is within its noise: the repeats cannot tell it from 1",
}


def noise(ratios: Iterable[float | None]) -> str:
    """Student's t test on the logarithms of the repeats' ratios. No mark if they differ from 1."""
    logs = [math.log(ratio) for ratio in ratios if ratio and ratio > 0]
    if len(logs) < _FEWEST_REPEATS:
        return "?"
    from scipy.special import stdtrit  # slow to load

    error = statistics.stdev(logs) / math.sqrt(len(logs))
    margin = stdtrit(len(logs) - 1, (1 + _CONFIDENCE) / 2) * error
    return "~" if abs(statistics.fmean(logs)) <= margin else ""


def drafted_share(counters: Counters) -> float | None:
    """Of the rounds, those that verified a draft."""
    rounds = sum(n for name, n in counters.items() if name.startswith("rounds."))
    return 1 - counters.get("rounds.plain", 0) / rounds if rounds else None


def speculated(counters: Counters) -> bool:
    """PARSE keeps drafted tokens outside any round."""
    return bool(drafted_share(counters) or counters.get("parse_tokens.kept"))


def why_plain(counters: Counters) -> str:
    reasons = {name: n for name, n in counters.items() if name.startswith("fallbacks.") and n}
    if not reasons:
        return "no round verified a draft"
    return "mostly " + max(reasons, key=reasons.__getitem__).removeprefix("fallbacks.")

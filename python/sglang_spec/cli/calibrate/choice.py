"""Chooses a threshold by Learn then Test: from strict to lax, until one cannot be shown safe."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sglang_spec.cli.calibrate.pace import Pace
from sglang_spec.cli.calibrate.statistics import interval, loss_bound
from sglang_spec.cli.calibrate.trial import Audit, Setting, Trial
from sglang_spec.cli.generate import Request
from sglang_spec.config.parse import SCORES, Score

MIN_SPEEDUP = 1.05  # a smaller gain is within the estimate's error
Marker = Callable[[Request, list[int]], bool]


@dataclasses.dataclass(frozen=True)
class Tally:
    """PARSE's answers against the target's own, to the same prompts."""

    count: int
    right: int
    lost: int
    gained: int
    accuracy_interval: tuple[float, float]
    loss_bound: float

    @classmethod
    def of(
        cls, own: Sequence[bool], new: Sequence[bool], confidence: float, sure: float
    ) -> "Tally":
        """The interval has the level `confidence`, and the bound the level `sure`."""
        pairs, count = list(zip(own, new, strict=True)), len(own)
        lost, gained = pairs.count((True, False)), pairs.count((False, True))
        bounds = interval(sum(new), count, confidence), loss_bound(lost, gained, count, sure)
        return cls(count, sum(new), lost, gained, *bounds)

    @property
    def loss(self) -> float:
        return (self.lost - self.gained) / self.count


@dataclasses.dataclass(frozen=True)
class Point:
    setting: Setting
    tally: Tally
    judged_share: float  # of the answers' tokens
    speedup: float  # estimated, in tokens a second over the exact path


def level_of_each(confidence: float) -> float:
    """Each score gets its share of the risk. Its thresholds, tested in order, need no more."""
    return 1 - (1 - confidence) / len(SCORES)


def settings_for(audits: Sequence[Audit], score: Score, levels: int, resume: bool) -> list[Setting]:
    """Strictest first. They depend on the scores alone, not on which answers are right."""
    scores = [value for audit in audits for value in audit.scores(score)] or [1.0]
    quantiles = np.quantile(scores, 1 - np.arange(1, levels + 1) / (levels + 1))
    thresholds = dict.fromkeys(round(float(q), 6) for q in quantiles)
    return [Setting(score, t, resume and score == "likelihood") for t in thresholds]


def curve(
    trial: Trial,
    audits: Sequence[Audit],
    settings: Sequence[Setting],
    is_right: Marker,
    pace: Pace,
    confidence: float,
) -> list[Point]:
    own, points = [is_right(audit.request, audit.entry.tokens) for audit in audits], []
    for setting, courses in zip(settings, trial.courses(audits, settings), strict=True):
        answers = [course.tokens for course in courses]
        marks = list(map(is_right, (audit.request for audit in audits), answers))
        tokens = max(1, sum(len(answer) - 1 for answer in answers))
        tally = Tally.of(own, marks, confidence, level_of_each(confidence))
        judged = sum(course.kept for course in courses)
        points.append(Point(setting, tally, judged / tokens, pace.speedup(courses)))
    return points


def safe(points: Sequence[Point], bound: float) -> list[Point]:
    rows = ([point for point in points if point.setting.score == score] for score in SCORES)
    return [
        p for row in rows for p in itertools.takewhile(lambda p: p.tally.loss_bound <= bound, row)
    ]


def choose(points: Sequence[Point], bound: float) -> Point | None:
    faster = [point for point in safe(points, bound) if point.speedup >= MIN_SPEEDUP]
    return max(faster, key=lambda point: point.speedup, default=None)

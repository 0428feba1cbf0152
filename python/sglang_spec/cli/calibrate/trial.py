"""Learns from a running target what PARSE would answer at any threshold, and how fast."""

import asyncio
import dataclasses
from collections.abc import Sequence

from sglang_spec.cli.calibrate.journal import Entry, Journal
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request, generate, open_session
from sglang_spec.cli.load import together
from sglang_spec.cli.terminal import progress
from sglang_spec.config.parse import FIELD, Score
from sglang_spec.policy.parse.prefixes import longest

_TRIES = 3
_PASSING = ("no_drafter", "drafter_lost", "drafter_slow", "kv_full", "paused")
_OVERSHOOT = 1.5  # pieces double, so on average half as much again is judged as had to be


@dataclasses.dataclass(frozen=True)
class Setting:
    score: Score
    threshold: float

    def applied_to(self, request: Request) -> Request:
        fields = {FIELD: True, f"{FIELD}_score": self.score, f"{FIELD}_threshold": self.threshold}
        return dataclasses.replace(request, custom_params=fields)


@dataclasses.dataclass(frozen=True)
class Audit:
    """The target's own answer, and the scores that it gave the drafter's."""

    request: Request
    entry: Entry

    @property
    def draft(self) -> list[int]:
        return list(self.entry.report.get("draft", []))

    @property
    def boundaries(self) -> list[int]:
        return list(self.entry.report.get("boundaries", []))

    def scores(self, score: Score) -> list[float]:
        return list(self.entry.report.get("scores", {}).get(score, []))

    def kept(self, setting: Setting) -> list[int]:
        """The answer up to the end of the prefix that would pass."""
        length = longest(self.boundaries, self.scores(setting.score), setting.threshold)
        return self.entry.tokens[:1] + self.draft[:length]

    def judged_rows(self, setting: Setting) -> float:
        if setting.score == "verdict":
            return float(self.entry.report.get("judged_rows", 0))
        failing = [length for length in self.boundaries if length >= len(self.kept(setting))]
        return min([len(self.draft), *(_OVERSHOOT * length for length in failing)])


@dataclasses.dataclass(frozen=True)
class Pace:
    """Seconds for each token, with one request at a time."""

    draft_s: float
    judge_s: float
    decode_s: float  # on the exact path, with speculation

    @classmethod
    def of(cls, audits: Sequence[Audit]) -> "Pace":
        def total(name: str) -> float:
            return sum(float(audit.entry.report.get(name, 0)) for audit in audits)

        draft_s, judge_s = total("draft_seconds"), total("judge_seconds")
        decode_s = sum(audit.entry.decode_s for audit in audits) - draft_s - judge_s
        tokens = sum(len(audit.entry.tokens) - 1 for audit in audits)
        if not (tokens and total("judged_rows")):
            raise CommandError("The answers end at their first token: there is nothing to draft.")
        return cls(
            draft_s / total("drafted_tokens"), judge_s / total("judged_rows"), decode_s / tokens
        )

    def seconds(self, audit: Audit, setting: Setting, answer: list[int]) -> float:
        written = len(answer) - len(audit.kept(setting))
        drafting = self.draft_s * audit.entry.report.get("drafted_tokens", 0)
        return float(drafting + self.judge_s * audit.judged_rows(setting) + self.decode_s * written)


class Trial:
    def __init__(self, client: Client, journal: Journal, concurrency: int) -> None:
        self._client, self._journal, self._concurrency = client, journal, concurrency

    def audit(self, requests: Sequence[Request], *, timed: bool = False) -> list[Audit]:
        asked = [dataclasses.replace(r, custom_params={FIELD: "audit"}) for r in requests]
        label = "Timing one request at a time" if timed else "Answering and scoring"
        return list(map(Audit, requests, self.ask(label, asked, timed=timed)))

    def answers(
        self, audits: Sequence[Audit], settings: Sequence[Setting]
    ) -> list[list[list[int]]]:
        """For each setting, what PARSE would answer: the target writes on from what passes."""
        plans = [[_rest(audit, audit.kept(setting)) for audit in audits] for setting in settings]
        needed = [request for plan in plans for _, request in plan if request]
        entries = iter(self.ask("Writing on from the prefixes that would pass", needed))
        return [
            [start + (next(entries).tokens if more else []) for start, more in p] for p in plans
        ]

    def ask(self, label: str, requests: Sequence[Request], *, timed: bool = False) -> list[Entry]:
        if timed:  # the same request, answered in company, is no timing
            requests = [dataclasses.replace(request, task="timed") for request in requests]
        for attempt in range(_TRIES):
            distinct = {repr((r.input_ids, r.custom_params)): r for r in requests}.values()
            if missing := [request for request in distinct if not self._journal.get(request)]:
                users = 1 if timed or attempt else self._concurrency
                failure = asyncio.run(self._ask_all(label, missing, users))
        entries = [entry for request in requests if (entry := self._journal.get(request))]
        if len(entries) < len(requests):
            raise CommandError(f"The target could not judge {failure}. See docs/parse.md.")
        return entries

    async def _ask_all(self, label: str, requests: list[Request], users: int) -> str:
        waiting, done, failure = requests[::-1], 0, ""

        async def work() -> None:
            nonlocal done, failure
            while waiting:
                answer = await generate(session, self._client, request := waiting.pop())
                report = answer.meta_info.get(FIELD, {})
                if report.get("outcome") in _PASSING:
                    failure = f"{request.name}: {report['outcome']}"
                else:
                    self._journal.add(
                        request, answer.output_ids, report, answer.last - answer.first
                    )
                done += 1

        with progress(label, lambda: f"{done} of {len(requests)}"):
            async with open_session() as session:
                await together(work() for _ in range(users))
        return failure


def _rest(audit: Audit, kept: list[int]) -> tuple[list[int], Request | None]:
    """The answer as far as it is known, and the request that completes it."""
    own, request = audit.entry.tokens, audit.request
    if kept == own[: len(kept)]:
        return own, None
    if kept[1:] == audit.draft and audit.entry.report["is_finished"]:
        return kept, None
    return kept, dataclasses.replace(
        request,
        input_ids=[*request.input_ids, *kept],
        max_new_tokens=request.max_new_tokens - len(kept),
        custom_params={FIELD: False},
    )

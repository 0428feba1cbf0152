"""Learns from a running target what PARSE would answer at any threshold."""

import asyncio
import dataclasses
import itertools
from collections.abc import Sequence

from sglang_spec.cli.calibrate.journal import Entry, Journal
from sglang_spec.cli.calibrate.pace import Course
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Answer, Request, generate, open_session
from sglang_spec.cli.load import Load, offer
from sglang_spec.cli.terminal import progress
from sglang_spec.config.parse import FIELD, JUDGED_TOKENS, Score
from sglang_spec.policy.parse.prefixes import longest

_TRIES = 3
_PASSING = ("no_drafter", "drafter_lost", "drafter_slow", "kv_full", "paused", "error")


@dataclasses.dataclass(frozen=True)
class Setting:
    score: Score
    threshold: float
    resume: bool = False

    def applied_to(self, request: Request) -> Request:
        fields = {f"{FIELD}_{name}": value for name, value in dataclasses.asdict(self).items()}
        return dataclasses.replace(request, custom_params={FIELD: True} | fields)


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

    def course(self, setting: Setting, tokens: list[int]) -> Course:
        """For a setting that does not resume, and so has only this draft."""
        kept, spans = len(self.kept(setting)) - 1, itertools.pairwise([0, *self.boundaries])
        if setting.score == "verdict":
            return Course(
                tokens, kept, [[len(self.draft)]], self.entry.report.get("judged_rows", 0)
            )
        return Course(tokens, kept, [[end - start for start, end in spans if start <= kept]])


class Trial:
    def __init__(self, client: Client, journal: Journal, concurrency: int) -> None:
        self._client, self._journal, self._concurrency = client, journal, concurrency

    def audit(self, requests: Sequence[Request], *, timed: bool = False) -> list[Audit]:
        asked = [dataclasses.replace(r, custom_params={FIELD: "audit"}) for r in requests]
        label = "Timing one request at a time" if timed else "Answering and scoring"
        return list(map(Audit, requests, self.ask(label, asked, timed=timed)))

    def courses(self, audits: Sequence[Audit], settings: Sequence[Setting]) -> list[list[Course]]:
        """For each setting, what PARSE would answer."""
        plans = [[_rest(audit, setting) for audit in audits] for setting in settings]
        needed = [request for plan in plans for _, request in plan if request]
        entries = iter(self.ask("Writing on from the prefixes that would pass", needed))

        def course(audit: Audit, setting: Setting, start: list[int], more: object) -> Course:
            if more and setting.resume:
                return Course.of(next(entries))
            return audit.course(setting, start + (next(entries).tokens if more else []))

        return [
            [course(audit, setting, *rest) for audit, rest in zip(audits, plan, strict=True)]
            for setting, plan in zip(settings, plans, strict=True)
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
        done, failure = 0, ""

        async def send(request: Request) -> Answer:
            nonlocal done, failure
            answer = await generate(session, self._client, request)
            meta = answer.meta_info
            report = meta.get(FIELD, {}) | {"judged_tokens": meta.get(JUDGED_TOKENS, 0)}
            if (cause := report.get("cause") or report.get("outcome")) in _PASSING:
                failure = f"{request.name}: {cause}"
            else:
                self._journal.add(request, answer.output_ids, report, answer.last - answer.first)
            done += 1
            return answer

        with progress(label, lambda: f"{done} of {len(requests)}"):
            async with open_session() as session:
                await offer(Load(users), requests, send)
        return failure


def _rest(audit: Audit, setting: Setting) -> tuple[list[int], Request | None]:
    """The answer as far as it is known, and the request that completes it."""
    own, request, kept = audit.entry.tokens, audit.request, audit.kept(setting)
    if kept[1:] == audit.draft and audit.entry.report.get("is_finished"):
        return kept, None
    if setting.resume:  # later drafts differ with the threshold, so only serving it can tell
        return [], setting.applied_to(request)
    if kept == own[: len(kept)]:
        return own, None
    return kept, dataclasses.replace(
        request,
        input_ids=[*request.input_ids, *kept],
        max_new_tokens=request.max_new_tokens - len(kept),
        custom_params={FIELD: False},
    )

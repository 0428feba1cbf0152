"""The requests that PARSE holds. They stay in the running batch, and sit out its rounds."""

import contextlib
import dataclasses
import time
from typing import Any, NamedTuple

import numpy as np
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from sglang_spec.config.options import Options
from sglang_spec.config.parse import FIELD, Terms, Yield, terms_of
from sglang_spec.policy.parse.answer_drafter import AnswerDrafter
from sglang_spec.policy.parse.prefixes import Piece
from sglang_spec.policy.parse.record import AnswerRecord
from sglang_spec.policy.parse.route import RouteChooser
from sglang_spec.policy.target.planner import Planner
from sglang_spec.srt.target.parse.attempt import Attempt
from sglang_spec.srt.target.parse.judge import Judge
from sglang_spec.srt.target.parse.reading import Reader
from sglang_spec.srt.target.results import StepInFlight
from sglang_spec.srt.target.sampler import has_penalties

MIN_TOKENS = 3  # a shorter answer takes one step after its prefill in any case
# A drafter keeps a finished draft for so many rounds, so that the exact path can share its KV.
_SPENT_ROUNDS = 2


class Passed(NamedTuple):
    """What a request gains in a round that it sits out."""

    tokens: list[int]
    context: int | None = None  # if it decodes from the next round on: the KV that it then has


@dataclasses.dataclass
class _Case:
    entry: int  # in the table
    record: AnswerRecord
    draft_model: str | None
    is_chosen: bool  # by the server
    repair_end: int | None = None  # the answer's length at which the next draft begins


class ParseQueue:
    """Only the leading rank has any."""

    def __init__(self, planner: Planner, reader: Reader, judge: Judge) -> None:
        self._planner, self._stats = planner, planner.stats
        self._reader, self._judge = reader, judge
        self._route = RouteChooser(planner.options.parse_yield)
        self._cases: dict[Any, _Case] = {}
        self._held: dict[Any, Attempt] = {}
        self._ended: dict[Any, Passed] = {}
        self._spent: dict[AnswerDrafter, tuple[Any, int]] = {}  # its request, and its last round
        self._rounds, self._company = 0, 1

    def __contains__(self, req: Any) -> bool:
        return req in self._held

    def admit(self, req: Any, entry: int, options: Options) -> None:
        """Call for each request that is new to the target, once all that came with it are in."""
        table = self._planner.requests
        custom, exclusion = (
            req.sampling_params.custom_params or {},
            table.arrived_as[entry].exclusion,
        )
        default, terms = options.parse == "all" and exclusion != "opt_out", None
        with contextlib.suppress(ValueError):  # over HTTP it has been refused already
            terms = terms_of(custom, options.judging, default=default)
        is_fresh = len(req.output_ids) <= 1 and FIELD not in (req.customized_info or {})
        if terms is None or not is_fresh or req.sampling_params.max_new_tokens < MIN_TOKENS:
            return
        wants_odds = req.return_logprob or req.return_sampling_mask
        has_own_rules = has_penalties(req) or req.sampling_params.logit_bias or req.grammar
        is_chosen = not any(name.startswith(FIELD) for name in custom)
        if wants_odds or has_own_rules or exclusion not in (None, "opt_out"):
            self._decline(req, "unsupported")
        elif table.arrived_as[entry].is_local:
            self._decline(req, "local")
        elif options.state != "on":
            self._decline(req, "paused")
        elif is_chosen and not self._route.judges(self._planner.exact_rate()):
            self._decline(req, "exact_is_faster")
        else:
            model = _draft_model(terms, options)
            self._cases[req] = _Case(entry, AnswerRecord(terms), model, is_chosen)
            self._hold(req, list(req.output_ids))

    def drop(self, req: Any) -> None:
        stopped = req.finished() and not isinstance(req.finished_reason, FINISH_ABORT)
        cause = "kv_full" if req.is_retracted else "none" if stopped else "aborted"
        if req in self._held:
            self._end(req, cause)
        elif req in self._cases:
            self._finish(req, self._cases[req].record.outcome(None))
        self._ended.pop(req, None)
        self._close([drafter for drafter, (owner, _) in self._spent.items() if owner is req])

    def give_up(self, req: Any, cause: str = "error") -> None:
        """The request takes the exact path."""
        if req in self._held:
            self._end(req, cause)

    def begin_round(self, reqs: list[Any], in_flight: StepInFlight | None) -> None:
        """Holds again the requests whose repair is done."""
        self._rounds, self._company = self._rounds + 1, len(reqs)
        if len(self._held) < len(reqs) and (latest := self._planner.latest):
            self._route.note_step(latest.plain_s)
        self._close([drafter for drafter, (_, last) in self._spent.items() if last <= self._rounds])
        for req, case in list(self._cases.items()):
            if case.repair_end is not None and not (req.finished() or req.is_retracted):
                coming = in_flight.tokens_of(req) if in_flight else []
                if len(req.output_ids) + len(coming) >= case.repair_end:
                    self._hold(req, [*req.output_ids, *coming])

    def poll(self, reqs: list[Any], options: Options, step_s: float) -> bool:
        """Takes in what the drafters have written. Returns whether all of `reqs` wait for more."""
        for req in filter(self._held.__contains__, reqs):
            attempt = self._held[req]
            if req.to_finish or options.state != "on":
                self._end(req, "aborted" if req.to_finish else "paused")
            elif req.finished():  # SGLang may take in a step after it has made the next batch
                self._end(req, "none")
            else:
                attempt.poll(step_s, time.monotonic())
                if attempt.drafter.failure or attempt.trial.is_over:
                    self._end(req, attempt.drafter.failure)
        return all(req in self._held and self._held[req].is_waiting for req in reqs)

    def next_piece(self, batch: Any, most: int, cheap: int) -> tuple[int, Piece] | None:
        """For the oldest request that has segments to judge: its place in the batch, and the rows.

        The piece's `start` counts from the start of the prompt.
        """
        for index, req in enumerate(batch.reqs):
            if (attempt := self._held.get(req)) and attempt.trial.has_unjudged:
                start = attempt.context + attempt.trial.start
                room = self._judge.room(batch, req, start)
                if piece := attempt.trial.next_piece(min(most, room), cheap):
                    return index, piece._replace(start=start)
                self._end(req, "kv_full")
        return None

    def note(self, req: Any, scores: tuple[list[float], list[float]], seconds: float) -> None:
        attempt, record = self._held[req], self._cases[req].record
        attempt.trial.note(*scores)
        attempt.judge_s += seconds
        record.passes += 1
        if attempt.trial.is_over:
            self._end(req, None)

    def results(self, reqs: list[Any]) -> dict[int, Passed]:
        """By place in `reqs`, those that sit this round out."""
        results: dict[int, Passed] = {}
        for place, req in enumerate(reqs if self._held or self._ended else ()):
            if req in self._ended:
                results[place] = self._ended.pop(req)
            elif attempt := self._held.get(req):
                record, at = self._cases[req].record, attempt.before + attempt.released
                results[place] = Passed(tokens := attempt.release())
                if tokens:  # the request may end before the draft does
                    record.kept += len(tokens)
                    _report(req, at, {"outcome": "part", "judged_tokens": record.kept})
        return results

    def _hold(self, req: Any, outputs: list[int]) -> None:
        planner, case = self._planner, self._cases[req]
        self._limit(case, None)
        text = np.array([*req.origin_input_ids, *outputs], np.int32)
        request = dataclasses.replace(planner.requests.arrived_as[case.entry], text=text)
        longest = planner.options.parse_max_draft
        drafter = AnswerDrafter(request, planner.drafters, longest, case.draft_model)
        drafter.prepare(time.monotonic())
        before = max(1, len(outputs))
        self._held[req] = Attempt(req, before, case.record.terms, drafter, self._reader)

    def _limit(self, case: _Case, repair_end: int | None) -> None:
        """No verify may run past the end of a repair."""
        table, case.repair_end = self._planner.requests, repair_end
        request = table.arrived_as[case.entry]
        if not request.exclusion:
            end = request.prompt_length + repair_end if repair_end else request.max_length
            table["max_length"][case.entry] = end

    def _end(self, req: Any, cause: str | None) -> None:
        """`cause` is why the draft cannot be judged any further, unless the judging is over."""
        attempt, case = self._held.pop(req), self._cases[req]
        trial, record, at = attempt.trial, case.record, attempt.before + attempt.released
        attempt.drafter.rest()
        self._spent[attempt.drafter] = req, self._rounds + _SPENT_ROUNDS
        tokens = [] if cause else attempt.release()
        self._ended[req] = Passed(tokens, attempt.context + attempt.released)
        record.kept += len(tokens)
        self._account(attempt, record)
        report, outcome = record.report(cause), record.outcome(cause)
        if record.terms.audit and not cause:
            draft, lengths = attempt.drafter.draft, [cut.length for cut in trial.boundaries]
            report |= {"draft": draft, "boundaries": lengths, "scores": trial.scores}
            report |= {"is_finished": self._reader.finishes(req, draft)}
            report["outcome"] = outcome = "audit"
        _report(req, at, report)
        repair = record.repair_length(attempt.released) if trial.has_failed else None
        end = attempt.before + attempt.released + (repair or 0)
        if repair and end + MIN_TOKENS <= req.sampling_params.max_new_tokens:
            self._limit(case, end)
        else:
            self._finish(req, outcome)

    def _account(self, attempt: Attempt, record: AnswerRecord) -> None:
        drafted, trial, judge_s = len(attempt.drafter.draft), attempt.trial, attempt.judge_s
        draft_s = time.monotonic() - attempt.began_at - judge_s if attempt.began_at else 0.0
        record.drafted, record.rows = record.drafted + drafted, record.rows + trial.rows
        record.draft_s, record.judge_s = record.draft_s + draft_s, record.judge_s + judge_s
        record.charged_s += judge_s + draft_s / self._company
        record.segments.append(trial.segments)
        self._stats.count("parse_tokens", "kept", by=attempt.released)
        self._stats.count("parse_tokens", "discarded", by=drafted - attempt.released)
        self._stats.count("parse_seconds", "draft", by=draft_s)
        self._stats.count("parse_seconds", "judge", by=judge_s)

    def _finish(self, req: Any, outcome: str) -> None:
        case = self._cases.pop(req)
        self._stats.count("parse_requests", outcome)
        if case.is_chosen and outcome == "no_drafter":
            self._route.note_no_drafter()
        elif case.is_chosen:
            self._route.note(Yield(case.record.kept, case.record.charged_s))

    def _decline(self, req: Any, outcome: str) -> None:
        _report(req, 1, {"outcome": outcome, "judged_tokens": 0})
        self._stats.count("parse_requests", outcome)

    def _close(self, drafters: list[AnswerDrafter]) -> None:
        for drafter in drafters:
            del self._spent[drafter]
            drafter.close()


def _draft_model(terms: Terms, options: Options) -> str | None:
    """A calibrated threshold bounds the loss only for the drafter that it was found with."""
    is_calibrated = terms == terms_of({}, options.judging, default=True)
    return options.parse_draft_model if is_calibrated else None


def _report(req: Any, at: int, report: dict[str, object]) -> None:
    """SGLang sends one such value with each token. This goes with token `at` of the answer."""
    req.customized_info = info = req.customized_info or {}
    reports = info.setdefault(FIELD, [])
    reports[at:] = [*[None] * (at - len(reports)), report]

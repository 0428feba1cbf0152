"""The requests that PARSE holds. They stay in the running batch, and sit out its rounds."""

import contextlib
import dataclasses
import functools
import time
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from sglang_spec.config.options import Options
from sglang_spec.config.parse import FIELD, Terms, terms_of
from sglang_spec.policy.parse.answer_drafter import AnswerDrafter
from sglang_spec.policy.parse.prefixes import Piece, PrefixTrial
from sglang_spec.policy.target.dispatch import Dispatcher
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.srt.target.parse.judge import Judge
from sglang_spec.srt.target.parse.reading import Reader
from sglang_spec.srt.target.sampler import has_penalties

MIN_TOKENS = 3  # a shorter answer takes one step after its prefill in any case


@dataclasses.dataclass
class _Entry:
    terms: Terms
    drafter: AnswerDrafter
    trial: PrefixTrial | None = None
    held_since: float = 0.0
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: {"draft": 0, "judge": 0})


class ParseQueue:
    """Only the leading rank has entries."""

    def __init__(self, dispatcher: Dispatcher, reader: Reader, judge: Judge, suffix: int) -> None:
        self._dispatcher, self._stats = dispatcher, dispatcher.stats
        self._reader, self._judge, self._suffix = reader, judge, suffix
        self._entries: dict[Any, _Entry] = {}
        self._results: dict[Any, list[int]] = {}

    def __contains__(self, req: Any) -> bool:
        return req in self._entries

    def admit(self, req: Any, request: TargetReq, options: Options) -> None:
        """Call for each request that is new to the target."""
        custom, terms = req.sampling_params.custom_params or {}, None
        default = options.parse == "all" and request.exclusion != "opt_out"
        with contextlib.suppress(ValueError):  # over HTTP it has been refused already
            terms = terms_of(custom, options.judging, default=default)
        is_fresh = len(req.output_ids) <= 1 and FIELD not in (req.customized_info or {})
        if terms is None or not is_fresh or req.sampling_params.max_new_tokens < MIN_TOKENS:
            return
        wants_odds = req.return_logprob or req.return_sampling_mask
        is_steered = has_penalties(req) or req.sampling_params.logit_bias or req.grammar
        if wants_odds or is_steered or request.exclusion not in (None, "opt_out"):
            self._report(req, "unsupported")
        elif options.state != "on":
            self._report(req, "paused")
        else:
            # A calibrated threshold bounds the loss only for the drafter that it was found with.
            is_calibrated = terms == terms_of({}, options.judging, default=True)
            model = options.parse_draft_model if is_calibrated else None
            drafter = AnswerDrafter(request, self._dispatcher, options.parse_max_draft, model)
            drafter.prepare(time.monotonic())
            self._entries[req] = _Entry(terms, drafter)

    def drop(self, req: Any) -> None:
        if req in self._entries:
            stopped = req.finished() and not isinstance(req.finished_reason, FINISH_ABORT)
            outcome = "kv_full" if req.is_retracted else "none" if stopped else "aborted"
            self._close(req, outcome, keep=False)
            del self._results[req]

    def poll(self, reqs: list[Any], options: Options, step_s: float) -> bool:
        """Takes in what the drafters have written. Returns whether all of `reqs` wait for more."""
        for req in reqs:
            entry, now = self._entries.get(req), time.monotonic()
            if entry and (req.to_finish or options.state != "on"):
                self._close(req, "aborted" if req.to_finish else "paused", keep=False)
            elif entry and entry.trial is None and req.output_ids:  # else its prefill is in flight
                entry.held_since = entry.held_since or now
                entry.seconds["draft"] = now - entry.held_since
                self._poll(req, entry, step_s, now)
        held = self._entries
        return all(req in held and held[req].trial is None and req.output_ids for req in reqs)

    def _poll(self, req: Any, entry: _Entry, step_s: float, now: float) -> None:
        drafter, first = entry.drafter, req.output_ids[0]
        drafter.poll(first, functools.partial(self._reader.ending, req), step_s, now)
        if drafter.failure:
            self._close(req, drafter.failure)
        elif drafter.is_complete:
            cuts = self._reader.boundaries(drafter.draft)
            entry.trial = PrefixTrial([first, *drafter.draft], cuts, entry.terms, self._suffix)
            if not cuts:
                self._close(req)

    def next_piece(self, batch: Any, most: int, cheap: int) -> tuple[int, Piece] | None:
        """For the oldest request that has its draft: its place in the batch, and what to run."""
        for index, req in enumerate(batch.reqs):
            if req in self._entries and (trial := self._entries[req].trial):
                room = self._judge.room(batch, req, trial.start)
                if piece := trial.next_piece(min(most, room), cheap):
                    return index, piece
                self._close(req, None if trial.passed else "kv_full")
        return None

    def note(self, req: Any, scores: tuple[list[float], list[float]], seconds: float) -> None:
        entry = self._entries[req]
        assert entry.trial is not None
        entry.trial.note(*scores)
        entry.seconds["judge"] += seconds
        if entry.trial.is_over:
            self._close(req)

    def results(self, reqs: list[Any]) -> dict[int, list[int] | None]:
        """By place in `reqs`, those that sit this round out: the tokens that passed, or None."""
        held: dict[int, list[int] | None] = {i: None for i, req in enumerate(reqs) if req in self}
        return held | {
            i: self._results.pop(req) for i, req in enumerate(reqs) if req in self._results
        }

    def _close(self, req: Any, outcome: str | None = None, *, keep: bool = True) -> None:
        entry = self._entries.pop(req)
        entry.drafter.close()
        draft, trial = entry.drafter.draft, entry.trial
        kept = draft[: trial.passed] if trial and keep else []
        details: dict[str, object] = {f"{phase}_seconds": s for phase, s in entry.seconds.items()}
        if entry.terms.audit and trial and trial.is_over:
            lengths = [boundary.length for boundary in trial.boundaries]
            details |= {"draft": draft, "boundaries": lengths, "scores": trial.scores}
            details |= {"judged_rows": trial.rows, "is_finished": self._reader.finishes(req, draft)}
            outcome = "audit"
        outcome = outcome or ("none" if not kept else "whole" if kept == draft else "part")
        self._results[req] = kept
        self._report(req, outcome, judged_tokens=len(kept), drafted_tokens=len(draft), **details)
        self._stats.count("parse_tokens", "kept", by=len(kept))
        self._stats.count("parse_tokens", "discarded", by=len(draft) - len(kept))
        for phase, seconds in entry.seconds.items():
            self._stats.count("parse_seconds", phase, by=seconds)

    def _report(self, req: Any, outcome: str, **details: object) -> None:
        """SGLang sends one such value with each token. This one goes with the second."""
        report = {"outcome": outcome, "judged_tokens": 0} | details
        req.customized_info = (req.customized_info or {}) | {FIELD: [None, report]}
        self._stats.count("parse_requests", outcome)

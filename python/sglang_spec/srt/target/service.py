"""Joins the planner to SGLang's requests, the other ranks and the clock."""

import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from sglang_spec import __version__
from sglang_spec.config.metrics import ACCOUNT
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.planner import Planner
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.policy.target.round import Block, Plan, Round, Times
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.messages import VERSION, Hello
from sglang_spec.protocol.vocabulary import fingerprint_of
from sglang_spec.srt.guard import survived
from sglang_spec.srt.releases.current import last_result
from sglang_spec.srt.step.profile import load_or_measure
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.target import kv, tracing
from sglang_spec.srt.target.grammar_drafts import GrammarDrafts
from sglang_spec.srt.target.head import HeadRun
from sglang_spec.srt.target.network import DrafterNetwork
from sglang_spec.srt.target.parse.runner import ParseRunner
from sglang_spec.srt.target.requests import describe, is_local
from sglang_spec.srt.target.results import Progress, StepInFlight
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import is_asynchronous

# From this long before a step should end, the host keeps asking the device whether it has.
EARLY_SHARE, EARLY_S = 0.05, 0.0005
BLOCKING_SHARE = 0.25  # of a step. A launch that takes longer is the step itself, as on a CPU.


class Drafts(NamedTuple):
    rows: Array  # of each request: see `trees.DRAFT`
    counts: Array  # of those, that are drafts to verify
    width: int  # of the step, if the runner has widths


class TargetService:
    """Every rank has one, but only the leader's has drafters, and it decides for all."""

    of_this_process: ClassVar["TargetService"]  # for a hook that is handed no scheduler

    def __init__(self, scheduler: Any, options: Options) -> None:
        self._scheduler, self._worker = scheduler, scheduler.draft_worker
        self._worker.service = TargetService.of_this_process = self
        self._ranks, self._secret, self._stats = Ranks(), secrets.token_bytes(16), Stats()
        runner, config, tokenizer = self._worker.runner, scheduler.model_config, scheduler.tokenizer
        profile = load_or_measure(runner, Ranks(whole=True), options.cost_profile, runner.most_rows)
        # PARSE has up to two copies of each request, and one that has ended may still be in flight.
        requests = RequestTable(4 * scheduler.req_to_token_pool.size + 4, config.vocab_size)
        hello = Hello(0, [VERSION], config.model_path[-200:], fingerprint_of(tokenizer))
        hello.release = __version__
        hello.tokenizer = (
            describe_tokenizer(tokenizer) if options.drafters or options.has_admin else None
        )
        hello.can_describe = hello.tokenizer is not None
        markers, leads = set(tokenizer.all_special_ids), self._ranks.is_leader
        drafters = Drafters(requests, hello, markers, self._stats, seed=secrets.randbits(64))
        self._telemetry = Telemetry(self._stats, options, leader=leads)
        self._network = DrafterNetwork(options, drafters, self._telemetry, leader=leads)
        shapes = runner.widths, runner.most_rows, [*runner.reaches.values()], runner.tree_width
        cost = CostModel(profile, *shapes)
        self._planner = Planner(options, cost, drafters, self._network)
        self._entries: dict[Any, int] = {}  # in the table, by SGLang's request
        self._parse: ParseRunner | None = None
        self.options = options
        if options.parse != "off":
            self._parse = ParseRunner(
                self._worker, tokenizer, self._planner, self._network, self._forget
            )
        self._grammar_drafts = GrammarDrafts(tokenizer, requests)
        self._guard = functools.partial(survived, self._stats, self._forget)
        self._is_asynchronous = is_asynchronous(scheduler.device) and bool(kv.lag())
        self._launch_blocks = True
        self._head_run: HeadRun | None = None
        # The round under way.
        self._round: Round | None = None
        self._plan: Plan | None = None
        self._gap_began_at: float | None = None
        self._has_head_trees = False
        self._started_at = 0.0

    @property
    def options(self) -> Options:
        return self._planner.options

    @options.setter
    def options(self, options: Options) -> None:
        runner = self._worker.runner
        tree, width = options.tree if runner.takes_trees else "off", runner.width
        self._planner.options = dataclasses.replace(options, tree=tree, num_draft_tokens=width)
        if options.memory == "off":
            self._planner.known.memory.clear()
        self._network.redirect(options)
        self._planner.round_stats.forget_fallbacks()  # they came about under other settings
        for req, entry in self._entries.items():
            if is_local(req, options.remote) and not self._planner.requests["is_local"][entry]:
                self._planner.requests.keep_local(entry)
                self._planner.drafters.withdraw(np.array([entry]))
                if self._parse:
                    self._parse.queue.give_up(req, "local")

    def forget_answers(self) -> None:
        self._planner.known.forget()

    def account_of(self, req: Any) -> dict[str, Any] | None:
        if (entry := self._entries.get(req)) is None:
            return None
        requests = self._planner.requests
        request = requests.arrived_as[entry]
        is_remote = not request.is_local and request.exclusion != "opt_out"
        return {"remote": is_remote} | requests.accounts.report(entry)

    def in_flight(self) -> StepInFlight | None:
        return getattr(last_result(self._scheduler), "spectre_step", None)

    def turn(self) -> None:
        if not self._ranks.is_leader:
            return
        idle = self._scheduler.is_fully_idle(ignore_waiting=True)
        with self._guard():
            for req in [r for r in self._entries if idle or r.finished_reason or r.is_retracted]:
                self._release(req)
            self._network.receive(promptly=idle)
            self._network.send()
            if self._telemetry.is_due(now := time.monotonic()):
                self._telemetry.export(now, self.options, self._network.summarize())

    def before_prefill(self, batch: Any) -> float:
        """The drafters read the new prompts meanwhile. Returns how long the prefill should take."""
        planner = self._planner
        prefill_s = planner.cost.time([0], [batch.extend_num_tokens])
        with self._guard():
            new = [req for req in batch.reqs if req not in self._entries]
            if new and self._ranks.is_leader:
                unread = sum(req.seqlen - req.prefix_len for req in new)
                entries, held = self._admit(new), self._parse.queue if self._parse else ()
                if len(exact := entries[[req not in held for req in new]]):
                    company = np.fromiter(self._entries.values(), np.int64)
                    room = self._scheduler.max_running_requests - len(company)
                    queued = max(0, min(room, len(self._scheduler.waiting_queue)))
                    planner.prepare(exact, company, planner.cost.time([0], [unread]), queued)
            self._network.send(prefill_s)
        return prefill_s

    def judge(self, batch: Any) -> dict[int, list[int]]:
        """The requests that PARSE keeps out of this verify, each with the tokens that it gains."""
        if self._parse is None:
            return {}
        with self._guard():
            if self._ranks.is_leader:
                self._admit(batch.reqs)  # a decode server has seen no prefill
        return self._parse.run(batch, self.in_flight(), self.options)

    def begin(self, progress: Progress) -> int:
        """Returns the width at which to stage the step, or 0."""
        planner, last, width = self._planner, progress.in_flight, 0
        self._round = self._plan = self._gap_began_at = None
        can_stage = self._is_asynchronous and self._worker.runner.can_stage
        with self._guard():
            if self._ranks.is_leader:
                entries = self._catch_up(progress.reqs, progress.lengths)
                round_ = self._round = planner.begin(entries, progress.allocated - kv.lag())
                if can_stage and last and not last.judged and self._may_have_gap(round_, last):
                    self._round = planner.stage(round_)
                    width = self._round.staged and 1 + self._round.staged
        return self._ranks.share(width) if can_stage else 0

    def _must_read(self, last: StepInFlight | None) -> bool:
        return not self._is_asynchronous or bool(last and not last.is_plain)

    def _may_have_gap(self, round_: Round, last: StepInFlight) -> bool:
        planner = self._planner
        return self._must_read(last) or planner.is_paced or planner.is_worth_a_gap(round_)

    def listen(self, last: StepInFlight | None) -> bool:
        """Returns whether the round is to have a gap, in which it chooses drafts."""
        has_gap = False
        with self._guard():
            if round_ := self._round:
                if last and not self._launch_blocks and self._may_have_gap(round_, last):
                    early_s = EARLY_SHARE * (last.ends_at - last.started_at) + EARLY_S
                    self._planner.listen(round_, last.ends_at - early_s, last.has_ended)
                has_gap = self._must_read(last) or self._planner.is_worth_a_gap(round_)
        return self._ranks.share(has_gap)

    def choose(self, progress: Progress, *, has_gap: bool) -> Drafts | None:
        """None if no request has any."""
        block, drafts = progress.read(), None
        self._gap_began_at = time.monotonic() if has_gap else None
        with self._guard():
            if (round_ := self._round) and not (has_gap and progress.is_over):
                run, self._head_run = self._head_run, None
                head = run.trees_for(self._entries) if run else None
                has_grammars = progress.has_grammar and round_.wants_drafts
                grammars = self._grammar_drafts.of(progress, round_) if has_grammars else None
                self._has_head_trees = head is not None
                plan = self._plan = self._planner.choose(
                    round_, block, has_gap=has_gap, head=head, grammars=grammars
                )
                if self._launch_blocks or not has_gap:
                    self._plan = self._planner.announce(plan)
                if most := plan.verified.max():
                    drafts = Drafts(plan.drafts[:, : 1 + most], plan.verified, 1 + plan.choice.size)
        return self._ranks.share(drafts) if has_gap else None

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Around the forward pass, to learn when the device begins it."""
        before = time.monotonic()
        yield
        after = time.monotonic()
        if self._plan and not self._launch_blocks:
            with self._guard():
                self._plan = self._planner.announce(self._plan)
        if self._round:
            self._launch_blocks = after - before > BLOCKING_SHARE * self._round.plain_s
        self._started_at = before if self._launch_blocks else after

    def launched(self, step: StepInFlight, batch: Any, accepted: Accepted) -> StepInFlight:
        """Notes what the step is for, and queues the head's next drafts behind it."""
        if (plan := self._plan) is None:
            return step
        step.plan, step.started_at, head_s = plan, self._started_at, 0.0
        if self._gap_began_at is not None:
            waited_s = plan.waited_s or 0.0
            step.gap_s = max(1e-9, step.started_at - self._gap_began_at - waited_s)
        elif (last := self.in_flight()) and not self._launch_blocks:
            step.started_at = max(step.started_at, last.ends_at)
        if head := self._worker.head:
            with self._guard():
                if count := self._planner.head_requests(plan, has_run=self._has_head_trees):
                    requests = self._planner.requests
                    self._head_run = head.launch(batch, count, plan, requests, accepted)
                    step.head_time, head_s = self._head_run.stopwatch, self._planner.head.seconds
        step.ends_at = step.started_at + plan.step_s + head_s
        return step

    def account(self, step: StepInFlight, block: Block) -> None:
        if step.plan:
            with self._guard():
                if step.judged:
                    active = [place for place in range(len(step.reqs)) if place not in step.judged]
                    block = Block(block.tokens[active], block.counts[active])
                head_s = step.head_time.wait() if step.head_time else 0.0
                step_s = max(1e-9, step.ends_at - step.started_at - head_s)
                self._planner.account(step.plan, block, Times(step_s, step.gap_s, head_s))
                tracing.record(step)

    def _admit(self, reqs: list[Any]) -> Array:
        """Their entries in the table. Those that are new to it get one."""
        entries = look_up(self._entries, reqs)
        for place in (new := (entries < 0).nonzero()[0]):
            req, requests = reqs[place], self._planner.requests
            entry = requests.admit(describe(req, self._secret, self.options.remote))
            entries[place] = self._entries[req] = entry
            requests.accounts.rows[entry] = getattr(req, "spectre_account", 0)
            self._planner.known.add_prediction(entry)
        if self._parse:
            for place in new:
                self._parse.queue.admit(reqs[place], int(entries[place]), self.options)
        return entries

    def _release(self, req: Any) -> None:
        entry, options = self._entries.pop(req), self.options
        if req.finished_reason and options.state != "paused":
            self._planner.known.remember(entry, req.output_ids, options.memory)
        if req.is_retracted:
            req.spectre_account = self._planner.requests.accounts.rows[entry].copy()
        self._planner.drafters.release(entry)
        if self._parse:
            self._parse.queue.drop(req)

    def _catch_up(self, reqs: list[Any], lengths: Array) -> Array:
        """Commits the tokens that SGLang has taken without a round having read them first.

        Without the overlap scheduler those are all, so they too must tell how good the drafts were.
        """
        entries = self._admit(reqs)
        missing = lengths - self._planner.requests["length"][entries]
        for place in (missing > 0).nonzero()[0]:
            tokens = np.array([reqs[place].output_ids[-missing[place] :]], np.int64)
            self._planner.commit(entries[[place]], Block(tokens, missing[[place]]))
        return entries

    def _forget(self) -> None:
        self._round = self._plan = self._head_run = None
        drafters = self._planner.drafters
        for address in drafters.by_address:
            drafters.reset(address, "an error in the target")
        for req, entry in self._entries.items():
            drafters.requests.remove(entry)
            if self._parse:
                self._parse.queue.drop(req)
        self._entries = {}

    def wakers(self) -> list[Any]:
        return self._network.wakers()

    def status(self) -> dict[str, Any]:
        judging = msgspec.to_builtins(self.options.judging)
        parse = judging | {"draft_model": self.options.parse_draft_model} if self._parse else None
        extras = {"parse": parse, "dspark": self.options.dspark_path}
        return self._telemetry.status(self.options) | self._network.status(self._planner) | extras


def send_accounts(original: Callable[..., Any], accumulator: Any, **kwargs: Any) -> Any:
    if any(accumulator.finished_reasons):
        reqs, account_of = accumulator.output_reqs, TargetService.of_this_process.account_of
        accumulator.customized_info[ACCOUNT] = [r.finished_reason and account_of(r) for r in reqs]
    return original(accumulator, **kwargs)

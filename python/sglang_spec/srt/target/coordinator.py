"""Joins the controller to the scheduler, the other ranks and the clock."""

import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.controller import Controller
from sglang_spec.policy.target.dispatch import Dispatcher
from sglang_spec.policy.target.pool import Pool
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.policy.target.round import Outcome, Plan, Round
from sglang_spec.protocol.arrays import Array, look_up
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.messages import VERSIONS, Hello
from sglang_spec.protocol.vocabulary import fingerprint_of
from sglang_spec.srt.guard import survived
from sglang_spec.srt.releases.current import last_result
from sglang_spec.srt.step.profile import load_or_measure
from sglang_spec.srt.step.ranks import Ranks
from sglang_spec.srt.target import kv
from sglang_spec.srt.target.grammar_drafts import GrammarDrafts, RequestGrammar
from sglang_spec.srt.target.head import HeadRun
from sglang_spec.srt.target.network import DrafterNetwork
from sglang_spec.srt.target.parse.runner import ParseRunner
from sglang_spec.srt.target.requests import describe
from sglang_spec.srt.target.results import Block, Progress, StepInFlight
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import is_asynchronous

# The host stops listening to drafters this long before a step should end, so as not to be late.
EARLY_SHARE, EARLY_S = 0.05, 0.0005
BLOCKING_SHARE = 0.25  # of a step. If launching takes longer, drafters are asked beforehand.


class DraftCoordinator:
    """Every rank has one, but only the leader's has drafters, and it decides for all."""

    def __init__(self, scheduler: Any, options: Options) -> None:
        self._scheduler, self._worker = scheduler, scheduler.draft_worker
        self._worker.coordinator = self
        self._ranks, self._secret, self._stats = Ranks(), secrets.token_bytes(16), Stats()
        runner, config, tokenizer = self._worker.runner, scheduler.model_config, scheduler.tokenizer
        profile = load_or_measure(runner, Ranks(whole=True), options.cost_profile, runner.most_rows)
        # PARSE has up to two copies of each request, and one that has ended may still be in flight.
        requests = RequestTable(4 * scheduler.req_to_token_pool.size + 4, config.vocab_size)
        hello = Hello(0, list(VERSIONS), config.model_path[-200:], fingerprint_of(tokenizer))
        hello.tokenizer = describe_tokenizer(tokenizer) if options.drafters else None
        hello.can_describe = hello.tokenizer is not None
        pool = Pool(requests, hello, seed=secrets.randbits(64))
        self._telemetry = Telemetry(self._stats, options, leader=self._ranks.is_leader)
        self._network = DrafterNetwork(options, pool, self._telemetry, leader=self._ranks.is_leader)
        dispatcher = Dispatcher(pool, set(tokenizer.all_special_ids), self._stats)
        cost = CostModel(profile, runner.widths, runner.most_rows)
        self._controller = Controller(options, cost, dispatcher, self._network)
        self.options = options
        self._parse: ParseRunner | None = None
        if options.parse != "off":
            self._parse = ParseRunner(self._worker, tokenizer, self._controller, self._network)
        self._grammar_drafts = GrammarDrafts(tokenizer)
        self._rows: dict[Any, int] = {}  # in the table, by SGLang's request
        self._guard = functools.partial(survived, self._stats, self._forget)
        self._is_asynchronous = is_asynchronous(scheduler.device) and bool(kv.lag())
        self._launch_blocks = True
        self._head_run: HeadRun | None = None
        # The round under way.
        self._round: Round | None = None
        self._plan: Plan | None = None
        self._gap_began_at: float | None = None
        self._started_at = 0.0

    @property
    def options(self) -> Options:
        return self._controller.options

    @options.setter
    def options(self, options: Options) -> None:
        runner = self._worker.runner
        tree, width = options.tree if runner.takes_trees else "off", runner.width
        self._controller.options = dataclasses.replace(options, tree=tree, num_draft_tokens=width)
        if options.memory == "off":
            self._controller.known.memory.corpus.clear()

    def forget_answers(self) -> None:
        self._controller.known.memory.forget()

    def in_flight(self) -> StepInFlight | None:
        return getattr(last_result(self._scheduler), "spectre_step", None)

    def turn(self) -> None:
        if not self._ranks.is_leader:
            return
        idle = self._scheduler.is_fully_idle(ignore_waiting=True)
        with self._guard():
            for req in [r for r in self._rows if idle or r.finished_reason or r.is_retracted]:
                self._release(req)
            self._network.receive(promptly=idle)
            self._network.send()
            if self._telemetry.is_due(now := time.monotonic()):
                self._telemetry.export(now, self.options, self._network.summarize())

    def before_prefill(self, batch: Any) -> float:
        """The drafters read the new prompts meanwhile. Returns how long the prefill should take."""
        controller = self._controller
        prefill_s = controller.cost.time([0], [batch.extend_num_tokens])
        with self._guard():
            new = [req for req in batch.reqs if req not in self._rows]
            if new and self._ranks.is_leader:
                unread = sum(req.seqlen - req.prefix_len for req in new)
                rows, held = self._admit(new), self._parse.queue if self._parse else ()
                if len(exact := rows[[req not in held for req in new]]):
                    company = np.fromiter(self._rows.values(), np.int64)
                    controller.prepare(exact, company, controller.cost.time([0], [unread]))
            self._network.send(prefill_s)
        return prefill_s

    def judge(self, batch: Any) -> dict[int, list[int]]:
        """The requests that PARSE keeps out of this verify, each with the tokens that it gains."""
        if self._parse is None:
            return {}
        if self._ranks.is_leader:
            self._admit(batch.reqs)  # a decode server has seen no prefill
        return self._parse.run(batch, self.in_flight(), self.options)

    def begin(self, reqs: list[Any], progress: Progress) -> bool:
        """Returns whether the round is to have a gap, in which it chooses drafts."""
        controller, speculates = self._controller, False
        self._round = self._plan = self._gap_began_at = None
        with self._guard():
            if self._ranks.is_leader:
                rows = self._catch_up(reqs, progress.lengths)
                round_ = self._round = controller.begin(rows, progress.allocated - kv.lag())
                last, until = progress.in_flight, -np.inf
                if last and not self._launch_blocks:
                    until = last.ends_at - EARLY_SHARE * (last.ends_at - last.started_at) - EARLY_S
                speculates = not self._is_asynchronous or controller.is_worth_a_gap(round_, until)
                speculates |= bool(last and not last.is_plain)  # that must be read in any case
        return self._ranks.share(speculates)

    def choose(self, reqs: list[Any], progress: Progress) -> tuple[Array, Array, Array] | None:
        """Each request's draft tokens, their parents and their count. None if there are none."""
        block, drafts = progress.read(), None
        self._gap_began_at = time.monotonic()
        with self._guard():
            if (round_ := self._round) and not progress.is_over:
                self._controller.commit(round_.rows, *block)
                self._network.receive(promptly=False)
                sources = self._head_drafts(round_, reqs), self._grammars(round_, progress)
                plan = self._plan = self._controller.choose(round_, *sources)
                if size := plan.verified.max():
                    trees = plan.trees
                    drafts = trees.tokens[:, :size], trees.parents[:, :size], plan.verified
        return self._ranks.share(drafts)

    @contextlib.contextmanager
    def launching(self, progress: Progress) -> Iterator[None]:
        """Around the forward pass. The drafters go on to the round after."""
        asks_first = self._plan is not None and self._launch_blocks
        if asks_first:
            self._ask_during()
        before = time.monotonic()
        yield
        self._started_at = after = time.monotonic()
        if self._round:
            self._launch_blocks = after - before > BLOCKING_SHARE * self._round.plain_s
            self._started_at = before if self._launch_blocks else after
        if self._plan is None:
            block = progress.read()
            if progress.in_flight and not self._launch_blocks:
                self._started_at = max(after, progress.in_flight.ends_at)
            with self._guard():
                if round_ := self._round:
                    self._controller.commit(round_.rows, *block)
                    self._network.receive(promptly=False)
                    head = self._head_drafts(round_, progress.reqs)
                    grammars = self._grammars(round_, progress)
                    self._plan = self._controller.review(round_, head, grammars)
        if not asks_first:
            self._ask_during()

    def _head_drafts(self, round_: Round, reqs: list[Any]) -> Forest | None:
        run, self._head_run = self._head_run, None
        return run.drafts_for(reqs, self._controller.requests.length[round_.rows]) if run else None

    def _grammars(self, round_: Round, progress: Progress) -> dict[int, RequestGrammar]:
        if not (progress.has_grammar and round_.wants_drafts):
            return {}
        return self._grammar_drafts.of(progress, self._controller.requests.room(round_.rows))

    def _ask_during(self) -> None:
        with self._guard():
            self._plan = self._plan and self._controller.ask_during(self._plan)

    def launched(self, step: StepInFlight, batch: Any, accepted: Accepted) -> StepInFlight:
        """Queues the head's drafts for the next round behind the step, if the plan has any."""
        if plan := self._plan:
            step.plan, step.started_at = plan, self._started_at
            step_s = self._controller.cost.time(plan.round.contexts, plan.verified)
            step.ends_at = step.started_at + step_s + plan.head_s
            if self._gap_began_at is not None:
                waited_s = plan.waited_s or 0.0
                step.gap_s = max(1e-9, step.started_at - self._gap_began_at - waited_s)
            if len(plan.head_for):
                with self._guard():
                    head, table = self._worker.head, self._controller.requests
                    self._head_run = head.launch(batch, plan, table, accepted)
                    step.head_time = self._head_run.stopwatch
        return step

    def account(self, step: StepInFlight, block: Block) -> None:
        if step.plan:
            with self._guard():
                active = [place for place in range(len(step.reqs)) if place not in step.judged]
                head_s = step.head_time.wait() if step.head_time else 0.0
                times = max(1e-9, step.ends_at - step.started_at - head_s), step.gap_s, head_s
                outcome = Outcome(block.tokens[active], block.counts[active], *times)
                self._controller.account(step.plan, outcome)

    def _admit(self, reqs: list[Any]) -> Array:
        """Their rows in the table. Those that are new to it get one."""
        rows = look_up(self._rows, reqs)
        for place in (new := (rows < 0).nonzero()[0]):
            req, request = reqs[place], describe(reqs[place], self._secret)
            rows[place] = self._rows[req] = self._controller.requests.admit(request)
            self._controller.known.predictions.add(self._rows[req])
        if self._parse:
            for place in new:
                self._parse.queue.admit(reqs[place], int(rows[place]), self.options)
        return rows

    def _release(self, req: Any) -> None:
        row, options = self._rows.pop(req), self.options
        if req.finished_reason and options.state != "paused":
            self._controller.known.memory.remember(row, req.output_ids, options.memory)
        self._controller.dispatcher.release(row)
        if self._parse:
            self._parse.queue.drop(req)

    def _catch_up(self, reqs: list[Any], lengths: Array) -> Array:
        """Adds the tokens that SGLang has taken without a round having read them first."""
        rows, table = self._admit(reqs), self._controller.requests
        missing = lengths - table.length[rows]
        if len(behind := (missing > 0).nonzero()[0]):
            tokens = np.concatenate([reqs[i].output_ids[-missing[i] :] for i in behind])
            table.append(rows[behind], missing[behind], tokens)
        return rows

    def _forget(self) -> None:
        self._round = self._plan = None
        pool = self._controller.pool
        for address in pool.drafters:
            pool.reset(address, "an error in the target")
        for req, row in self._rows.items():
            pool.requests.remove(row)
            if self._parse:
                self._parse.queue.drop(req)
        self._rows = {}

    def wakers(self) -> list[Any]:
        return self._network.wakers()

    def status(self) -> dict[str, Any]:
        judging = msgspec.to_builtins(self.options.judging)
        parse = judging | {"draft_model": self.options.parse_draft_model} if self._parse else None
        extras = {"parse": parse, "dspark": self.options.dspark_path}
        return (
            self._telemetry.status(self.options) | self._network.status(self._controller) | extras
        )

"""Joins the controller to the scheduler, the network and the clock."""

import dataclasses
import functools
import secrets
import time
from typing import Any

import msgspec

from sglang_spec.config.options import Options
from sglang_spec.policy.controller import Controller
from sglang_spec.policy.dispatch import Dispatcher
from sglang_spec.policy.pool import Pool
from sglang_spec.policy.request import Request
from sglang_spec.policy.round import Round
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol.messages import VERSIONS, Hello
from sglang_spec.srt.parse.court import Court
from sglang_spec.srt.ranks import Ranks
from sglang_spec.srt.role import fingerprint_of
from sglang_spec.srt.target.drafters import Drafters
from sglang_spec.srt.target.profile import load_or_measure
from sglang_spec.srt.target.requests import describe
from sglang_spec.srt.telemetry import Telemetry
from sglang_spec.verify.layout import Layout, Rows


class Exchange:
    """Every rank has one, but only the leader's has drafters, and it decides for all."""

    def __init__(self, scheduler: Any, options: Options) -> None:
        self._scheduler, self._worker = scheduler, scheduler.draft_worker
        self._worker.exchange = self
        self._ranks, self._secret = Ranks(), secrets.token_bytes(16)
        self._requests: dict[Any, Request] = {}
        self._round: tuple[Round, float] | None = None
        step, config, tokenizer = self._worker.step, scheduler.model_config, scheduler.tokenizer
        cost = step.cost(load_or_measure(self._worker, Ranks(whole=True), options.cost_profile))
        hello = Hello(0, list(VERSIONS), config.model_path[-200:], fingerprint_of(tokenizer))
        pool, stats = Pool(hello, config.vocab_size, seed=secrets.randbits(64)), Stats()
        dispatcher = Dispatcher(pool, set(tokenizer.all_special_ids), stats)
        self._controller = Controller(options, cost, dispatcher)
        self._takes_trees = step.takes_trees
        self.options = options
        self._telemetry = Telemetry(stats, options, leader=self._ranks.is_leader)
        self._court: Court | None = None
        if options.parse != "off":
            self._court = Court(self._worker, tokenizer, options, dispatcher, cost)
        if self._ranks.is_leader:
            self._drafters = Drafters(options, pool, stats, self._telemetry)
            if self._court:
                self._court.drafters = self._drafters

    @property
    def options(self) -> Options:
        return self._controller.options

    @options.setter
    def options(self, options: Options) -> None:
        tree = options.tree if self._takes_trees else "off"
        self._controller.options = dataclasses.replace(options, tree=tree)

    def turn(self) -> None:
        idle = self._scheduler.is_fully_idle(ignore_waiting=True)
        if idle:
            self._worker.picker.forget()
        if not self._ranks.is_leader:
            return
        for req in [r for r in self._requests if idle or r.finished() or r.is_retracted]:
            self._requests.pop(req).release()
            if self._court:
                self._court.docket.drop(req)
        self._drafters.receive(promptly=idle)
        self._drafters.send()
        if self._telemetry.is_due(now := time.monotonic()):
            self._telemetry.export(now, self.options, self._drafters.summarize())

    def announce(self, batch: Any) -> None:
        """Before a prefill: the drafters read the new prompts meanwhile."""
        if not self._ranks.is_leader:
            return
        if new := [req for req in batch.reqs if req not in self._requests]:
            company = [len(request.text) for request in self._requests.values()]
            unread = sum(req.seqlen - req.prefix_len for req in new)
            requests = {req: self._request(req) for req in new}
            held = self._court.docket if self._court else ()
            if exact := [requests[req] for req in new if req not in held]:
                self._controller.prepare(exact, company, unread, time.monotonic())
        self._drafters.send(self._controller.cost.time([0], [batch.extend_num_tokens]))

    def judge(self, batch: Any) -> dict[int, list[int]]:
        """The requests that PARSE keeps out of this verify, each with the tokens that it gains."""
        if self._court is None:
            return {}
        for req in batch.reqs if self._ranks.is_leader else ():
            self._request(req)  # a decode server has seen no prefill
        return self._court.sit(batch, self.options)

    def collect(self, batch: Any, spare_slots: list[int]) -> Layout:
        """The drafts to verify, after waiting for those that are worth it."""
        rows = self._ranks.share(self._decide(batch, spare_slots) if self._ranks.is_leader else [])
        return Layout(rows, [req.kv.kv_committed_len for req in batch.reqs])

    def _decide(self, batch: Any, spare_slots: list[int]) -> list[Rows]:
        controller, drafters = self._controller, self._drafters
        requests = list(map(self._request, batch.reqs))
        for request, spare in zip(requests, spare_slots, strict=True):
            request.spare_slots = spare
        round_ = controller.begin(requests, time.monotonic())
        drafters.send()
        while (patience := controller.patience(round_, time.monotonic())) > 0:
            drafters.receive(patience)
        head = self._worker.head and functools.partial(self._worker.head.draft, batch.reqs)
        drafts = controller.settle(round_, time.monotonic(), head)
        drafters.send(round_.plain_s)
        self._round = round_, time.monotonic()
        return [
            Rows([request.text[-1], *(n.token for n in draft)], [-1, *(n.parent for n in draft)])
            for request, draft in zip(requests, drafts, strict=True)
        ]

    def commit(self, tokens: list[list[int]]) -> None:
        if self._round is not None:
            (round_, started_at), self._round, now = self._round, None, time.monotonic()
            self._drafters.receive(promptly=False)
            self._controller.commit(round_, tokens, now)
            self._drafters.send()
            self._controller.account(round_, tokens, now - started_at)

    def _request(self, req: Any) -> Request:
        if req not in self._requests:
            self._requests[req] = describe(req, self._secret)
            if self._court:
                self._court.docket.admit(req, self._requests[req], self.options)
        request = self._requests[req]
        # A prefill yields a token too.
        if missing := req.output_ids[len(request.text) - request.prompt_length :]:
            request.commit(list(missing))
        return request

    def wakers(self) -> list[Any]:
        return self._drafters.transport.wakers()

    def status(self) -> dict[str, Any]:
        drafters = self._drafters.describe() if self._ranks.is_leader else []
        judging = msgspec.to_builtins(self.options.judging)
        parse = judging | {"draft_model": self.options.parse_draft_model} if self._court else None
        extras = {"drafters": drafters, "parse": parse, "dspark": self.options.dspark_path}
        return self._telemetry.status(self.options) | extras

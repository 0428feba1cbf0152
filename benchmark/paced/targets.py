"""One real drafter for many targets, which this process plays with the product's planner."""

import argparse
import contextlib
import os
import statistics
import time

import msgspec
import numpy as np

from sglang_spec.cli import launch, models
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import show_table
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, CostModel, Profile
from sglang_spec.policy.target.planner import Planner
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.policy.target.round import Block, Plan, Times
from sglang_spec.policy.target.trees import accepted_rows
from sglang_spec.protocol import vocabulary

from .device import Device
from .network import Network
from .rig import Rig, total

# A target that waited for drafts would hold up the others, which share its thread.
_OPTIONS = Options(role="target", mode="parallel", lookup="off")


class Sharing(msgspec.Struct):
    requests: int  # of all targets
    row_shares: list[float]  # for each target: of the rows that the drafter computed
    accepted_shares: list[float]  # and of the draft tokens that were accepted
    accept_length: float
    round_ms: float  # a target's. It is longer than its step when this process falls behind.
    target_step_ms: float
    rows_in_step: float  # the drafter's, from here on
    step_ms: float  # from launching a draft step to reading it
    host_ms: float  # its processes' CPU time for a step, with messages, planning and prefill
    cpu_share: float  # of a core


def _profile(device: Device) -> Profile:
    """What a server would measure, if its host took no time."""
    bend = max(2, round(device.read_s / device.row_s))
    rows = [1, bend, 4 * bend]
    seconds = [device.step_s(count, 0) for count in rows]
    return Profile(FORMAT_VERSION, {}, rows, seconds, 0.0, device.scale * device.key_s, 0.0)


class ScriptedTarget:
    """Its verify takes the device's time, and accepts what the language says."""

    def __init__(self, rig: Rig, network: Network, batch: int, tokens: int) -> None:
        self._rig, self.network, self._tokens = rig, network, tokens
        self._planner = Planner(
            _OPTIONS, CostModel(_profile(rig.device)), network.drafters, network
        )
        self._requests, self.stats = network.drafters.requests, network.drafters.stats
        # The first answers end one after the other, as later ones do.
        self._entries = np.array([self._admit(tokens * (n + 1) // batch) for n in range(batch)])
        self._plan: Plan | None = None
        self._step_s = self.due_at = 0.0

    def _admit(self, tokens: int) -> int:
        (prompt,) = self._rig.prompts(1)
        return self._requests.admit(TargetReq(np.array(prompt), len(prompt), len(prompt) + tokens))

    def round(self) -> None:
        planner, requests, entries = self._planner, self._requests, self._entries.copy()
        none = Block(np.zeros((len(entries), 1), np.int64), np.zeros_like(entries))
        if self._plan:
            planner.commit(entries, block := self._verify(self._plan))
            planner.account(self._plan, block, Times(self._step_s, 0.0))
        for place in (requests["length"][entries] >= requests["max_length"][entries]).nonzero()[0]:
            planner.drafters.release(int(entries[place]))
            entries[place] = self._admit(self._tokens)
        round_ = planner.begin(entries, requests["max_length"][entries])
        self._entries, self._plan = entries, planner.choose(round_, none, has_gap=True)
        self._plan = planner.announce(self._plan)
        size = len(entries) + int(self._plan.verified.sum())
        self._step_s = self._rig.device.step_s(size, int(round_.contexts.sum()))
        self.due_at = time.monotonic() + self._step_s

    def _verify(self, plan: Plan) -> Block:
        """Each request's true next tokens, and how many of them the step yields."""
        round_, most = plan.round, _OPTIONS.num_steps + 1
        tokens = [self._requests.texts[round_.entries, round_.contexts - 1].astype(np.int64)]
        for _ in range(most):
            tokens.append(self._rig.language.following[tokens[-1]])
        truth = np.column_stack(tokens[1:])
        passed = accepted_rows(plan.drafts, plan.verified, truth, np.full(len(truth), most))
        return Block(truth, 1 + passed.sum(1))


def _play(targets: list[ScriptedTarget], seconds: float) -> None:
    ends_at = time.monotonic() + seconds
    while (now := time.monotonic()) < ends_at:
        target = min(targets, key=lambda target: target.due_at)
        time.sleep(max(0.0, target.due_at - now))
        target.round()


def measure(rig: Rig, args: argparse.Namespace) -> Sharing:
    pair = rig.pairs[0]
    launch.bring_up([pair.drafter])
    drafter = Client(pair.drafter.url)
    fingerprint = vocabulary.fingerprint_of(models.Tokenizer(pair.drafter.model).loaded)
    batch, targets = max(1, args.requests // args.targets), []
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, pair.target.cores or ())
        for number in range(args.targets):
            network = Network(pair.link, fingerprint, number, batch)
            stack.callback(network.close)
            targets.append(ScriptedTarget(rig, network, batch, args.tokens))
        _play(targets, args.seconds / 3)  # they connect, and the policies settle
        for target in targets:
            target.stats.counters.clear()
        before, cpu_s = drafter.require("draft"), pair.drafter.cpu_seconds()
        _play(targets, args.seconds)
        cpu_s = pair.drafter.cpu_seconds() - cpu_s
        counters = drafter.require("draft").counted_since(before)

    def counted(*key: str) -> list[float]:
        counters = (target.stats.counters.items() for target in targets)
        return [sum(n for name, n in own if name[: len(key)] == key) for own in counters]

    rows = [counters.get(f"drafted_rows.{target.network.name}", 0) for target in targets]
    accepted, rounds = counted("draft_tokens", "accepted"), sum(counted("rounds"))
    if not sum(accepted):
        raise CommandError("No target accepted a draft.")
    return Sharing(
        requests=batch * len(targets),
        row_shares=[count / sum(rows) for count in rows],
        accepted_shares=[count / sum(accepted) for count in accepted],
        accept_length=1 + sum(accepted) / (batch * rounds),
        round_ms=1e3 * args.seconds * len(targets) / rounds,
        target_step_ms=1e3 * sum(counted("round_seconds", "verify")) / rounds,
        rows_in_step=sum(rows) / total(counters, "drafter_steps"),
        step_ms=1e3 * counters["drafter_seconds.alone"] / counters["drafter_steps.alone"],
        host_ms=1e3 * cpu_s / total(counters, "drafter_steps"),
        cpu_share=cpu_s / args.seconds,
    )


def _evenness(shares: list[float]) -> str:
    index = statistics.mean(shares) ** 2 / statistics.mean(share**2 for share in shares)
    return f"{min(shares):.1%} to {max(shares):.1%}, Jain's index {index:.3f}"


def show(result: Sharing) -> None:
    figures = {
        "A target's share of the drafter's rows": _evenness(result.row_shares),
        "Its share of the accepted drafts": _evenness(result.accepted_shares),
        "Accept length": f"{result.accept_length:.2f}",
        "A target's round; its step, ms": f"{result.round_ms:.1f}; {result.target_step_ms:.1f}",
        "Rows in a step of the drafter": f"{result.rows_in_step:.0f}",
        "That step, ms": f"{result.step_ms:.2f}",
        "The drafter's host time for a step, ms": f"{result.host_ms:.2f}",
        "Its use of a core": f"{result.cpu_share:.0%}",
    }
    title = f"{len(result.row_shares)} targets, {result.requests} requests (simulated)"
    show_table(title, ("Figure", "Value"), figures.items())

"""The target's one controller: what to ask for, whether to wait, and what to verify.

A round is `begin`, the last step's `commit`, `choose` or `review`, `ask_during`, and `account`.
Only `commit` and `choose` keep the device waiting, and neither has a loop over requests.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target import calibration, trees, wait
from sglang_spec.policy.target.budget import Budget, Choice
from sglang_spec.policy.target.chains import Chains
from sglang_spec.policy.target.dispatch import Dispatcher
from sglang_spec.policy.target.grammar import VISIT_S, Constraints, Grammar
from sglang_spec.policy.target.head import HeadPolicy
from sglang_spec.policy.target.interference import Interference
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.round import Outcome, Plan, Round
from sglang_spec.policy.target.round_stats import RoundStats
from sglang_spec.policy.target.trees import DraftTrees, ModelDrafts, Shape
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.link import Link

# Trees should be back when this much of a step has passed, so that they are read before it ends.
DUE_SHARE = 0.85
LAUNCH_SHARE = 0.25  # of a step, that is left for launching a plain one behind it
_BENEFIT_WEIGHT = 0.2
_MOST_ROWS_FOR_ONE = 8
Grammars = Mapping[int, Grammar]  # by the request's place in the batch


def _tolls(link: Link, batch: int, rate: float) -> tuple[float, float]:
    """The larger the batch, the more rows a drafter computes for each that is verified."""
    row_s = min(batch, _MOST_ROWS_FOR_ONE) * link.prefill_s + link.step_s / batch
    return rate * row_s, rate * link.prefill_s


def _with_better(plan: Plan, others: DraftTrees | None) -> Plan:
    """A request takes the other draft if that is better than the one it has."""
    if others is None:
        return plan
    round_, price = plan.round, plan.round.asking_price
    best = plan.trees.or_else(others, others.profits(price) > plan.trees.profits(price))
    choice = round_.budget.choose(best.survivals, round_.share)
    return plan._replace(trees=best, choice=choice, verified=choice.counts)


class Network(Protocol):
    """The pool's messages, and the clock."""

    def now(self) -> float: ...

    def send(self, next_step_s: float | None = None, due_s: float = 0.0) -> None:
        """See `Pool.outgoing`."""

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        """Returns once something has come. `promptly` is false if messages have lain unread."""


class Controller:
    def __init__(
        self, options: Options, cost: CostModel, dispatcher: Dispatcher, network: Network
    ) -> None:
        self.options, self.cost, self.dispatcher, self._network = options, cost, dispatcher, network
        self.pool, self.stats = dispatcher.pool, dispatcher.stats
        self.requests = self.pool.requests
        self.known = KnownText(self.requests, options.memory_tokens)
        self._round_stats = RoundStats(cost, self.pool, self.stats)
        self._switch, self._interference, self._head = wait.Switch(), Interference(), HeadPolicy()
        self.latest: Round | None = None
        self._wanted = np.zeros(0, bool)  # its requests that drafters are to draft for
        # Tokens that drafts have lately brought a round, or would have, by whether trees had come.
        self._benefits = {False: np.inf, True: np.inf}
        self._has_news, self._messages_seen = False, 0
        # The latest round's drafts before any wait, and its profit but for the head.
        self._without_head: tuple[Plan, float]

    def prepare(self, rows: Array, company: Array, prefill_s: float) -> None:
        """Lets drafters read new prompts during the prefill. They will be decoded in `company`."""
        round_ = self._new_round(rows, self.requests.length[company], rows)
        wanted = self.dispatcher.assign(round_, self._network.now(), prefill_s)
        self.dispatcher.ask_now(round_, rows[wanted], ahead=round_.overlaps)

    def begin(self, rows: Array, kv_limits: Array) -> Round:
        round_ = self.latest = self._new_round(rows, self.requests.length[rows], kv_limits)
        self.pool.note_round()
        self._wanted = self.dispatcher.assign(round_, self._network.now())
        if round_.wants_drafts:
            self.known.index(rows, round_.options, round_.rate)
        return round_

    def is_worth_a_gap(self, round_: Round, listen_until: float) -> bool:
        """Drafts need the last step's tokens. A plain step can be launched before they exist.

        First it takes in trees, while the device works and for as long as any are due.
        """
        options, requests, network = round_.options, self.requests, self._network
        if options.state != "on" or not round_.wants_drafts:
            return False
        insists = round_.share is not None or options.mode == "ordinary"
        cost = -np.inf if insists else round_.rate * self._round_stats.gap_s
        while max(self._benefits.values()) > cost and ((requests.depth > 0) & ~requests.done).any():
            is_plain = self._benefits[requests.messages != self._messages_seen] <= cost
            lead_s = is_plain * LAUNCH_SHARE * round_.plain_s
            if (left_s := listen_until - lead_s - network.now()) <= 0:
                break
            network.receive(left_s)
        self._has_news = requests.messages != self._messages_seen
        return self._benefits[self._has_news] > cost

    def commit(self, rows: Array, tokens: Array, counts: Array) -> None:
        """tokens: [requests, most], of which the first `counts` are new."""
        self.requests.append(rows, counts, tokens[np.arange(tokens.shape[1]) < counts[:, None]])

    def choose(
        self, round_: Round, head: Forest | None = None, grammars: Grammars | None = None
    ) -> Plan:
        """The drafts to verify, after waiting for those that are worth it.

        `head` has what the head has drafted behind the last step, owned by places in the batch.
        """
        if round_.options.state != "on" or not round_.wants_drafts:
            return self.review(round_, head, grammars)
        shape, chains = self._sources(round_, grammars)
        plan = at_hand = self._plan(round_, shape, chains)
        by_head = self._head_trees(round_, head, shape, chains)
        self._wanted &= ~plan.trees.run_past(round_.options.num_steps)
        if round_.options.mode != "parallel":
            plan = self._wait(plan, shape, chains, by_head)
        wait_cost = round_.rate * (plan.waited_s or 0.0)
        self._without_head = at_hand, plan.choice.profit - wait_cost
        plan = _with_better(plan, by_head)
        self._note_benefit(plan.choice.profit - wait_cost)
        return plan._replace(ahead=int(at_hand.trees.has_model.sum()))

    def review(
        self, round_: Round, head: Forest | None = None, grammars: Grammars | None = None
    ) -> Plan:
        """The drafts that a plain step could have verified. They show when to begin again."""
        none = np.zeros(len(round_.rows), np.int64)
        if not round_.wants_drafts:
            lengths = self.requests.length[round_.rows]
            return Plan(round_, lengths, DraftTrees.empty(len(none)), Choice(none, 0.0), none)
        shape, chains = self._sources(round_, grammars)
        at_hand = self._plan(round_, shape, chains)
        by_head = self._head_trees(round_, head, shape, chains)
        seen = None if round_.options.mode == "parallel" else self._outlook(at_hand, by_head)
        by_waiting = max(0.0, seen.gain - self._cost_of(seen, round_)) if seen else 0.0
        self._without_head = at_hand, at_hand.choice.profit + by_waiting
        plan = _with_better(at_hand, by_head)
        self._note_benefit(plan.choice.profit + by_waiting)
        return plan._replace(verified=none, ahead=int(at_hand.trees.has_model.sum()))

    def ask_during(self, plan: Plan) -> Plan:
        """Sets the drafters and the head to work on the round after, while the plan's step runs."""
        round_, requests = plan.round, self.requests
        if round_.options.dspark_path and round_.options.state == "on" and round_.wants_drafts:
            at_hand, profit = self._without_head
            # Drafts that bring less than a gap costs are not verified.
            to_beat = max(profit, round_.rate * self._round_stats.gap_s)
            places = self._head.wanted(at_hand, requests.room(round_.rows) > 1, to_beat)
            plan = plan._replace(head_for=places, head_s=self._head.timing.at_most(len(places)))
        step_s = self.cost.time(round_.contexts, plan.verified) + plan.head_s
        self.dispatcher.ask_during(plan, self._wanted)
        self._network.send(step_s, DUE_SHARE * step_s)
        # A drafter that is still reading a prompt works on in any case.
        rows = round_.rows[self._wanted]
        return plan._replace(shows_interference=bool(len(rows) and requests.is_ready(rows).all()))

    def account(self, plan: Plan, outcome: Outcome) -> None:
        if outcome.head_s:
            self._head.timing.note(len(plan.head_for), outcome.head_s)
        if not outcome.counts.any():
            return
        predicted_s = self.cost.time(plan.round.contexts, plan.verified)
        for candidates in plan.trees.candidates:
            candidates.score(outcome.tokens, outcome.counts, self.pool.calibration)
        self._switch.note_round(outcome.step_s, waited=plan.waited_s is not None)
        self._note_interference(plan, outcome.step_s, predicted_s)
        self._round_stats.note(plan, outcome, predicted_s)
        self.cost.observe(self.cost.rows(plan.verified), predicted_s, outcome.step_s)
        self.stats.gauges[("rollback_share",)] = self._switch.rollback_share
        self.stats.gauges[("rollback_threshold",)] = min(self._switch.threshold, 10.0)

    def exact_rate(self) -> float:
        """The tokens a second that rounds would now yield, with every request in them."""
        arrived = self.requests.arrived_as
        rows = [row for row, request in arrived.items() if not request.is_whole_answer]
        return self._pace(self.requests.length[rows])[1]

    def _pace(self, contexts: Array) -> tuple[float, float]:
        """A plain step's time, and the tokens a second."""
        plain_s = self.cost.time(contexts, np.zeros_like(contexts))
        return plain_s, max(1.0, self._round_stats.speedup) * len(contexts) / plain_s

    def _new_round(self, rows: Array, contexts: Array, kv_limits: Array) -> Round:
        options, (plain_s, rate) = self.options, self._pace(contexts)
        budget = Budget(self.cost, contexts, rate, options.num_draft_tokens - 1)
        overlaps, tolls = options.mode != "ordinary" or options.state == "shadow", (0.0, 0.0)
        links = [drafter.link for drafter in self.pool.drafters.values() if drafter.link.up]
        # A drafter that its users keep busy works during the verify whatever we ask of it.
        is_steered = any(link.limit != "users" for link in links)
        if (options.mode, options.state) == ("auto", "on") and is_steered:
            overlaps = self._interference.in_next_round
            if not self._interference.pays:
                tolls = min(_tolls(link, len(contexts), rate) for link in links)
        return Round(options, rows, contexts, kv_limits, plain_s, rate, budget, overlaps, *tolls)

    def _sources(self, round_: Round, grammars: Grammars | None) -> tuple[Shape, list[Chains]]:
        options, rows, lengths = round_.options, round_.rows, self.requests.length[round_.rows]
        shape = Shape(
            lengths,
            sizes=np.minimum(round_.budget.size, round_.kv_limits - lengths),
            depths=np.minimum(options.num_steps, self.requests.room(rows)),
            floor=round_.asking_price / 2,
            branch=round_.share is None and options.tree == "on",
        )
        if grammars:
            constraints = Constraints(
                grammars,
                sizes=np.minimum(shape.sizes, self.requests.room(rows)).clip(
                    0, options.longest_draft
                ),
                floor=round_.asking_price + round_.rate * VISIT_S * (round_.share is None),
                propose_after=lambda at, path: self.known.propose_after(rows[at], path, options),
            )
            shape = shape._replace(constraints=constraints)
        return shape, self.known.propose(rows, options)

    def _plan(self, round_: Round, shape: Shape, chains: list[Chains]) -> Plan:
        requests, rows = self.requests, round_.rows
        remote = ModelDrafts(
            requests.drafts(rows),
            trees.REMOTE,
            calibration.DRAFTERS + requests.link[rows],
            requests.kind[rows] + (requests.skipped[rows] > 0),
        )
        grown = trees.grow(remote, chains, shape, self.pool.calibration)
        choice = round_.budget.choose(grown.survivals, round_.share)
        return Plan(round_, shape.lengths, grown, choice, choice.counts)

    def _outlook(self, plan: Plan, by_head: DraftTrees | None) -> wait.Outlook | None:
        if not self._wanted.any():
            return None
        head_gain = by_head.profits(plan.round.price) if by_head else None
        return wait.outlook(plan, self._wanted, self.pool, head_gain, self._network.now())

    def _wait(
        self, plan: Plan, shape: Shape, chains: list[Chains], by_head: DraftTrees | None
    ) -> Plan:
        round_, network = plan.round, self._network
        if (seen := self._outlook(plan, by_head)) is None:
            return plan
        full_yield = len(round_.rows) * max(0.1, self._round_stats.accept_length - 1)
        pays = self._switch.should_wait(seen.gain, self._cost_of(seen, round_), full_yield)
        if not (pays or self._must_wait(round_, seen)):
            return plan
        started_at = heard_at = network.now()
        foreseen, profit, pass_s = seen, plan.choice.profit, 0.0
        self.dispatcher.ask_now(round_, round_.rows[seen.awaited])
        network.send(due_s=seen.wait_s if round_.share is None else 0.0)
        deadline, in_time = wait.Deadline(plan, started_at), set(seen.drafters)
        while seen and (pays or self._must_wait(round_, seen)):
            deadline.move(plan, seen, pays, now := network.now())
            if now >= deadline.at:
                self.stats.count("missed_deadlines")
                for drafter in seen.drafters:
                    drafter.breaker.note_wait(in_time=False)
                    in_time.discard(drafter)
                break
            messages = self.requests.messages
            network.receive(deadline.at - now)
            if self.requests.messages != messages:
                plan = self._plan(round_, shape, chains)
                # Deeper trees come with the next pass, which is about as long as the last.
                pass_s, heard_at = network.now() - heard_at, network.now()
                pass_s -= max(d.link.round_trip_s + d.link.step_s for d in seen.drafters)
            if seen := self._outlook(plan, by_head):
                pays = seen.gain > round_.rate * max(seen.wait_s, pass_s)
        for drafter in in_time:
            drafter.breaker.note_wait(in_time=True)
        waited_s = network.now() - started_at
        self._switch.note_wait(foreseen, round_, plan.choice.profit - profit, waited_s)
        return plan._replace(waited_s=waited_s)

    def _cost_of(self, seen: wait.Outlook, round_: Round) -> float:
        return round_.rate * (seen.wait_s + self._switch.overrun_s)

    def _must_wait(self, round_: Round, seen: wait.Outlook) -> bool:
        if round_.options.mode == "ordinary":
            return seen.any_empty or round_.share is not None
        return seen.any_empty and seen.gain > 0 and self._switch.is_probe_due(seen.wait_s)

    def _head_trees(
        self, round_: Round, forest: Forest | None, shape: Shape, chains: list[Chains]
    ) -> DraftTrees | None:
        if forest is None or not len(forest):
            return None
        kinds = self.requests.kind[round_.rows]
        drafts = ModelDrafts(forest, trees.HEAD, np.full(len(kinds), calibration.HEAD), kinds)
        grown = trees.grow(drafts, chains, shape, self.pool.calibration)
        self._head.note(grown.survivals[grown.has_model])
        return grown

    def _note_benefit(self, tokens: float) -> None:
        known = self._benefits[self._has_news]
        known = tokens if known == np.inf else known + _BENEFIT_WEIGHT * (tokens - known)
        self._benefits[self._has_news], self._messages_seen = known, self.requests.messages

    def _note_interference(self, plan: Plan, step_s: float, predicted_s: float) -> None:
        round_, interference = plan.round, self._interference
        if (round_.options.mode, round_.options.state) != ("auto", "on"):
            return
        links = (drafter.link for drafter in self.pool.drafters.values())
        draft_step_s = max((link.step_s for link in links if link.rows), default=0.0)
        interference.note_drafting(self._round_stats.accept_length * draft_step_s, predicted_s)
        overlapped = round_.overlaps if plan.shows_interference else None
        interference.note_step(overlapped, step_s, predicted_s)
        self.stats.gauges[("interference",)] = interference.slowdown

"""The target's decisions in a round: what to ask for, whether to wait, and what to verify.

A round is `begin`, `choose`, `announce` and `account`. Only `choose` keeps the device waiting.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.target import grammar, trees, wait
from sglang_spec.policy.target.budget import Budget, Choice
from sglang_spec.policy.target.compression import TimeToRead
from sglang_spec.policy.target.drafters import Drafter, Drafters
from sglang_spec.policy.target.head import HeadPolicy
from sglang_spec.policy.target.interference import Interference
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.round import Block, Plan, Round, Times
from sglang_spec.policy.target.round_stats import RoundStats
from sglang_spec.protocol.arena import Forest
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.remote_reqs import GRAMMAR, HEAD, NO_LINK, NO_NODE

# A drafter that has been no use drafts for one request, for a few rounds in every so many.
PROBE_PERIOD, PROBE_ROUNDS = 100, 8
# A drafter that reads a prompt for more rounds than this misses much of a typical answer.
READING_ROUNDS = 8
DUE_SHARE = 0.97  # of a step, after which the trees that were drafted during it should be here
MIN_HIT_RATE = 0.1
USUAL_ANSWER = 256  # tokens. Few requests use all that they may.
PACED_STEPS = 3  # a drafter that rests for longer than so many plain steps is not waited for
_GLANCE_S = 2e-5  # at the network, while the step may end at any moment
_BENEFIT_WEIGHT = 0.2
_RECENT_ROUNDS = 5
Grammars = Mapping[int, grammar.Grammar]  # by the request's place in the batch


class Network(Protocol):
    """The drafters' messages, and the clock."""

    def now(self) -> float: ...

    def send(self, next_step_s: float | None = None, due_s: float = 0.0) -> None:
        """See `Drafters.outgoing`."""

    def receive(self, timeout_s: float = 0.0, *, promptly: bool = True) -> None:
        """Returns once something has come. `promptly` is false if messages have lain unread."""


class HeadTrees(NamedTuple):
    """What the head has drafted behind the last step."""

    entries: Array  # -1 for a request that has gone since
    lengths: Array  # of the texts that they follow
    forest: Forest
    seconds: float


class Planner:
    def __init__(
        self, options: Options, cost: CostModel, drafters: Drafters, network: Network
    ) -> None:
        self.options, self.cost, self.drafters, self._network = options, cost, drafters, network
        self.requests, self.stats = drafters.requests, drafters.stats
        self.known = KnownText(self.requests, options.memory_tokens)
        self.round_stats = RoundStats(cost, drafters)
        self._interference, self.head = Interference(), HeadPolicy()
        self.latest: Round | None = None
        self._rounds = 0
        self.is_paced = False  # its drafters rest for rounds at a time
        self._wanted = np.zeros(0, bool)  # the latest round's requests that drafters are asked for
        self._due_s = 0.0  # of the last round's wait, if nothing has been drafted ahead since
        self._benefit: float | None = None  # tokens that drafts have lately brought a round
        self._chosen_sizes = collections.deque[int](maxlen=_RECENT_ROUNDS)

    def prepare(self, entries: Array, company: Array, prefill_s: float, queued: int = 0) -> None:
        """Lets drafters read new prompts during the prefill.

        They will be decoded in `company`, which the `queued` requests are about to join.
        """
        round_ = self._new_round(entries, self.requests["length"][company], entries)
        self._ask(round_, entries[self._assign(round_, prefill_s, queued)], ahead=round_.overlaps)

    def begin(self, entries: Array, kv_limits: Array) -> Round:
        round_ = self.latest = self._new_round(entries, self.requests["length"][entries], kv_limits)
        self._rounds += 1
        for drafter in self.drafters:
            drafter.note_round()
        self._wanted = self._assign(round_)
        if round_.wants_drafts:
            self.known.take_in(entries, round_.options)
        return round_

    def stage(self, round_: Round) -> Round:
        """At the second widest that recent rounds chose: spare rows cost less than cut drafts."""
        size = min(sorted(self._chosen_sizes)[-2:], default=0)
        may_draft = round_.wants_drafts and round_.options.state == "on"
        return round_._replace(staged=size * (may_draft and size in round_.budget.sizes))

    def _use_staged(self, plan: Plan) -> Plan:
        """Unless another width brings more than setting the step up again costs: another gap."""
        round_ = plan.round
        self._chosen_sizes.append(plan.choice.size)
        if round_.staged in (0, plan.choice.size) or round_.share is not None:
            return plan
        choice = round_.budget.choose_at(plan.drafts["survival"][:, 1:], round_.staged)
        is_close = choice.size and choice.profit + self._gap_cost(round_) >= plan.choice.profit
        return plan._replace(choice=choice, verified=choice.counts) if is_close else plan

    def is_worth_a_gap(self, round_: Round) -> bool:
        """Drafts need the last step's tokens. A plain step can be launched before they exist."""
        if round_.options.state != "on" or not round_.wants_drafts:
            return False
        insists = round_.share is not None or round_.options.mode == "ordinary"
        if insists or self._benefit is None or self._benefit > self._gap_cost(round_):
            return True
        # Recent rounds say little after a drafter's rest, or about a batch that has just come.
        hoped = self.requests.count_trees(round_.entries) * (wait.HOPED - round_.price)
        return hoped > self._gap_cost(round_)

    def listen(self, round_: Round, busy_until: float, has_ended: Callable[[], bool]) -> None:
        """Takes in trees while the device works, for as long as any are to come."""
        requests, entries = self.requests, round_.entries
        while (left_s := busy_until - self._network.now()) > 0 or not has_ended():
            if not ((requests["depth"][entries] > 0) & ~requests["is_done"][entries]).any():
                break
            self._network.receive(max(left_s, _GLANCE_S))

    def commit(self, entries: Array, block: Block) -> None:
        requests, tallies = self.requests, self.drafters.calibration.tallies
        trees.commit(requests.facts, requests.texts, requests.nodes, tallies, entries, *block)

    def choose(
        self,
        round_: Round,
        block: Block,
        *,
        has_gap: bool,
        head: HeadTrees | None = None,
        grammars: Grammars | None = None,
    ) -> Plan:
        """From the last step's tokens to this one's drafts.

        Without a gap the step is a plain one. Its drafts only show when a gap would pay again.
        """
        entries, requests = round_.entries, self.requests
        self.commit(entries, block)
        self._network.receive(promptly=False)
        none = np.zeros(len(entries), np.int64)
        self._heed_rests(round_)
        if round_.wants_drafts:
            verifies = has_gap and round_.options.state == "on"
            if verifies and self._due_s:  # it will wait again, so drafters begin while it plans
                self._ask(round_, entries[self._wanted], ahead=False)
                self._network.send(due_s=self._due_s)
            if head:
                requests.plant(HEAD, head.entries, head.lengths, head.forest)
                self.head.seconds = head.seconds
            self.known.propose(entries, round_.options)
            ahead = requests.count_trees(entries)
            plan = self._wait(self._plan(round_, grammars), grammars, may_wait=verifies)
            verified = plan.choice.counts if verifies else none
            plan = plan._replace(verified=verified, ahead=ahead)
            if self.cost.widths and verified.any():
                plan = self._use_staged(plan)
        else:
            drafts = np.zeros((len(entries), 1), trees.DRAFT)
            plan = Plan(round_, drafts, Choice(none, 0.0), none, requests["length"][entries])
        return plan

    def announce(self, plan: Plan) -> Plan:
        """Has the drafters go on to the round after. A launch that does not block comes first."""
        round_, requests, entries = plan.round, self.requests, plan.round.entries
        is_ready, overlaps = requests.is_ready(entries), round_.overlaps
        # One that is still reading a prompt works on in any case.
        wanted = self._wanted if overlaps else self._wanted & ~is_ready
        if plan.waited_s is not None and round_.options.mode == "auto":
            # A drafter that is short of time gets more out of it when it is waited for.
            scarce = [drafter for drafter in self.drafters if drafter.link.limit == "users"]
            wanted = (
                wanted & ~(is_ready & self.drafters.held_by(scarce, entries)) if scarce else wanted
            )
        self._due_s = plan.due_s * (not (wanted & is_ready).any())
        if self.is_paced:  # its time brings most where no outcome but the next token is in doubt
            wanted = wanted & (plan.verified == 0)
        requests.ask(entries[~wanted], 0)
        self._ask(round_, entries[wanted], ahead=overlaps)
        if overlaps:
            requests.note_pending(entries, plan.drafts, plan.verified)
        step_s = self.cost.time(round_.contexts, plan.rows)
        self._network.send(step_s, DUE_SHARE * step_s)
        shows = bool(wanted.any() or not overlaps) and bool(
            self._wanted.any() and is_ready[self._wanted].all()
        )
        return plan._replace(step_s=step_s, shows_interference=shows)

    def head_requests(self, plan: Plan, *, has_run: bool) -> int:
        """Call once the plan's step is launched: for how many the head is to run behind it."""
        round_ = plan.round
        if round_.options.state != "on" or not round_.wants_drafts:
            return 0
        if has_run:  # drafts that bring less than a gap costs are not verified
            without = round_.budget.choose(self._grow(round_, with_head=False)["survival"][:, 1:])
            least = self._gap_cost(round_)
            self.head.note(round_, max(least, plan.choice.profit) - max(least, without.profit))
        return self.head.requests_for(round_)

    def account(self, plan: Plan, block: Block, times: Times) -> None:
        """`block` has no tokens for a request that had ended already."""
        if not block.counts.any():
            return
        self.round_stats.note(plan, block, times)
        self.cost.observe(self.cost.rows(plan.rows), plan.step_s, times.step_s)
        if (plan.round.options.mode, plan.round.options.state) == ("auto", "on"):
            overlapped = plan.round.overlaps if plan.shows_interference else None
            self._interference.note_step(overlapped, times.step_s, plan.step_s)
            self.stats.gauges[("interference",)] = self._interference.slowdown

    def exact_rate(self) -> float:
        """The tokens a second that rounds would now yield, with every request in them."""
        arrived = self.requests.arrived_as
        entries = [entry for entry, request in arrived.items() if not request.is_whole_answer]
        return self._pace(self.requests["length"][entries])[1]

    def _pace(self, contexts: Array) -> tuple[float, float]:
        """A plain step's time, and the tokens a second."""
        plain_s = self.cost.time(contexts, np.zeros_like(contexts))
        return plain_s, max(1.0, self.round_stats.speedup) * len(contexts) / plain_s

    def _gap_cost(self, round_: Round) -> float:
        return round_.rate * self.round_stats.gap_s

    def _new_round(self, entries: Array, contexts: Array, kv_limits: Array) -> Round:
        options, (plain_s, rate) = self.options, self._pace(contexts)
        branches = (options.tree, options.verify_budget) == ("on", "auto")
        budget = Budget(self.cost, contexts, rate, options.num_draft_tokens - 1, branches=branches)
        overlaps = options.mode != "ordinary" or options.state == "shadow"
        if (options.mode, options.state) == ("auto", "on"):
            overlaps = self._interference.in_next_round
        return Round(options, entries, contexts, kv_limits, plain_s, rate, budget, overlaps)

    def _assign(self, round_: Round, prefill_s: float = 0.0, queued: int = 0) -> Array:
        """Places the round's requests with drafters, and says for which of them to ask."""
        entries, drafters, requests = round_.entries, self.drafters, self.requests
        if round_.options.state == "paused":
            drafters.withdraw(entries)
        if not (round_.wants_drafts and drafters.by_address):
            return np.zeros(len(entries), bool)
        for drafter in drafters:
            drafter.surplus_s = self._surplus_s(drafter, round_)
            drafter.shortcoming = self._shortcoming(drafter, round_)
        useful = [drafter for drafter in drafters if drafter.link.up and not drafter.shortcoming]
        is_probe = self._rounds % PROBE_PERIOD < PROBE_ROUNDS
        if useful:
            placed = self._repay_reading(useful, round_)
        else:
            placed = entries[requests.may_leave(entries)][: int(is_probe)]
        each = max(1.0, (len(round_.contexts) + queued) / max(1, len(useful)))  # drafter's requests
        time = TimeToRead(prefill_s + READING_ROUNDS * round_.plain_s, round_.plain_s / each)
        drafters.place(placed, round_.options.prompt_keep, time, self._network.now())
        wanted = drafters.held_by(useful, entries)
        if is_probe:
            wanted[(~wanted & (requests["link"][entries] != NO_LINK)).nonzero()[0][:1]] = True
        return wanted

    def _heed_rests(self, round_: Round) -> None:
        """A fixed share of drafts is asked for in any case."""
        now, self.is_paced = self._network.now(), False
        links = [drafter.link for drafter in self.drafters if drafter.link.entries]
        if round_.share is None and any(link.rest_s for link in links):
            self.is_paced = all(link.rest_s > PACED_STEPS * round_.plain_s for link in links)
            resting = [drafter for drafter in self.drafters if drafter.link.rests_until > now]
            self._wanted &= ~self.drafters.held_by(resting, round_.entries)

    def _shortcoming(self, drafter: Drafter, round_: Round) -> str:
        """Why it is no use to this round, if it is none. See `config/limits.py`."""
        if round_.share is not None:
            return ""
        if drafter.link.step_s >= round_.plain_s:
            return "slow_drafter"
        if self.drafters.hit_rate(drafter) < MIN_HIT_RATE:
            return "hit_rate"
        return "interference" if drafter.surplus_s < 0 else ""

    def _surplus_s(self, drafter: Drafter, round_: Round) -> float:
        """What one draft step for the whole batch brings each request beyond its cost. Only a
        drafter that works on our own processor costs anything."""
        if round_.options.mode != "auto" or round_.share is not None or self._interference.pays:
            return math.inf
        link, batch = drafter.link, len(round_.contexts)
        hoped = np.full((batch, 1), min(wait.HOPED, self.drafters.hit_rate(drafter)))
        gain_s = round_.budget.choose(hoped).profit / round_.rate
        return (gain_s - link.step_s) / batch - 2 * link.prefill_s

    def _repay_reading(self, drafters: list[Drafter], round_: Round) -> Array:
        """The round's requests that are with a drafter, or whose prompts are worth its time."""
        entries, requests = round_.entries, self.requests
        tokens = max(d.surplus_s / max(d.link.prefill_s, 1e-12) for d in drafters)
        if tokens == math.inf:
            return entries
        rounds = np.minimum(requests.room(entries), USUAL_ANSWER) / 2
        pays = requests["length"][entries] <= rounds * tokens
        chosen: Array = entries[pays | (requests["link"][entries] != NO_LINK)]
        return chosen

    def _grow(self, round_: Round, *, with_head: bool = True) -> Array:
        requests, entries = self.requests, round_.entries
        sizes = np.minimum(round_.budget.size, round_.kv_limits - requests["length"][entries])
        return trees.grow(
            *(requests.facts, requests.nodes, self.drafters.calibration.tallies, entries, sizes),
            *(round_.options.num_steps, round_.floor / 2, round_.branches, with_head),
        )

    def _plan(self, round_: Round, grammars: Grammars | None) -> Plan:
        self.requests["cursors"][round_.entries, GRAMMAR] = NO_NODE
        if grammars:
            grammar.plant(round_, grammars, self.known, self.drafters)
        drafts = self._grow(round_)
        choice = round_.budget.choose(drafts["survival"][:, 1:], round_.share)
        return Plan(round_, drafts, choice, choice.counts, self.requests["length"][round_.entries])

    def _wait(self, plan: Plan, grammars: Grammars | None, *, may_wait: bool) -> Plan:
        """For the drafts that are worth it. Also notes what the round's drafts are worth."""
        round_, network, requests = plan.round, self._network, self.requests
        may_look = round_.options.mode != "parallel" and bool(self._wanted.any())
        may_look = may_look and not (self.is_paced and round_.options.mode == "auto")
        seen = wait.outlook(plan, self._wanted, self.drafters, None) if may_look else None
        if seen:
            self.round_stats.note_outlook(round_, seen)
        if seen and not self._is_worth_waiting(round_, seen):
            seen = None
        if not (seen and may_wait):
            forgone = max(0.0, seen.gain - round_.rate * seen.wait_s) if seen else 0.0
            is_paced = self.is_paced and requests.count_trees(round_.entries) > 0
            self._note_benefit(0.0 if is_paced else plan.choice.profit + forgone)
            return plan
        started_at = improved_at = network.now()
        latest, in_time = started_at + wait.MAX_WAIT_STEPS * round_.plain_s, set(seen.drafters)
        asked = np.zeros(len(round_.entries), bool)
        asked[seen.awaited] = True
        patience_s, due_s = wait.patience_s(seen), wait.due_s(seen)
        if not self._due_s:
            self._ask(round_, round_.entries[asked], ahead=False)
            network.send(due_s=due_s)
        while seen and self._is_worth_waiting(round_, seen):
            deadline = min(latest, improved_at + patience_s)
            if (left_s := deadline - network.now()) <= 0:
                self.stats.count("missed_deadlines")
                in_time -= set(seen.drafters)
                for drafter in seen.drafters:
                    drafter.breaker.note_wait(in_time=False)
                break
            arrivals, hoped = requests.arrivals, plan.drafts["survival"].sum()
            network.receive(left_s)
            if requests.arrivals != arrivals:
                plan = self._plan(round_, grammars)
                improved_at = (
                    network.now() if plan.drafts["survival"].sum() > hoped else improved_at
                )
            seen = wait.outlook(plan, asked, self.drafters, network.now() - started_at)
        for drafter in in_time:
            drafter.breaker.note_wait(in_time=True)
        waited_s = network.now() - started_at
        self._note_benefit(plan.choice.profit - round_.rate * waited_s)
        return plan._replace(waited_s=waited_s, due_s=due_s)

    def _is_worth_waiting(self, round_: Round, seen: wait.Outlook) -> bool:
        if round_.options.mode == "ordinary" and (seen.any_empty or round_.share is not None):
            return True
        # A drafter that is short of time passes requests over, which the outlook cannot know.
        if self.round_stats.speedup < 0.99 and all(d.link.limit == "users" for d in seen.drafters):
            return False
        return seen.gain > round_.rate * seen.wait_s

    def _note_benefit(self, tokens: float) -> None:
        known = tokens if self._benefit is None else self._benefit
        self._benefit = known + _BENEFIT_WEIGHT * (tokens - known)

    def _ask(self, round_: Round, entries: Array, *, ahead: bool) -> None:
        """For drafts from the committed text, or `ahead` from what the next step may add to it."""
        options = round_.options
        terms = options.num_steps, round_.floor, round_.branches, options.guesses * ahead
        self.requests.ask(entries, *terms)

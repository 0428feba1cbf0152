"""The target's one controller: what to ask for, whether to wait, and what to verify.

A round is `begin`, `patience` until it returns 0, `settle`, the verify, `commit` and `account`.
"""

from sglang_spec.config.options import Options
from sglang_spec.policy import budget
from sglang_spec.policy.accounts import Accounts
from sglang_spec.policy.calibration import Calibration
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.dispatch import Dispatcher
from sglang_spec.policy.head import HeadPolicy, RunHead
from sglang_spec.policy.overlap import Overlap
from sglang_spec.policy.patience import Patience
from sglang_spec.policy.request import Request
from sglang_spec.policy.round import Round
from sglang_spec.policy.tree import Offer, Sources, Tree, grow, profit
from sglang_spec.policy.wishes import Wishes
from sglang_spec.protocol.guesses import Node

MIN_SURVIVAL = 0.03  # rarer tokens are not worth the host's time, even where rows are free


class Controller:
    def __init__(self, options: Options, cost: CostModel, dispatcher: Dispatcher) -> None:
        self.options, self.cost = options, cost
        self.pool, self.stats = dispatcher.pool, dispatcher.stats
        self._wishes, self._patience = Wishes(dispatcher), Patience(cost, self.stats)
        self._accounts = Accounts(cost, self.pool, self.stats)
        self._overlap, self._head = Overlap(), HeadPolicy(cost)
        self._lookup, self._nobody = Calibration(), Calibration()

    @property
    def speedup(self) -> float:
        return self._accounts.speedup

    def prepare(
        self, requests: list[Request], company: list[int], prefill: int, now: float
    ) -> None:
        """Lets drafters read new prompts while the target computes `prefill` tokens of them.

        `company` is the contexts of the requests that they will be decoded with.
        """
        round_ = self._new_round(requests, [*company, *(len(r.text) for r in requests)], now)
        self._wishes.before_prefill(round_, self.cost.time([0], [prefill]), now)

    def begin(self, requests: list[Request], now: float) -> Round:
        round_ = self._new_round(requests, [len(r.text) for r in requests], now)
        for drafter in self.pool.drafters.values():
            drafter.note_round()
        self._wishes.at_start(round_, now)
        if self.options.dspark_path:
            round_.head_gain = self._head.net_gain(round_)
        round_.ahead = sum(bool(r.track and r.track.root.candidates is not None) for r in requests)
        return round_

    def patience(self, round_: Round, now: float) -> float:
        """How long to wait for more drafts. Ask again whenever some arrive."""
        self._plan(round_)
        return self._patience.left(round_, self._accounts.accept_length, now)

    def settle(self, round_: Round, now: float, head: RunHead | None = None) -> list[list[Offer]]:
        """Each request's draft to verify. The drafters go on to the round after."""
        round_.waited_s = now - round_.started_at if round_.deadline is not None else 0.0
        for drafter in round_.awaited:
            drafter.breaker.note_wait(in_time=True)
        if head and round_.wants_drafts and (requests := self._head.wanted(round_)):
            self._run_head(round_, requests, head)
        counts = round_.choice.counts if round_.options.state == "on" else [0] * len(round_.trees)
        round_.drafts = [tree.nodes[:n] for tree, n in zip(round_.trees, counts, strict=True)]
        self._wishes.during_verify(round_)
        return round_.drafts

    def commit(self, round_: Round, tokens: list[list[int]], now: float) -> None:
        """`tokens` are each request's accepted drafts and bonus token."""
        if round_.options.state == "shadow":
            self._plan(round_)  # as if the drafts that came during the step had been in time
            self._accounts.note_shadow(round_, tokens)
        for request, new in zip(round_.requests, tokens, strict=True):
            request.commit(new)
        self._wishes.after_commit(round_, now)

    def account(self, round_: Round, tokens: list[list[int]], step_s: float) -> None:
        """Apart from `commit`, so that the drafters need not wait for it."""
        self._patience.switch.note_round(step_s, waited=round_.deadline is not None)
        predicted_s = self.cost.time(round_.contexts, list(map(len, round_.drafts)))
        self._note_overlap(round_, step_s, predicted_s)
        self._accounts.note_round(round_, tokens, step_s, predicted_s, self._patience.switch)

    def _new_round(self, requests: list[Request], contexts: list[int], now: float) -> Round:
        plain_s = float(self.cost.times(contexts, 0)[0])
        rate = max(1.0, self.speedup) * len(contexts) / plain_s
        price = budget.lowest_price(contexts, self.cost, rate, self.options.num_draft_tokens - 1)
        overlaps, toll = self.options.mode != "ordinary", 0.0
        if self.options.mode == "auto":
            overlaps = self._overlap.in_next_round
            if not self._overlap.pays:
                links = (drafter.link for drafter in self.pool.drafters.values())
                row_s = (link.prefill_s + link.step_s / len(contexts) for link in links if link.up)
                toll = rate * min(row_s, default=0.0)
        price = max(MIN_SURVIVAL, price)
        return Round(self.options, requests, contexts, now, plain_s, rate, price, overlaps, toll)

    def _note_overlap(self, round_: Round, step_s: float, predicted_s: float) -> None:
        if (round_.options.mode, round_.options.state) != ("auto", "on"):
            return
        tracks = [request.track for request in round_.requests if request.track]
        # A drafter that is still reading a prompt works on in any case.
        telling = any(t.wish.depth for t in tracks) if round_.overlaps else round_.wants_drafts
        telling = telling and bool(tracks) and all(t.ready or not t.wish.depth for t in tracks)
        draft_step_s = max((track.link.step_s for track in tracks), default=0.0)
        self._overlap.note_drafting(self._accounts.accept_length * draft_step_s, predicted_s)
        self._overlap.note_step(round_.overlaps if telling else None, step_s, predicted_s)
        self.stats.gauges[("interference",)] = self._overlap.interference

    def _run_head(self, round_: Round, requests: dict[int, Request], head: RunHead) -> None:
        """Each of `requests` takes the head's draft, if that is better than the one it has."""
        price = round_.asking_price
        roots, round_.head_s = head(requests, round_.options.num_steps, price)
        trees = [
            self._grow(round_, r, root) for r, root in zip(requests.values(), roots, strict=True)
        ]
        self._head.note(trees, round_.head_s)
        for place, tree in zip(requests, trees, strict=True):
            tree.frontier.clear()  # nothing more will come
            if profit(tree.survivals, price) > profit(round_.trees[place].survivals, price):
                tree, round_.trees[place] = round_.trees[place], tree
            round_.runners_up[place] = tree
        self._plan(round_)

    def _plan(self, round_: Round) -> None:
        known: list[Tree | None] = [*round_.trees] or [None] * len(round_.requests)
        round_.trees = [
            tree if tree and not tree.is_outdated else self._grow(round_, request)
            for request, tree in zip(round_.requests, known, strict=True)
        ]
        survivals = [tree.survivals for tree in round_.trees]
        round_.choice = budget.choose(
            survivals, round_.contexts, self.cost, round_.rate, round_.share
        )

    def _grow(self, round_: Round, request: Request, head: Node | None = None) -> Tree:
        options, track = round_.options, request.track
        if not (round_.wants_drafts and request.room):
            return Tree()
        remote = track.root if track and not track.lost else None
        calibration = request.drafter.calibration if request.drafter else self._nobody
        sources = Sources(
            model=head or remote,
            model_name="head" if head else "remote",
            model_calibration=self._head.calibration if head else calibration,
            lookup=request.lookup.propose(options.num_steps) if options.lookup == "on" else [],
            lookup_calibration=self._lookup,
            kind=(request.sampling is not None, bool(track and track.skipped and not head)),
        )
        return grow(
            sources,
            size=min(options.num_draft_tokens - 1, request.spare_slots),
            depth=min(options.num_steps, request.room),
            floor=round_.asking_price / 2,
            branch=round_.share is None and options.tree == "on",
        )

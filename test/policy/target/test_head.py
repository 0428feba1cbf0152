"""Which source a request's draft comes from, with a DSpark head beside a remote drafter."""

import dataclasses

import numpy as np
import pytest
from policy.simulated import gpu_scenario, profile, scenario, speedup

from sglang_spec.policy.simulation.target import Target
from sglang_spec.policy.target.head import HeadTiming
from sglang_spec.protocol.forest import Forest

OPTIONS = {"dspark_path": "a head", "lookup": "off"}


class WithHead(Target):
    """Its head knows the next `reach` tokens. It takes `head_s`, and `each_s` for each request."""

    def __init__(self, case, reach, head_s=0.002, each_s=0.0):
        super().__init__(case)
        self.runs, self._reach, self._seconds = 0, reach, (head_s, each_s)
        self._drafted_for, controller = [], self.controller
        choose, review, account = controller.choose, controller.review, controller.account
        controller.choose = lambda round_: choose(round_, self._drafts())
        controller.review = lambda round_, *_: review(round_, self._drafts())
        controller.account = lambda plan, outcome: account(
            plan, outcome._replace(head_s=self._time_of(plan))
        )

    def decode(self):
        super().decode()
        plan, _ = self._unaccounted
        self._drafted_for = [self.running[place] for place in plan.head_for]
        self.runs += bool(self._drafted_for)
        self.ends_at += self._time_of(plan)

    def _time_of(self, plan):
        fixed_s, each_s = self._seconds
        return fixed_s + each_s * len(plan.head_for) if len(plan.head_for) else 0.0

    def _drafts(self):
        places = [place for place, s in enumerate(self.running) if s in self._drafted_for]
        nodes = []
        for place in places:
            script = self.running[place]
            for depth, token in enumerate(script.text[script.length :][: self._reach]):
                parent = len(nodes) - 1 if depth else -1
                nodes.append((place, parent, token, 0.95, script.length + depth))
        return Forest(*map(np.array, zip(*nodes, strict=True))) if nodes else None

    def accepted(self, source):
        return self.stats.counters["source_tokens", source, "accepted"]


def test_the_head_drafts_while_the_pool_is_away():
    target = WithHead(scenario(drafters=0, options=OPTIONS), reach=1)
    assert speedup(target) > 1.8
    assert target.stats.counters["fallbacks", "no_drafter"] == 0


def test_each_request_takes_the_source_that_pays():
    case = scenario(hit_rate=0.8, options=OPTIONS, tokens=900)
    weak, strong = WithHead(case, reach=1), WithHead(case, reach=5)
    without = Target(scenario(hit_rate=0.8, options={"lookup": "off"}, tokens=900))
    assert speedup(weak) >= 0.94 * speedup(without)  # from 0.95 to 0.99, by seed
    assert weak.accepted("remote") > 2 * weak.accepted("head") > 0
    assert speedup(strong) > 3.5
    assert strong.accepted("head") > 2 * strong.accepted("remote")


def test_a_head_that_costs_more_than_it_brings_is_only_tried_now_and_then():
    target = WithHead(scenario(drafters=0, options=OPTIONS, tokens=600), reach=1, head_s=0.5)
    target.run()
    assert 0 < target.runs < 0.12 * 600


@pytest.mark.parametrize("users", [1, 8, 32])
def test_on_a_gpu_a_head_that_does_not_pay_leaves_no_gap_and_one_that_does_is_used(users):
    """A gap takes 3 ms here, of a step of 20."""
    case = gpu_scenario(users, drafters=0, options=OPTIONS, host_s=0.003 / users)
    case = dataclasses.replace(case, tokens=1500 * users)
    assert speedup(WithHead(case, reach=1, head_s=0.03)) > 0.97
    assert speedup(WithHead(case, reach=3)) > 2


def test_one_free_row_does_not_make_the_head_run_for_a_whole_batch():
    cliff = profile([1, 9, 10, 64], [0.2, 0.2, 0.25, 2.5])
    case = scenario(8, drafters=0, options=OPTIONS, target=cliff, tokens=4000)
    assert speedup(WithHead(case, reach=1, head_s=0, each_s=0.01)) > 1


def test_a_head_with_a_high_fixed_cost_is_found_to_pay_for_many_requests():
    flat = profile([1, 256], [0.2, 0.22])
    case = scenario(16, drafters=0, options=OPTIONS, target=flat, tokens=20000)
    assert speedup(WithHead(case, reach=1, head_s=0.05)) > 1.3


def test_a_stall_at_a_new_batch_size_does_not_make_the_head_look_slow():
    timing = HeadTiming()
    timing.note(2, 0.01)
    timing.note(4, 30.0)
    assert 0.01 <= timing.at_most(2) <= 0.02

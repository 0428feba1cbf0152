"""When a DSpark head runs, alone or beside a remote drafter. Every speed here is simulated."""

import dataclasses

import numpy as np
import pytest
from policy.simulated import gpu_scenario, profile, scenario, speedup
from policy.simulation.target import Target
from policy.target.planted import forest_of

from sglang_spec.policy.target.planner import HeadTrees

OPTIONS = {"dspark_path": "a head", "lookup": "off"}


class WithHead(Target):
    """Its head knows the next `reach` tokens. It takes `head_s`, and `each_s` for each request."""

    def __init__(self, case, reach, head_s=0.002, each_s=0.0):
        super().__init__(case)
        self.runs, self._reach, self._seconds = 0, reach, (head_s, each_s)
        self._drafted, self._head_s, choose = {}, 0.0, self.planner.choose
        self.planner.choose = lambda *args, **more: choose(*args, **more, head=self._trees())

    def decode(self):
        super().decode()
        (plan, block, times), (fixed_s, each_s) = self._unaccounted, self._seconds
        count = self.planner.head_requests(plan, has_run=bool(self._drafted))
        self._drafted = {script: script.length for script in self.running[:count]}
        self._head_s = fixed_s * (count > 0) + each_s * count
        self._unaccounted = plan, block, times._replace(head_s=self._head_s)
        self.runs += count > 0
        self.ends_at += self._head_s

    def _trees(self):
        if not self._drafted:
            return None
        chains = [
            [(depth, token, 0.95) for depth, token in enumerate(script.text[end:][: self._reach])]
            for script, end in self._drafted.items()
        ]
        entries = np.array([self._entries.get(script, -1) for script in self._drafted])
        lengths = np.array(list(self._drafted.values()))
        return HeadTrees(entries, lengths, forest_of(chains), self._head_s)

    def accepted(self, source):
        return self.stats.counters["source_tokens", source, "accepted"]


def test_the_head_drafts_while_the_pool_is_away():
    target = WithHead(scenario(drafters=0, options=OPTIONS), reach=1)
    assert speedup(target) > 1.8
    assert target.stats.counters["fallbacks", "no_drafter"] == 0


def test_beside_a_drafter_a_weak_head_does_no_harm_and_a_strong_one_leads():
    case = scenario(hit_rate=0.8, options=OPTIONS, tokens=900)
    weak, strong = WithHead(case, reach=1), WithHead(case, reach=5)
    without = Target(scenario(hit_rate=0.8, options={"lookup": "off"}, tokens=900))
    assert speedup(weak) >= 0.97 * speedup(without)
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

"""A plugin that has a target verify bushy trees, and a drafter mask its steps where it can,
whatever that costs on the device."""

import math

from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.target.budget import Budget

DISCOUNT = 0.01


def load():
    original = Budget.__init__

    def discounted(self, cost, contexts, rate, size):
        original(self, cost, contexts, DISCOUNT * rate, size)

    def eager(self, sessions, cost, allowance, device, *rest, original=DraftScheduler.__init__):
        device.mask_s = -math.inf
        original(self, sessions, cost, allowance, device, *rest)

    Budget.__init__, DraftScheduler.__init__ = discounted, eager

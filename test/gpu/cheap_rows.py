"""A plugin that has a target verify bushy trees, and a drafter mask its steps where it can,
whatever that costs on the device."""

import math

from sglang_spec.policy.drafter import scheduler
from sglang_spec.policy.target.budget import Budget

DISCOUNT = 0.01


def load():
    original = Budget.__init__

    def discounted(self, cost, contexts, rate, size):
        original(self, cost, contexts, DISCOUNT * rate, size)

    Budget.__init__, scheduler.MASK_SHARE = discounted, -math.inf

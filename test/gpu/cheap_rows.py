"""A plugin that has a target verify bushy trees, and a drafter mask its steps where it can,
whatever that costs on the device."""

from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.target.budget import Budget

DISCOUNT = 0.01


def load():
    original = Budget.__init__

    def discounted(self, cost, contexts, rate, size):
        original(self, cost, contexts, DISCOUNT * rate, size)

    def widest(self, _free):
        return max(self._device.masked_widths, default=0)

    Budget.__init__, DraftScheduler._masked_width = discounted, widest

"""A plugin that has a target verify bushy trees on any device, whatever their rows cost there."""

from sglang_spec.policy.target.budget import Budget

DISCOUNT = 0.01


def load():
    original = Budget.__init__

    def discounted(self, cost, contexts, rate, size):
        original(self, cost, contexts, DISCOUNT * rate, size)

    Budget.__init__ = discounted

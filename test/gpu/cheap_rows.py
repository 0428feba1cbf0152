"""A plugin that has a target verify bushy trees, and a drafter mask its steps where it can,
whatever that costs on the device."""

import dataclasses
import math

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_spec.policy import cost
from sglang_spec.policy.drafter.scheduler import DraftScheduler
from sglang_spec.policy.target.budget import Budget
from sglang_spec.policy.target.planner import Planner
from sglang_spec.srt.swap import swapped

DISCOUNT = 0.01
# With this `num_steps`, a step has only so many rows for its mean request, who must share them.
SHARING_STEPS, SHARED_WIDTH = 6, 4


def _as_on_a_gpu(original, runner):
    """So that a rehearsal on a CPU has steps of fixed widths too."""
    own = original(runner)
    return dataclasses.replace(own, ragged=False, packs=True) if own.ragged else own


def load():
    HookRegistry.register(
        "sglang_spec.srt.target.runner.abilities_of", _as_on_a_gpu, HookType.AROUND
    )
    original, new_round = Budget.__init__, Planner._new_round

    def discounted(self, model, contexts, rate, *args, **kwargs):
        original(self, model, contexts, DISCOUNT * rate, *args, **kwargs)

    def widest(self, _free):
        asked, widths = self._reqs["is_asked"].sum(), self._device.masked_widths
        return max((width for width, most in widths.items() if asked <= most), default=0)

    def narrowed(self, entries, contexts, kv_limits):
        is_shared = self.options.num_steps == SHARING_STEPS
        rows = SHARED_WIDTH * len(contexts) if is_shared else self.cost._most_rows
        with swapped(self.cost, _most_rows=rows):
            return new_round(self, entries, contexts, kv_limits)

    Budget.__init__, DraftScheduler._masked_width = discounted, widest
    Planner._new_round, cost._NEARLY_FREE = narrowed, math.inf
